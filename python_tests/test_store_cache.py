import shutil
from contextlib import closing

import pytest
from store_helpers import quick_engine
from tiny_models import make_t5

from knnmt.corpus import ReadReport
from knnmt.engine import Engine
from knnmt.errors import InputError, StoreError
from knnmt.models import load_model
from knnmt.store.memory_cache import cached_store

engine = pytest.fixture(scope="module")(quick_engine)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KNNMT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "memories"


@pytest.fixture
def memory(tmp_path, cache):
    path = tmp_path / "memory.tsv"
    path.write_text("Save\tSpeichern\n")
    return path


def use(memory, engine):
    """The translation of "Save", and whether the store had to be built."""
    report = ReadReport()
    return cached_store([memory], engine, report).lookup(["Save"])[0], report.pairs > 0


def test_a_memory_is_built_once_for_its_content_and_model(memory, engine, cache, tmp_path):
    assert use(memory, engine) == ("Speichern", True)
    assert use(memory, engine) == ("Speichern", False)
    assert use(shutil.copy(memory, tmp_path / "copy.tsv"), engine) == ("Speichern", False)
    other = load_model(make_t5(tmp_path / "other", seed=1), "en", "de")
    with closing(Engine(other, device="cpu", threads=1)) as other_engine:
        assert use(memory, other_engine) == ("Speichern", True)
    assert use(memory, engine) == ("Speichern", False)
    assert cache.stat().st_mode & 0o077 == 0


def test_superseded_content_goes_once_nobody_uses_it(memory, engine, cache):
    in_use = cached_store([memory], engine)
    memory.write_text("Save\tSichern\n")
    assert use(memory, engine) == ("Sichern", True)
    assert in_use.lookup(["Save"]) == ["Speichern"]
    in_use.close()
    use(memory, engine)
    assert len(list(cache.iterdir())) == 1


def test_a_damaged_cache_is_built_again(memory, engine, cache):
    use(memory, engine)
    next(cache.rglob("keys.npy")).write_bytes(b"")
    assert use(memory, engine) == ("Speichern", True)


def test_a_cached_store_takes_no_edit_that_it_could_lose(memory, engine):
    with pytest.raises(StoreError, match="Edit its file"):
        cached_store([memory], engine).add([("Open", "Öffnen")])


@pytest.mark.parametrize("name", ["absent.tsv", "."])
def test_a_memory_must_be_a_file(cache, tmp_path, engine, name):
    with pytest.raises(InputError):
        cached_store([tmp_path / name], engine)
