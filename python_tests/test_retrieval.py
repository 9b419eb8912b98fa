"""Neighbours from the core against brute force in NumPy."""

import faiss
import numpy as np
import pytest

from knnmt.errors import InputError, StoreError
from knnmt.memory import Memory, Segment, Shard, quantize_keys
from knnmt.rule import Rule
from knnmt.store.index import FLAT_LIMIT, Index

WIDTH = 48


def clustered(count, seed):
    centres = np.random.default_rng(0).standard_normal((100, WIDTH), np.float32)
    random = np.random.default_rng(seed)
    noise = random.standard_normal((count, WIDTH), np.float32)
    return centres[random.integers(100, size=count)] + 0.3 * noise


def segment(count, seed=1, first=0):
    entries = np.arange(first, first + count, dtype=np.int32)
    return Segment(*quantize_keys(clustered(count, seed)), entries + 70_000, entries // 10)


def brute_force(segments, queries):
    keys = np.concatenate([each.float_keys() for each in segments]).astype(np.float64)
    return (queries**2).sum(1)[:, None] - 2 * queries @ keys.T + (keys**2).sum(1)


def recall(found, exact):
    best = np.argsort(exact)[:, : found.shape[1]]
    return np.mean([np.isin(a, b).mean() for a, b in zip(best, found, strict=True)])


@pytest.fixture(scope="module")
def indexed():
    segments = [segment(5000), segment(3000, seed=2, first=5000)]
    return Shard(segments, Index.build(segments, threads=1))


@pytest.mark.parametrize("size", [1, 7, 8, 65, 1000, FLAT_LIMIT])
def test_flat_search_matches_brute_force(size):
    own, queries = segment(size), clustered(30, seed=5)
    distances, tokens, entries = Memory([Shard([own])], Rule(8)).search(queries, 8)
    found = min(size, 8)
    exact = brute_force([own], queries)
    np.testing.assert_allclose(distances[:, :found], np.sort(exact)[:, :8], rtol=1e-4)
    np.testing.assert_array_equal(tokens[:, :found], own.values[entries[:, :found]])
    assert np.isinf(distances[:, found:]).all()
    assert (tokens[:, found:] == -1).all()
    assert (entries[:, found:] == -1).all()


def test_index_finds_most_neighbors_and_gives_their_true_distances(indexed):
    queries = clustered(100, seed=5)
    distances, tokens, entries = Memory([indexed], Rule(8)).search(queries, 8)
    exact = brute_force(indexed.segments, queries)
    np.testing.assert_allclose(distances, np.take_along_axis(exact, entries, 1), rtol=1e-4)
    np.testing.assert_array_equal(tokens, entries + 70_000)
    assert (np.diff(distances) >= 0).all()
    assert recall(entries, exact) > 0.9


def test_more_probes_find_more(indexed):
    queries = np.random.default_rng(3).standard_normal((50, WIDTH), np.float32)
    exact, memory = brute_force(indexed.segments, queries), Memory([indexed], Rule(8))
    one, many = (recall(memory.search(queries, 8, nprobe)[2], exact) for nprobe in (1, 2048))
    assert one < 0.7 < many


def test_a_query_has_the_same_neighbors_in_any_batch(indexed):
    memory, queries = Memory([indexed], Rule(8)), clustered(200, seed=6)
    together = memory.search(queries, 16)
    alone = [memory.search(query[None], 16) for query in queries]
    for whole, parts in zip(together, zip(*alone, strict=True), strict=True):
        np.testing.assert_array_equal(whole, np.concatenate(parts))


@pytest.mark.parametrize("uses_index", [False, True])
def test_removed_pairs_are_never_found_and_others_take_their_place(indexed, uses_index):
    shard = indexed if uses_index else Shard([segment(3000)])
    queries = clustered(3, seed=7)
    nearest = np.argsort(brute_force(shard.segments, queries))[:, :60]
    removed = np.unique(nearest // 10)
    _, _, entries = Memory([shard], Rule(8), removed).search(queries, 8)
    assert (entries >= 0).all()
    assert not np.isin(entries // 10, removed).any()


def test_shards_and_stores_merge_to_the_nearest_of_all():
    parts, queries = [segment(n, seed=n) for n in (50, 3, 700)], clustered(20, seed=8)
    stores = [Memory([Shard(parts[:2])], Rule(8)), Memory([Shard(parts[2:])], Rule(4))]
    _, _, entries = Memory.union(stores).search(queries, 8)
    np.testing.assert_array_equal(entries, np.argsort(brute_force(parts, queries))[:, :8])


@pytest.mark.parametrize("factory", ["Flat", "IVF16,PQ12x4", "HNSW16", "PCA32,IVF16,SQ8"])
def test_an_expert_s_index_is_searched_and_reranked(factory):
    own, queries = segment(1500), clustered(20, seed=9)
    memory = Memory([Shard([own], Index.build([own], factory, threads=1))], Rule(8))
    distances, _, entries = memory.search(queries, 8, nprobe=4)
    exact = brute_force([own], queries)
    np.testing.assert_allclose(distances, np.take_along_axis(exact, entries, 1), rtol=1e-4)
    assert recall(entries, exact) > 0.9


def test_without_keys_the_distances_are_faiss_s():
    keys, queries = clustered(500, seed=1), clustered(4, seed=2)
    plain = faiss.IndexFlatL2(WIDTH)
    plain.add(keys)
    values = np.arange(500, dtype=np.int32)
    shard = Shard([Segment(None, None, values, values)], Index.from_faiss(plain))
    distances, tokens, _ = Memory([shard], Rule(8)).search(queries, 8)
    expected = plain.search(queries, 8)
    np.testing.assert_allclose(distances, expected[0], rtol=1e-5)
    np.testing.assert_array_equal(tokens, expected[1])


def test_an_index_is_saved_whole_and_extended_without_changing(indexed, tmp_path):
    indexed.index.save(tmp_path)
    loaded, more, queries = Index.load(tmp_path), segment(40, 3, 8000), clustered(9, seed=4)
    longer = loaded.extended([more])
    assert (loaded.size, longer.size, longer.trained_size) == (8000, 8040, 8000)
    before = Memory([indexed], Rule(8)).search(queries, 8)[2]
    after = Memory([Shard(indexed.segments, loaded)], Rule(8)).search(queries, 8)[2]
    np.testing.assert_array_equal(before, after)
    memory = Memory([Shard([*indexed.segments, more], longer)], Rule(8))
    np.testing.assert_array_equal(memory.search(more.float_keys(), 1)[2][:, 0], range(8000, 8040))


def test_a_call_that_disagrees_with_python_s_is_refused():
    class Shifted(faiss.IndexFlatL2):
        def search_c(self, rows, queries, *outputs):
            super().search_c(rows, faiss.swig_ptr(others), *outputs)

    index, others = Shifted(WIDTH), clustered(2, seed=2)
    index.add(clustered(10, seed=1))
    with pytest.raises(StoreError, match=rf"Shifted of Faiss {faiss.__version__}.*differ"):
        Index.from_faiss(index).finder(None)


def test_unusable_indexes_are_named():
    with pytest.raises(InputError, match=r"IVF4096,Flat.*50 keys"):
        Index.build([segment(50)], "IVF4096,Flat")
    with pytest.raises(StoreError, match="L2"):
        Index.from_faiss(faiss.IndexFlatIP(WIDTH))
