import shutil

import numpy as np
import pytest
from make_format_store import DATED, STORES, SYNTHETIC
from store_helpers import assert_entries_match_pairs, quick_engine

from knnmt.options import Options
from knnmt.store import Datastore
from knnmt.store.manifest import FORMAT_VERSION

engine = pytest.fixture(scope="module")(quick_engine)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_store_of_every_format_opens(version, tmp_path, engine):
    store = Datastore(shutil.copytree(STORES / f"format-{version}", tmp_path / "s"))
    store.verify()
    info = store.info()
    assert (info["pairs"], info["replaced_pairs"], info["model"]) == (183, 1, "tiny-t5")
    assert list(store.pairs())[:2] == [DATED, SYNTHETIC]
    assert store.lookup(["Save", "Quit", "Made up"]) == ["Speichern", None, None]

    generation = store.generation()
    indexed, tail = generation.shards
    assert indexed.index
    generation.memory.rule.native(Options())
    for segment in (*indexed.segments, *tail.segments):
        _, tokens, _ = generation.memory.search(segment.float_keys(slice(-5, None)), k=1)
        np.testing.assert_array_equal(tokens[:, 0], segment.values[-5:])

    store.remove([("Save", "Speichern")])
    assert store.lookup(["Save"]) == ["Sichern"]
    assert_entries_match_pairs(Datastore.rebuild(store.path, model=engine), engine.model)
