"""The requests and time of a study on an MLflow server, behind a loopback proxy that adds 50 ms."""

import http.client
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import regtrack as rt
from regtrack.tracking.plugins import ui_server
from regtrack.tracking.store.store import Store

from . import shapes


class DelayingProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_types.append("file uploads" if self.command == "PUT" else "other")
        time.sleep(self.server.delay)
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        content = response.read()
        self.send_response(response.status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    # `BaseHTTPRequestHandler` dispatches on these names.
    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward_request  # noqa: N815

    def log_message(self, *_):
        pass


def main():
    port = ui_server.find_free_port(None)
    with (
        ui_server.serve_ui(Store(create=True), port),
        ThreadingHTTPServer(("127.0.0.1", 0), DelayingProxyHandler) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        proxy.upstream_port = port
        print("| Default models on Boston | Requests | Time |\n| --- | --- | --- |")
        for label, delay in (("", 0), ("No latency", 0), ("50 ms a request", 0.05)):
            proxy.delay = delay
            proxy.request_types = []
            start = time.perf_counter()
            run = rt.run(
                shapes.load_boston(), "y", tracking_uri=f"http://127.0.0.1:{proxy.server_port}"
            )
            assert run.unlogged is None
            if label:  # the first study only warms up the client and the server
                upload_count = Counter(proxy.request_types)["file uploads"]
                print(
                    f"| {label} | {len(proxy.request_types)}, "
                    f"of which {upload_count} upload a file | "
                    f"{time.perf_counter() - start:.1f} s |"
                )
        proxy.shutdown()
