"""A MariaDB server on loopback: it ignores case, and can require a client certificate."""

import getpass
import os
import shutil
import subprocess
import time
from contextlib import closing

import pymysql
import pytest
from helpers import find_free_port, make_house_data
from mlflow import MlflowClient

import regtrack as rt

SERVER = shutil.which("mariadbd", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
MODELS = {"better": rt.OLS(), "worse": rt.OLS("price ~ area")}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SERVER and not os.environ.get("CI"), reason="MariaDB is not installed"),
]


def connect_with_retry(socket_path, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return pymysql.connect(unix_socket=str(socket_path), user="root")
        except pymysql.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A self-signed certificate and its key, which serve as CA, server and client identity."""
    directory = tmp_path_factory.mktemp("tls")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    command += ["-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return {
        "ca": directory / "cert.pem",
        "cert": directory / "cert.pem",
        "key": directory / "key.pem",
    }


@pytest.fixture(scope="module")
def server_address(tmp_path_factory, certificate):
    directory = tmp_path_factory.mktemp("mariadb")
    port = find_free_port()
    options = ["--no-defaults", f"--user={getpass.getuser()}", f"--datadir={directory}/data"]
    install = ["mariadb-install-db", *options, "--auth-root-authentication-method=normal"]
    subprocess.run([*install, "--skip-test-db"], check=True, capture_output=True)
    options += ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={directory}/socket"]
    options += [f"--ssl-{name}={path}" for name, path in certificate.items()]
    with subprocess.Popen([SERVER, *options], stderr=subprocess.DEVNULL) as server:
        try:
            with closing(connect_with_retry(directory / "socket")) as connection:
                cursor = connection.cursor()
                cursor.execute("CREATE DATABASE mlflow CHARACTER SET utf8mb4")
                cursor.execute("CREATE USER secure@localhost REQUIRE X509")
                cursor.execute("GRANT ALL ON mlflow.* TO secure@localhost")
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


def run_study(tracking_uri):
    return rt.run(
        make_house_data(), "price ~ .", models=MODELS, cv=3, tracking_uri=tracking_uri, n_jobs=1
    )


def test_names_in_another_case_do_not_bypass_the_gate(server_address):
    tracking_uri = f"mysql+pymysql://root@{server_address}/mlflow"
    run = run_study(tracking_uri)
    run.promote("price", "better")
    for name, alias in [("price", "Champion"), ("PRICE", "champion")]:
        with pytest.raises(rt.PromotionRefused):
            run.promote(name, "worse", alias)
    assert run.promote("Price", "worse", "CHAMPION", force=True).replaced == "1"
    assert rt.rollback("price", "Champion", tracking_uri=tracking_uri).version == "1"
    assert run.promote("PRICE", "worse", force=True).version == "2"
    aliases = MlflowClient(tracking_uri, tracking_uri).get_registered_model("price").aliases
    assert {alias: str(version) for alias, version in aliases.items()} == {"champion": "2"}


def test_mlflow_ssl_variables_are_used(server_address, certificate, monkeypatch):
    tracking_uri = f"mysql+pymysql://secure@{server_address}/mlflow"
    with pytest.raises(rt.TrackingError, match="Access denied"):
        run_study(tracking_uri)
    for name, path in certificate.items():
        monkeypatch.setenv(f"MLFLOW_MYSQL_SSL_{name.upper()}", str(path))
    assert run_study(tracking_uri).leaderboard["run_id"].notna().all()
