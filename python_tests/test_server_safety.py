"""Keys, other sites, limits, dropped connections, SIGTERM and the log."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import pytest
from server_helpers import (
    PAIRS,
    connect,
    metric,
    serving,
    start_request,
    tiny_translator,
    wait_until,
)

from knnmt import Translator
from knnmt.errors import InputError
from knnmt.server.listening import bind
from knnmt.server.settings import Settings

KEYS = {"api_key": "first", "admin_key": "second"}
OTHER_SITE = "https://other.example"
LINE = "Save all pages."
# Each changes nothing, even where it is allowed.
REQUESTS = {
    "translate": [
        ("POST", "/translate", {"q": LINE}),
        ("POST", "/detect", {"q": LINE}),
        ("POST", "/explain", {"q": LINE, "neighbors": 0}),
        ("GET", "/metrics", None),
    ],
    "read": [
        ("GET", "/pairs", None),
        ("POST", "/explain", {"q": LINE, "neighbors": 1}),
        ("POST", "/translate", {"q": LINE, "knn_weight": 1}),
    ],
    "edit": [
        ("POST", "/pairs", {"pairs": []}),
        ("POST", "/pairs/remove", {"sources": ["Not stored."]}),
        ("POST", "/suggest", {"q": " ", "s": " "}),
    ],
}
ALL = set(REQUESTS)


@pytest.fixture(scope="module")
def translator(tmp_path_factory, tiny_model):
    with tiny_translator(tmp_path_factory.mktemp("safety"), tiny_model) as translator:
        yield translator


def allowed(client, key=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    rights = set()
    for right, requests in REQUESTS.items():
        (is_refused,) = {
            client.request(method, path, json=body, headers=headers).status_code == 403
            for method, path, body in requests
        }
        rights |= set() if is_refused else {right}
    claimed = client.get("/rights", headers=headers).json()
    assert {right for right in ALL if claimed[right]} == rights
    return rights


def test_the_key_that_translates_does_nothing_else(translator):
    with serving(translator, **KEYS) as client:
        assert allowed(client) == allowed(client, "wrong") == set()
        assert allowed(client, "first") == {"translate"}
        assert allowed(client, "second", host="mt.example", x_forwarded_for="192.0.2.1") == ALL
        assert client.post("/translate", json={"q": LINE, "api_key": ["first"]}).status_code == 403
        for key, sees in [("first", False), ("second", True)]:
            body = {"q": LINE, "api_key": key}
            text = client.post("/explain", json=body).raise_for_status().text
            assert any(source in text for source, _ in PAIRS) == sees
            assert (str(translator.store.path) in text) == sees


@pytest.mark.parametrize(
    ("settings", "without_key", "with_key"),
    [
        ({}, ALL, ALL),
        ({"api_key": "second"}, set(), {"translate"}),
        ({"admin_key": "second"}, {"translate"}, ALL),
        ({"read_only": True}, ALL - {"edit"}, ALL - {"edit"}),
        ({"read_only": True, **KEYS}, set(), ALL - {"edit"}),
    ],
)
def test_rights_follow_the_settings(translator, settings, without_key, with_key):
    with serving(translator, **settings) as client:
        assert (allowed(client), allowed(client, "second")) == (without_key, with_key)


def test_a_model_alone_translates_and_has_no_memory(tiny_model):
    with Translator(tiny_model, device="cpu", threads=1) as plain, serving(plain) as client:
        assert client.post("/explain", json={"q": LINE}).json()["words"][0]["memory_share"] == 0
        assert "--store" in client.get("/pairs").json()["error"]
        assert not client.get("/rights").json()["read"]


def test_a_store_of_another_source_language_is_read_only(tmp_path, make_family):
    model = make_family("m2m_100").model
    with (
        tiny_translator(tmp_path, model) as own,
        Translator(store=own.store.path, source="fr", device="cpu", threads=1) as other,
        serving(other) as client,
    ):
        assert allowed(client) == ALL - {"edit"}


def test_another_site_gets_nothing(translator):
    with serving(translator) as client:
        port = client.base_url.port
        for host in (f"localhost:{port}", f"[::1]:{port}"):
            own = {"host": host, "origin": f"http://{host}", "sec_fetch_site": "same-origin"}
            assert allowed(client, **own) == ALL
        for headers in [
            {"origin": OTHER_SITE},
            {"origin": "null"},
            {"origin": f"http://127.0.0.1:{port + 1}"},
            {"sec_fetch_site": "cross-site"},
            {"sec_fetch_site": "same-site"},
            {"host": f"other.example:{port}", "origin": f"http://other.example:{port}"},
            {"host": "127.0.0.1.other.example"},
            {"x_forwarded_for": "192.0.2.1"},
        ]:
            assert allowed(client, **headers) == set(), headers
        page = client.get("/", headers={"Origin": OTHER_SITE})
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        assert "access-control-allow-origin" not in page.headers


def test_an_allowed_site_only_translates(translator):
    with serving(translator, origins=(OTHER_SITE,)) as client:
        assert allowed(client, origin=OTHER_SITE, sec_fetch_site="cross-site") == {"translate"}
        assert allowed(client, origin="https://third.example") == set()
        asking = {"Origin": OTHER_SITE, "Access-Control-Request-Method": "POST"}
        answer = client.options("/translate", headers=asking)
        assert answer.headers["access-control-allow-origin"] == OTHER_SITE


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"host": "0.0.0.0"}, "needs a key"),
        ({"host": "::", "admin_key": "second"}, "needs a key"),
        ({"api_key": ""}, "--api-key"),
        ({"api_key": "same", "admin_key": "same"}, "must differ"),
        ({"origins": ("*",)}, "--allow-origin"),
    ],
)
def test_an_unsafe_start_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        bind(Settings(port=0, **settings)).close()


def test_a_port_in_use_is_named(translator):
    with serving(translator) as client, pytest.raises(InputError, match="Change --host or --port"):
        bind(Settings(port=client.base_url.port))


def test_a_large_or_stalled_body_is_refused(translator, monkeypatch):
    with serving(translator, max_body=1000) as client:

        def status(content):
            return client.post("/translate", content=content).status_code

        assert status(b"q=" + b" " * 998) == 200
        assert status(b"q=" + b" " * 999) == 413
        assert status(iter([b"q=", b" " * 600, b" " * 600])) == 413  # of no declared length
        monkeypatch.setattr("knnmt.server.bodies._UPLOAD_SECONDS", 0.1)
        with start_request(client, "/detect", {"q": LINE}, withheld=1) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_full_queue_answers_429_and_recovers(translator, monkeypatch):
    gate, collect = threading.Event(), translator.collect
    monkeypatch.setattr(translator, "collect", lambda each: gate.wait(60) and collect(each))
    with serving(translator, max_queue=2) as client, ThreadPoolExecutor(2) as pool:

        def ask():
            return client.post("/translate", json={"q": LINE})

        accepted = [pool.submit(ask) for _ in range(2)]
        wait_until(lambda: metric(client, "knnmt_queue_length") == 2)
        refused = ask()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert client.get("/health").status_code == 200
        gate.set()
        assert [each.result().status_code for each in accepted] == [200, 200]
        assert ask().status_code == 200


def test_a_dropped_connection_frees_its_slots(translator, monkeypatch):
    submitted, submit = [], translator.submit
    monkeypatch.setattr(
        translator, "submit", lambda *a: submitted.append(submit(*a)) or submitted[-1]
    )
    slow = {"q": [LINE] * 2000, "beam": 32, "nbest": 2, "min_length": 500}
    with serving(translator, max_queue=1) as client:
        with start_request(client, "/translate", slow):
            wait_until(lambda: submitted)
        wait_until(lambda: metric(client, "knnmt_requests_total", route="/translate", status="499"))
        wait_until(lambda: all(each.done() for chunk in submitted for each in chunk))
        assert sum(map(len, submitted)) < 2000
        assert metric(client, "knnmt_segments_total") < 10
        assert client.post("/translate", json={"q": LINE}).status_code == 200


def test_a_failure_is_logged_without_the_text(translator, monkeypatch, caplog):
    def fail(lines, *more):
        raise KeyError(lines)

    monkeypatch.setattr(translator, "submit", fail)
    with serving(translator) as client:
        assert client.post("/translate", json={"q": LINE}).status_code == 500
    assert "KeyError" in caplog.text
    assert LINE not in caplog.text


def test_the_command_finishes_its_work_on_sigterm_and_logs_no_text(translator):
    command = [sys.executable, "-m", "knnmt", "serve", "--port=0", "--threads=1", "--device=cpu"]
    command += ["--store", translator.store.path]
    environment = os.environ | {"KNNMT_API_KEY": "", "KNNMT_ADMIN_KEY": "second"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with connect(url) as client:
                assert client.get("/pairs").status_code == 403
                assert client.get("/pairs?q=private&api_key=second").status_code == 200
                assert client.post("/translate", json={"q": "private " * 20_000}).is_client_error
                broken = {"Content-Type": "multipart/form-data; boundary=b"}
                assert client.post("/translate", content="private", headers=broken).is_client_error
                slow = {"q": ["private"] * 60, "nbest": 2, "min_length": 100, "max_length": 100}
                with start_request(client, "/translate", slow) as connection:
                    wait_until(lambda: metric(client, "knnmt_queue_length"))
                    server.send_signal(signal.SIGTERM)
                    answer = HTTPResponse(connection)
                    answer.begin()
                    assert len(json.load(answer)["translatedText"]) == 60
            assert server.communicate(timeout=60) == ("", "")
            assert server.returncode == 0
        finally:
            server.kill()
