"""`mlflow server --app-name regtrack`, with the server's command-line options."""

import html
import re
import urllib.error
import urllib.request
from urllib.parse import urljoin

import pytest
from helpers import make_house_data

import regtrack as rt


def fetch_page(url):
    with urllib.request.urlopen(url) as response:
        assert response.headers.get_content_type() == "text/html"
        return response.read().decode()


def get_links(url):
    paths = re.findall(r'<a href="(.*?)"', fetch_page(url))
    return [urljoin(url, html.unescape(path)) for path in paths]


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "/tools/mlflow"])
def test_pages_and_links_follow_the_static_prefix(serve, create_store, prefix):
    options = ["--app-name", "regtrack", "--backend-store-uri", create_store()]
    options += ["--static-prefix", prefix] if prefix else []
    with serve("server", *options, health_path=f"{prefix}/health") as (address, _):
        root = address + prefix
        run = rt.run(make_house_data(), "price", models=["ols"], cv=2, tracking_uri=root, n_jobs=1)
        assert run.unlogged is None
        index_links = get_links(f"{root}/regtrack")
        assert run.url in index_links
        report_url = f"{root}/regtrack/{run.run_id}/report"
        study_links = get_links(run.url)
        assert report_url in study_links
        for link in {*index_links, *study_links}:
            assert link.startswith(f"{root}/")
            assert fetch_page(link)
        assert "ols is best" in fetch_page(report_url)
        with urllib.request.urlopen(report_url) as response:
            assert response.headers["Content-Security-Policy"].startswith("sandbox")
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch_page(f"{root}/regtrack/{'0' * 32}/report")
