import mmap
import os
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from store_helpers import (
    assert_entries_match_pairs,
    build,
    files_of,
    make_pairs,
    quick_engine,
    voting_tokens,
)

import knnmt.store.commit
import knnmt.store.files
import knnmt.store.integrity
from knnmt.errors import StoreError
from knnmt.store import Datastore
from knnmt.store.database import connect, prepare_to_write

BASE = make_pairs(250)


engine = pytest.fixture(scope="module")(quick_engine)


@pytest.fixture(scope="module")
def original(tmp_path_factory, engine):
    store = build(tmp_path_factory.mktemp("original"), BASE, engine)
    store.add([("recent", "neu"), (BASE[0][0], "Korrektur")])
    store.remove(BASE[1:3])
    return store


@pytest.fixture
def store(tmp_path, original, engine):
    with Datastore(shutil.copytree(original.path, tmp_path / "s"), threads=1) as store:
        store.use_engine(engine)
        yield store


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "altered": lambda path: flip(path, path.stat().st_size // 2),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_part_is_named_at_opening_and_repaired(store, original, engine, damage):
    paths = [path for path in (store.path / "parts").rglob("*") if path.is_file()]
    assert len(paths) > 5
    for path in paths:
        data = path.read_bytes()
        DAMAGE[damage](path)
        for use in (lambda: Datastore(store.path), store.verify):
            with pytest.raises(StoreError, match=f"damaged: .*{path.name}.*knnmt rebuild"):
                use()
        path.write_bytes(data)
        Datastore(store.path)

    for path in paths:
        DAMAGE[damage](path)
    repaired = Datastore.rebuild(store.path, threads=1)
    repaired.verify()
    assert list(repaired.pairs()) == list(original.pairs())
    assert_entries_match_pairs(repaired, engine.model)


def test_opening_reads_only_what_changed_and_verifying_reads_all(store, monkeypatch):
    store.add([("one more", "noch eins")])
    monkeypatch.setattr(knnmt.store.integrity, "file_checksum", lambda path: "as if it had rotted")
    monkeypatch.setattr(knnmt.store.integrity, "check_database", pytest.fail)
    Datastore(store.path).memory()
    for use in (store.verify, lambda: Datastore(store.path)):
        with pytest.raises(StoreError, match="was altered"):
            use()


def test_a_damaged_database_is_refused_or_answers_as_before(store, original):
    path = store.path / "store.sqlite"
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    sources = [source for source, _ in BASE]
    expected = original.lookup(sources), voting_tokens(original)
    used = [offset for offset, byte in enumerate(data) if byte]
    for offset in [*range(16, 108, 4), *rng.sample(used[:1500], 40), *rng.sample(used, 100)]:
        flip(path, offset)
        try:
            opened = Datastore(store.path)
            assert (opened.lookup(sources), voting_tokens(opened)) == expected
        except StoreError:
            refused += 1
        path.write_bytes(data)
    assert refused > 100


@pytest.mark.parametrize("damage", ["pair", "half", "manifest"])
def test_rebuilding_saves_what_it_can_of_a_damaged_database(
    store, original, engine, caplog, damage
):
    path = store.path / "store.sqlite"
    data = path.read_bytes()
    if damage == "half":
        os.truncate(path, len(data) // 2)
    else:
        text = BASE[9][0] if damage == "pair" else '"fingerprint"'
        path.write_bytes(data.replace(text.encode(), text.upper().encode()))
    remains = path.read_bytes()
    with pytest.raises(StoreError, match="damaged"):
        Datastore(store.path)
    if damage == "manifest":
        with pytest.raises(StoreError, match="Give --model"):
            Datastore.rebuild(store.path)

    repaired = Datastore.rebuild(store.path, model=engine)

    lost = len(set(original.pairs()) - set(repaired.pairs()))
    assert lost in {"pair": [1], "half": range(1, len(BASE) - 10), "manifest": [0]}[damage]
    assert "pairs could be read" in caplog.text
    assert (store.path / "damaged.sqlite").read_bytes() == remains
    assert_entries_match_pairs(repaired, engine.model)


def test_a_newer_format_is_refused_untouched(store):
    with closing(sqlite3.connect(store.path / "store.sqlite")) as database:
        database.execute("PRAGMA user_version = 1000")
    before = files_of(store.path)
    uses = [Datastore, Datastore.rebuild, lambda _: store.remove(BASE), lambda _: store.compact()]
    for use in uses:
        with pytest.raises(StoreError, match=r"format 1000.*Upgrade"):
            use(store.path)
    assert files_of(store.path) == before


def test_reading_writes_nothing_to_the_store(store, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KNNMT_CACHE", str(tmp_path / "file" / "cannot be made"))
    paths = [store.path, *store.path.rglob("*")]
    times = [path.stat().st_mtime_ns for path in paths]
    opened = Datastore(store.path)
    opened.memory(), opened.info(), opened.verify(), list(opened.pairs())
    assert opened.lookup(["recent"]) == ["neu"]
    assert [path.stat().st_mtime_ns for path in paths] == times


@contextmanager
def no_file_may_grow_past(size):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


@pytest.mark.parametrize("count", [100, 200, 600])  # fails in the tail, the pairs, the segment
def test_a_full_disk_leaves_the_store_as_it_was(store, original, engine, count):
    pairs = make_pairs(count, seed=1)
    pairs = [(source * 9, target) for source, target in pairs]
    limit = max(len(data) for data in files_of(store.path).values()) + 4096
    with no_file_may_grow_past(limit), pytest.raises(StoreError, match="Cannot use the store"):
        store.add([(source, target, "context " * 200) for source, target in pairs])

    Datastore(store.path).verify()
    assert list(store.pairs()) == list(original.pairs())
    assert files_of(store.path).keys() == files_of(original.path).keys()
    assert store.add(pairs).added == count


def test_data_is_synced_before_the_record_that_names_it(tmp_path, engine, monkeypatch):
    synced, checked = {}, []
    real_sync, real_write = os.fsync, knnmt.store.commit.write_manifest
    real_replace = Path.replace

    def state(status):
        return status.st_size, status.st_mtime_ns

    def fsync(descriptor):
        real_sync(descriptor)
        synced[os.fstat(descriptor).st_ino] = state(os.fstat(descriptor))

    def assert_synced(paths):
        checked.append(paths)
        assert [
            path for path in paths if synced.get(path.stat().st_ino) != state(path.stat())
        ] == []

    def write_manifest(database, manifest):
        parts = [tmp_path / "s" / "parts" / part.name for part in manifest.parts]
        assert_synced([*parts, *(file for part in parts for file in part.iterdir())])
        real_write(database, manifest)

    def replace(path, target):
        if path.name == "store.sqlite":
            assert_synced([path, target.parent, *target.parent.glob("parts/**/*")])
        return real_replace(path, target)

    monkeypatch.delattr("fcntl.F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(knnmt.store.commit, "write_manifest", write_manifest)
    monkeypatch.setattr(Path, "replace", replace)
    store = build(tmp_path / "s", BASE, engine)
    store.add(make_pairs(200, seed=1))
    store.backup(tmp_path / "copy")
    assert len(checked) >= 5
    with connect(store.path) as database:
        prepare_to_write(database)
        assert database.execute("PRAGMA synchronous").fetchone() == (3,)
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_large_part_reaches_the_disk_a_piece_at_a_time(tmp_path, monkeypatch):
    flushed, piece = [], mmap.ALLOCATIONGRANULARITY

    class Watched(mmap.mmap):
        def flush(self, *span):
            flushed.append(span)
            super().flush(*span)

    monkeypatch.setattr(mmap, "mmap", Watched)
    monkeypatch.setattr(knnmt.store.files, "_SYNCED_AT_ONCE", piece)
    for name, size in [("empty", 0), ("large", 2 * piece + 5)]:
        (tmp_path / name).write_bytes(b"x" * size)

    knnmt.store.files.seal(tmp_path)

    assert flushed == [(0, piece), (piece, piece), (2 * piece, 5)]


def test_kills_at_random_moments_lose_nothing():
    script = Path(__file__).with_name("store_kills.py")
    run = subprocess.run([sys.executable, script, "8"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("8 kills")
