import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from knnmt.store import Datastore

KNNMT = [sys.executable, "-m", "knnmt"]


def knnmt(*arguments, fails=False):
    run = subprocess.run([*KNNMT, *map(str, arguments)], capture_output=True, text=True)
    assert (run.returncode != 0) == fails, run.stderr
    assert "Traceback" not in run.stderr
    return run


@pytest.fixture
def build(tmp_path, monkeypatch, tiny_t5):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.en").write_text("Save\nOpen\n\nClose\n")
    (tmp_path / "a.de").write_text("Sichern\nÖffnen\nleer\nSchließen\n")
    return ["build", "--model", tiny_t5, "--from", "en", "--to", "de", "--threads", "1", "--store"]


def test_the_life_of_a_store(build, tmp_path):
    built = knnmt(*build, "s", "a.en", "a.de")
    assert "Read 3 pairs; skipped 1" in built.stderr
    assert built.stdout == ""

    (tmp_path / "fix.tsv").write_text("Save\tSpeichern\x1b[2J\n")
    assert "replaced 1 earlier translation" in knnmt("add", "--store", "s", "fix.tsv").stderr
    shown = knnmt("remove", "--store", "s", "--origin", "fix.tsv", "--dry-run").stdout
    assert shown == "Save\tSpeichern\\x1b[2J\t\tfix.tsv\n"
    knnmt("remove", "--store", "s", "fix.tsv", "--source", "Close")
    knnmt("compact", "--store", "s")
    knnmt("backup", "--store", "s", "copy")

    info = json.loads(knnmt("info", "--store", "copy", "--json", "--verify").stdout)
    assert (info["pairs"], info["source"], info["origins"]) == (2, "en", {"a.en": 2})
    assert Datastore("copy").lookup(["Save", "Close"]) == ["Sichern", None]

    next((tmp_path / "s").rglob("keys.npy")).write_bytes(b"")
    assert "keys.npy has 0 bytes" in knnmt("info", "--store", "s", "--verify", fails=True).stderr
    knnmt("rebuild", "--store", "s")
    assert "en to de" in knnmt("info", "--store", "s").stdout


@pytest.mark.parametrize("name", ["pairs.tmx", "pairs.tsv"])
def test_an_export_reads_back_the_same(build, name):
    knnmt(*build, "s", "a.en", "a.de")
    with Datastore("s", threads=1) as store:
        store.add([("Quit\tnow\n", "<b>Beenden</b>", "menu", None, "by hand")])
    knnmt("export", "--store", "s", name)
    knnmt(*build, "again", name)
    before, after = list(store.pairs()), list(Datastore("again").pairs())
    assert after == before


def test_mistakes_get_one_line_and_change_nothing(build, tmp_path):
    (tmp_path / "short.de").write_text("Sichern\n")
    (tmp_path / "empty.tsv").write_text("")
    knnmt(*build, "s", "a.en", "a.de")
    for arguments, cause in [
        ((*build, "new", "a.en", "short.de"), "short.de"),
        ((*build, "new", "empty.tsv"), "no usable pair"),
        ((*build, "s", "a.en", "a.de"), "already holds a store"),
        (("add", "--store", "s", "a.en", "short.de"), "short.de"),
        (("remove", "--store", "s", "--source", "Save", "--origin", "typo"), "typo"),
        (("info", "--store", "new"), "no store at"),
    ]:
        assert cause in knnmt(*arguments, fails=True).stderr.splitlines()[-1]
    assert not (tmp_path / "new").exists()
    assert Datastore("s").info()["generation"] == 1


def test_a_terminal_gets_a_progress_bar(build):
    screen, terminal = pty.openpty()
    command = [*KNNMT, *map(str, build), "s", "a.en", "a.de"]
    with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux reports that the other end has closed
            while data := os.read(screen, 4096):
                shown += data
    os.close(screen)
    assert process.returncode == 0
    assert b"Encoding" in shown
    assert b"Built s: 3 pairs" in shown
