"""Real servers on loopback, over the tiny model."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from store_helpers import use_quick_calibration

from knnmt import Datastore, Translator
from knnmt.server.listening import bind, make_server
from knnmt.server.service import Service
from knnmt.server.settings import Settings

PAIRS = [
    ("Save the document.", "Speichern Sie das Dokument."),
    ("Open the file.", "Öffnen Sie die Datei."),
    ("Close the window.", "Schließen Sie das Fenster."),
    ("Print all pages.", "Drucken Sie alle Seiten."),
]


@contextmanager
def tiny_translator(folder, model, pairs=PAIRS):
    with pytest.MonkeyPatch.context() as patch:
        use_quick_calibration(patch)
        store = Datastore.build(folder / "store", pairs, model=model, device="cpu", threads=1)
        with Translator(model, store=store, device="cpu", threads=1) as translator:
            yield translator


@contextmanager
def serving(translator, **settings):
    """A client of a server that runs on a thread of this process."""
    service = Service(translator, Settings(port=0, **settings))
    server = make_server(service)
    with bind(service.settings) as listener, closing(service.queue):
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with connect(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def connect(url):
    # Loading certificates takes longer than most tests, and plain HTTP needs none.
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)


def start_request(client, path, body, withheld=0):
    """A socket that has sent this request, but for `withheld` bytes, and read nothing."""
    content = json.dumps(body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(content) + withheld}\r\n\r\n"
    )
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)
    connection.sendall(head.encode() + content)
    return connection


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(each.value for each in samples if each.name == name and each.labels == labels)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
