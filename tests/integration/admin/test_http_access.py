"""The HTTP server's authentication, origin checks, input limits and health probes."""

import asyncio
import json
import os
import signal
import socket
import ssl
from http.client import HTTPSConnection
from pathlib import Path

import pytest

import zbroker
from tests.support.admin import AdminBroker, build_basic_auth_header
from tests.support.broker import RunningBroker, wait_until
from tests.support.certificates import CertificateAuthority
from tests.support.simulated_admin import OPERATOR
from tests.support.stomp_socket_client import StompSocketClient
from zbroker.admin.api import AdminApi
from zbroker.admin.errors import UnavailableError
from zbroker.config.settings import Settings
from zbroker.management.requests import GetWorkerStats, encode
from zbroker.process.process_context import BrokerState, ProcessContext
from zbroker.protocols.admin.frames import MAGIC_BYTE, REQUEST_HEADER

USERS = """
[security]
max_failed_logins = 2
users = [
    { name = "olga", password = "pö", groups = ["admins"] },
    { name = "vic", password = "v", groups = ["viewers"] },
    { name = "app", password = "a" },
]
rights = [{ destination = "open", read = ["viewers"] }]
"""
OPERATOR_HEADERS, VIEWER_HEADERS = build_basic_auth_header("olga", "pö"), build_basic_auth_header("vic", "v")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "localhost:8161", "Origin": "http://localhost:8161", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:8161"}, 200),
    ],
)
def test_only_same_origin_posts_are_accepted(admin, name, headers, status):
    assert admin.post("send", headers, destination=name, body="x").status == status
    assert admin.get_json("destinations", destination=name)["total"] == (status == 200)


def test_the_console_is_served_with_a_strict_policy(admin):
    page = admin.request("GET", "/")
    assert (page.status, page.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]


def test_an_oversized_or_deeply_nested_body_is_rejected(admin):
    headers = {"Content-Type": "application/json"}
    assert admin.request("POST", "/api/send", b"", headers | {"Content-Length": str(1 << 30)}).status == 413
    assert admin.request("POST", "/api/send", b'{"properties":' + b"[" * 100_000, headers).status == 400


