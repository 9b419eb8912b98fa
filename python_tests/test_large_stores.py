"""What only large stores do, at a small size: mapped lists, paging, short codes, held shards."""

import mmap
import os
import resource
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from store_helpers import assert_entries_match_pairs, build, make_pairs, quick_engine

from bench import synthetic
from knnmt import Datastore
from knnmt.distributed.shards import HeldShards
from knnmt.engine import Engine, Search
from knnmt.memory import Memory, Segment, Shard
from knnmt.options import Options
from knnmt.rule import Rule
from knnmt.store.index import Index
from knnmt.store.manifest import Manifest
from knnmt.store.segments import as_segment, map_segment
from knnmt.store.shards import train_index


@pytest.fixture(scope="module")
def engine(tiny_model):
    yield from quick_engine(tiny_model)


def random_segment(size, width, seed=0):
    random = np.random.default_rng(seed)
    keys, numbers = random.standard_normal((size, width), np.float32), np.arange(size, dtype="i4")
    return Segment(keys, None, numbers % 100, numbers // 20)


def test_mapped_lists_give_what_loaded_ones_do(tmp_path, engine, monkeypatch):
    pairs, found = make_pairs(450), []
    queries = np.random.default_rng(0).standard_normal((50, 32))
    for name in ("loaded", "mapped"):
        store = build(tmp_path / name, pairs, engine)
        found.append(store.memory().search(queries, 16))
        store.add(make_pairs(190, seed=1))  # too few for a new training, so the index is extended
        store.remove(pairs[:5])
        (shard,) = store.generation().manifest.shards
        assert shard.entries > shard.trained_entries
        assert ("lists.bin" in shard.index.files) == (name == "mapped")
        found.append(Datastore(store.path).memory().search(queries, 16, nprobe=1000))
        monkeypatch.setattr("knnmt.store.index._MAPPED_ENTRIES", 1)
    assert shard.index.files["index.faiss"][0] < shard.index.files["lists.bin"][0] / 4
    for loaded, mapped in zip(found[:2], found[2:], strict=True):
        assert all(map(np.array_equal, loaded, mapped, strict=True))


@pytest.mark.parametrize("very_large", [True, False])
def test_a_shard_that_does_not_stay_in_memory_is_read_in_small_pages(
    tmp_path, monkeypatch, very_large
):
    if very_large:
        monkeypatch.setattr("knnmt.memory._MOST_BYTES_WHOLE", 1)
    segment = random_segment(8000, 1024)
    index = Index.build([segment], "SQ4", 1)
    for name in ("keys", "values", "pairs"):
        with (tmp_path / f"{name}.npy").open("wb") as file:
            np.save(file, getattr(segment, name))
            file.flush()
            os.fsync(file.fileno())
    columns = map_segment(tmp_path)
    memory = Memory([Shard([as_segment(columns)], index)], Rule(1))
    # The first search may read its own code from the disk, which would be counted too.
    Memory([Shard([segment], index)], Rule(1)).search([segment.keys[0]], 16)

    def bytes_read(query):
        columns["keys"].base.madvise(mmap.MADV_DONTNEED)
        with (tmp_path / "keys.npy").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        found = memory.search([query], 16)
        read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
        expected = ((segment.keys[found[2][0]] - query) ** 2).sum(axis=1)
        np.testing.assert_allclose(found[0][0], expected, rtol=1e-4, atol=1e-3)
        return read

    reads = [bytes_read(query) for query in segment.keys[: 2 if very_large else 100]]
    if not reads[0]:
        pytest.skip("the temporary folder is not on a disk whose reads are counted")
    large = [read for read in reads if read > 48 * (4096 + 2 * mmap.PAGESIZE)]
    assert large == reads[: len(large)]
    assert sum(large[:-1]) < 2.1 * segment.keys.nbytes
    assert not (very_large and large)


def test_an_index_that_outlives_its_keys_gives_truer_distances(tmp_path):
    segment, errors = random_segment(5000, 256), {}
    for name in ("keys", "values", "pairs"):
        np.save(tmp_path / f"{name}.npy", getattr(segment, name))
    queries = random_segment(50, 256, seed=1).keys
    for key_dtype in ("float32", "none"):
        index = train_index(tmp_path, Manifest(None, key_dtype, None), 1)
        memory = Memory([Shard([replace(segment, keys=None)], index)], Rule(1))
        estimates, _, entries = memory.search(queries, 8)
        true = ((segment.keys[entries] - queries[:, None]) ** 2).sum(axis=2)
        errors[key_dtype] = np.abs(estimates / true - 1).mean()
    assert errors["none"] < 0.7 * errors["float32"]


def test_a_store_of_short_codes_stays_one_as_it_grows(tmp_path, engine):
    pairs = make_pairs(20)
    store = build(tmp_path / "s", pairs, engine, key_dtype="none")
    for seed, count in enumerate([200, 190, 500, 190], 1):
        store.add(make_pairs(count, seed))
        assert not list(store.path.rglob("keys.npy"))
        assert_entries_match_pairs(store, engine.model)
    # The third addition outgrew the index, and got its own.
    assert [shard.frozen for shard in store.generation().manifest.shards] == [True, True]
    keyed = build(tmp_path / "keyed", store.pairs(), engine).generation().columns[0]
    queries = keyed["keys"][::50] * keyed["scales"][::50, None]
    tokens = store.memory().search(queries, 16)[1]
    assert np.mean((tokens == keyed["values"][::50, None]).any(axis=1)) > 0.9


def test_a_step_makes_one_call_to_held_shards(tiny_model, device, monkeypatch):
    """A local search takes the place of the round trip, so that every device can count them."""
    first, second, calls = Shard([random_segment(300, 32)]), Shard([random_segment(200, 32, 1)]), []
    rule = Rule.paper(8, 50.0, 0.5)

    def search(self, nprobe, removed, keys, k, excluded):
        calls.append(len(keys))
        return Memory([second], rule, np.frombuffer(removed, np.int32)).search(keys, k)

    monkeypatch.setattr(HeldShards, "_search", search)
    held = HeldShards((), sizes=[len(second)], key_width=32)
    options = Options(exact=True, beam=40, min_length=3, max_length=3)
    with closing(Engine(tiny_model, device=device, precision="float32", threads=4)) as engine:
        memories = Memory([first, held], rule, [3]), Memory([first, second], rule, [3])
        found, expected = engine.run(Search([5, 6, 1], options, each) for each in memories)
    assert calls == [1, 40, 40, 40]
    assert found[0].tokens == expected[0].tokens
    assert found[0].score == pytest.approx(expected[0].score, abs=1e-3)


def test_the_benchmarks_shortcuts_agree_with_its_keys(tmp_path, engine):
    (real,) = build(tmp_path / "s", make_pairs(200), engine).generation().shards
    queries = real.segments[0].float_keys(np.arange(0, 4000, 100)) + np.float32(0.1)
    synthetic.prepare(real, [3000, 12_000], queries, tmp_path / "large")
    for size in 3000, 12_000:
        shard = synthetic.open_shard(tmp_path / "large", size)
        keys = shard.segments[0].float_keys()
        expected = np.sort(((keys - queries[:, None]) ** 2).sum(axis=2))[:, :16]
        exact = np.load(tmp_path / "large" / f"exact-{size}.npz")["distances"]
        np.testing.assert_allclose(exact, expected, rtol=1e-4)
        found = Memory([shard], Rule(1)).search(queries, 16)[0]
        assert shard.index.size == size and np.mean(found <= 1.0001 * expected[:, -1:]) > 0.7