def test_malformed_requests_do_not_leak_memory(admin):
    def measure_rss_kib_after_malformed_requests(count):
        for _ in range(count):
            with socket.create_connection(("127.0.0.1", admin.http_port)) as connection:
                connection.sendall(b"SEND\n\n" + bytes(100_000))
                assert b" 400 " in connection.recv(100)
        status = Path(f"/proc/{admin.get_pids_by_role()['admin']}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0])

    before_kib = measure_rss_kib_after_malformed_requests(5)
    assert measure_rss_kib_after_malformed_requests(100) - before_kib < 10_000


def test_a_client_listener_rejects_the_admin_protocol(admin):
    client = StompSocketClient(admin.port)
    client.write(
        REQUEST_HEADER.pack(MAGIC_BYTE, 0, 1, len(encode(GetWorkerStats()))) + encode(GetWorkerStats()) + b"\n\n\0"
    )
    assert client.expect_frame("ERROR")
    client.close_socket()


def test_groups_determine_viewer_and_operator_access(tmp_path):
    with AdminBroker(tmp_path, workers=1, config=USERS) as admin:
        unauthorized_response = admin.request("GET", "/metrics")
        assert (unauthorized_response.status, unauthorized_response.headers["WWW-Authenticate"][:5]) == (401, "Basic")
        assert admin.get("status", build_basic_auth_header("app", "a")).status == 403
        for queue in ("open", "secret"):
            assert (
                admin.post("send", OPERATOR_HEADERS | {"Host": "broker.example"}, destination=queue, body="x").status
                == 200
            )
        assert {"user": "vic", "may_operate": False}.items() <= admin.get("status", VIEWER_HEADERS).json.items()
        assert [admin.get("messages", VIEWER_HEADERS, destination=queue).status for queue in ("open", "secret")] == [
            200,
            403,
        ]
        assert (
            admin.get("jobs", VIEWER_HEADERS).status,
            admin.post("purge", VIEWER_HEADERS, destination="open").status,
        ) == (403, 403)
        with zbroker.connect(admin.uri, user="olga", password="pö") as connection:
            assert admin.get("messages", VIEWER_HEADERS, destination=connection.temporary_queue()).status == 403
        assert "'olga' at 127.0.0.1 requests send destination='secret'" in admin.read_log()

        assert admin.reload(USERS.replace('"pö"', '"new"'))
        wait_until(lambda: admin.get("status", OPERATOR_HEADERS).status == 401)
        assert admin.get("status", build_basic_auth_header("olga", "guess")).status == 401
        assert "too many failed logins" in admin.get("status", build_basic_auth_header("olga", "new")).error_message


def test_https_authenticates_with_a_client_certificate(tmp_path):
    authority = CertificateAuthority(tmp_path)
    config = f"""
        [security]
        users = [{{ name = "olga", certificate_subject = "/.*olga.*/", groups = ["admins"] }}]
        tls = {{ certificate = "{authority.issue_certificate("broker")}", trusted = "{authority.path}" }}
    """
    listener = ["--listen", "https://127.0.0.1:0?needClientAuth=true"]
    with RunningBroker(tmp_path / "broker", 1, config, arguments=listener) as broker:
        port = int(broker.read_log().partition("https://127.0.0.1:")[2].split()[0])
        context = ssl.create_default_context(cafile=authority.path)
        context.load_cert_chain(authority.issue_certificate("olga"))
        for _ in range(2):
            connection = HTTPSConnection("127.0.0.1", port, context=context)
            connection.request("GET", "/api/status")
            assert json.load(connection.getresponse())["user"] == "olga"
            connection.close()
            assert broker.reload(config)


def test_readiness_fails_without_workers(tmp_path):
    with AdminBroker(tmp_path, workers=1) as admin:
        processes = admin.get_pids_by_role()
        os.kill(processes["supervisor"], signal.SIGSTOP)  # so that it restarts nothing
        try:
            os.kill(processes["worker 0"], signal.SIGKILL)
            assert admin.request("GET", "/health").json == {
                "state": "running"
            }  # /health sends no request to the workers
            assert admin.request("GET", "/ready").status == 503
        finally:
            os.kill(processes["supervisor"], signal.SIGCONT)
        wait_until(lambda: admin.request("GET", "/ready").status == 200)
        assert admin.get_pids_by_role()["admin"] == processes["admin"]


def test_a_follower_serves_status_and_metrics(tmp_path):
    member = {"id": "a", "lag_bytes": None, "lag_ms": None}
    report = {"role": "follower", "epoch": 7, "in_sync": ["a"], "members": [member]}
    (tmp_path / "replication.json").write_text(json.dumps(report))
    api = AdminApi(ProcessContext(Settings(), [], [], str(tmp_path / "none"), str(tmp_path), None, BrokerState.STANDBY))
    status = asyncio.run(api.handle_get("/api/status", {}, OPERATOR))
    assert (status["state"], "follower" in status["reason"], status["replication"]) == ("unavailable", True, report)
    metrics = asyncio.run(api.render_metrics(OPERATOR.visibility)).decode().splitlines()
    assert {"zbroker_up 0", 'zbroker_replication_role{role="follower"} 1'} <= set(metrics)
    with pytest.raises(UnavailableError):
        asyncio.run(api.handle_get("/api/destinations", {}, OPERATOR))


def test_an_idle_admin_process_has_not_loaded_its_http_server(tmp_path):
    with RunningBroker(tmp_path, workers=1, http=True) as broker:
        maps = Path(f"/proc/{wait_until(lambda: broker.get_pids_by_role().get('admin'))}/maps")
        assert "aiohttp" not in maps.read_text()
        with socket.create_connection((broker.host, broker.http_port)):
            wait_until(lambda: "aiohttp" in maps.read_text())
