"""Searching stores on the GPU, against brute force. The emulator lets CPU indexes play Faiss's."""

import ctypes
import gc
import signal
import time
from contextlib import closing

import emulated_gpu
import faiss
import numpy as np
import pytest
from random_transformer import random_model

from knnmt import Datastore, Translator
from knnmt.devices import cuda_module
from knnmt.engine import Engine, Force, Search
from knnmt.memory import Memory, Segment, Shard, quantize_keys
from knnmt.options import Options
from knnmt.rule import Rule
from knnmt.store import calibration, gpu_index
from knnmt.store.gpu_index import on_gpu
from knnmt.store.index import Index

ON_HOST = "searched on the CPU"


@pytest.fixture(autouse=True)
def one_thread(cuda):
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    yield
    faiss.omp_set_num_threads(before)


def clustered(size, width, seed=0):
    """Like real keys, they vary in far fewer directions than they have."""
    basis = np.random.default_rng(0).standard_normal((12, width), np.float32) / 12**0.5
    return np.random.default_rng(seed).standard_normal((size, 12), np.float32) @ basis


def segment_of(keys, quantized=True, first=0):
    numbers = np.arange(first, first + len(keys), dtype=np.int32)
    return Segment(
        *(quantize_keys(keys) if quantized else (keys, None)), numbers % 100, numbers // 3
    )


def search(memory, queries, k, nprobe=None):
    before = cuda_module().counters()
    found = on_gpu(memory, nprobe, 2).search(queries, k)
    return *found, {name: n - before[name] for name, n in cuda_module().counters().items()}


def exact_distances(segments, queries, removed=()):
    keys = np.concatenate([each.float_keys() for each in segments]).astype(np.float64)
    exact = np.stack([((keys - query) ** 2).sum(-1) for query in queries])
    exact[:, np.isin(np.concatenate([each.pairs for each in segments]), removed)] = np.inf
    return exact


def recall(entries, exact):
    nearest = np.argsort(exact)[:, : entries.shape[1]]
    return np.mean([np.isin(*both).mean() for both in zip(nearest, entries, strict=True)])


@pytest.mark.parametrize(
    ("size", "width", "k"), [(1, 3, 1), (5, 24, 8), (65, 131, 8), (1501, 24, 1024), (4000, 64, 16)]
)
def test_flat_shards_match_brute_force(size, width, k):
    keys, queries = clustered(3 * size, width), clustered(3, width, seed=1)
    segments = [segment_of(keys[i * size :][:size], i != 1, i * size) for i in range(3)]
    removed = np.arange(1, size, 2)
    memory = Memory([Shard(segments[:2]), Shard(segments[2:])], Rule(k), removed)
    distances, tokens, entries, used = search(memory, queries, k)

    exact = np.pad(
        exact_distances(segments, queries, removed), [(0, 0), (0, k)], constant_values=np.inf
    )
    np.testing.assert_allclose(distances, np.sort(exact)[:, :k], rtol=1e-4)
    np.testing.assert_allclose(distances, np.take_along_axis(exact, entries, 1), rtol=1e-4)
    np.testing.assert_array_equal(tokens, np.where(entries < 0, -1, entries % 100))
    assert used["host_searches"] == 0


def test_equal_keys_come_in_order_and_an_empty_memory_finds_nothing():
    keys = np.ones((700, 8), np.float32)
    memory = Memory([Shard([segment_of(keys)])], Rule(8))
    assert search(memory, keys[:1], 40)[2].tolist() == [list(range(40))]
    assert search(Memory([], Rule(8)), keys[:1], 2)[2].tolist() == [[-1, -1]]


@pytest.mark.parametrize("width", [512, 1024])
def test_the_default_index_finds_what_the_cpu_s_does(width, caplog):
    keys, queries = clustered(1500, width), clustered(200, width, seed=1)
    segments = [segment_of(keys[:1000]), segment_of(keys[1000:], first=1000)]
    memory = Memory([Shard(segments, Index.build(segments, threads=1))], Rule(8))
    on_gpu(memory, None, 1)
    distances, _, entries, used = search(memory, queries, 8)

    exact = exact_distances(segments, queries)
    np.testing.assert_allclose(distances, np.take_along_axis(exact, entries, 1), rtol=1e-4)
    assert recall(entries, exact) >= recall(memory.search(queries, 8)[2], exact) - 0.02
    assert recall(search(memory, queries[:10], 8, nprobe=10**6)[2], exact[:10]) == 1
    assert (used["faiss_searches"], used["host_searches"], caplog.text) == (1, 0, "")


def test_the_gpu_s_shorter_lists_find_what_the_cpu_s_do(monkeypatch):
    monkeypatch.setattr(gpu_index, "_ENTRIES_PER_LIST", 10)
    keys, queries = clustered(6000, 32), clustered(40, 32, seed=1)
    segments = [segment_of(keys)]
    memory = Memory([Shard(segments, Index.build(segments, threads=1))], Rule(8))
    exact = exact_distances(segments, queries)
    for nprobe in (2, None):
        usual = recall(memory.search(queries, 8, nprobe)[2], exact)
        assert recall(search(memory, queries, 8, nprobe)[2], exact) >= usual - 0.05
    assert recall(search(memory, queries, 8, nprobe=128)[2], exact) == 1


def test_lists_found_on_the_gpu_make_an_ordinary_index(tmp_path):
    keys, queries = clustered(3000, 32), clustered(40, 32, seed=1)
    segments = [segment_of(keys)]
    Index.build(segments, threads=1, device="cuda").save(tmp_path)
    gc.collect()
    ours, usual = (
        recall(Memory([Shard(segments, index)], Rule(8)).search(queries, 8)[2], exact)
        for exact in [exact_distances(segments, queries)]
        for index in (Index.load(tmp_path), Index.build(segments, threads=1))
    )
    assert ours >= usual - 0.03 > 0.5


def test_the_search_goes_on_past_removed_pairs():
    keys, query = clustered(3000, 32), clustered(1, 32, seed=1)
    segments = [segment_of(keys)]
    shard = Shard(segments, Index.build(segments, threads=1))
    removed = np.argsort(exact_distances(segments, query)[0])[:300] // 3
    *_, entries, used = search(Memory([shard], Rule(8), removed), query, 8, nprobe=1000)
    assert recall(entries, exact_distances(segments, query, removed)) == 1
    assert used["faiss_searches"] > 2


@pytest.mark.parametrize(
    ("factory", "keeps_keys", "on_host"),
    [
        ("PCA16,IVF8,PQ8np", True, False),
        ("PCA16,IVF8,PQ8np", False, False),
        ("IVF8,Flat", False, False),
        ("Flat", True, False),
        ("HNSW16", True, True),
        ("IVF8,PQ16x4fs", False, True),
    ],
)
def test_an_expert_s_index_is_moved_if_it_can_be(factory, keeps_keys, on_host, caplog):
    keys, queries = clustered(600, 32) + 3, clustered(20, 32, seed=1) + 3
    own, tail = segment_of(keys[:500]), segment_of(keys[500:], first=500)
    index = Index.build([own], factory, threads=1)
    own = own if keeps_keys else Segment(None, None, own.values, own.pairs)
    memory = Memory([Shard([tail]), Shard([own], index)], Rule(8))
    distances, _, _, used = search(memory, queries, 8)
    np.testing.assert_allclose(distances, memory.search(queries, 8)[0], rtol=0.1)
    assert (ON_HOST in caplog.text) == on_host == (used["faiss_searches"] == 0)


@pytest.mark.parametrize("emphasis", [True, False])
def test_corrected_terms_count_as_on_the_cpu(emphasis):
    keys, queries = clustered(230, 32), clustered(40, 32, seed=1)
    own, terms = segment_of(keys[:200]), segment_of(keys[200:], first=200)
    own.values[:] %= 6
    replaced = np.arange(30, dtype=np.int32) % 4
    memory = Memory([Shard([own]), Shard([terms], None, replaced, reach=35)], Rule(8), [70])
    found = on_gpu(memory, None, 1, emphasis).search(queries, 8)
    expected = memory.native(None, emphasis).search(queries, 8)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert (0 < (found[2] >= 200).mean() < 1) == emphasis


def test_a_store_s_memory_is_freed_with_it():
    if not emulated_gpu.is_installed():
        pytest.skip("needs the emulator's exact account of memory")
    gc.collect()
    before = cuda_module().inspect_gpu()[1]
    segments = [segment_of(clustered(500, 32))]
    memory = Memory([Shard(segments, Index.build(segments, threads=1)), Shard(segments)], Rule(8))
    on_gpu(memory, None, 1)
    assert cuda_module().inspect_gpu()[1] < before
    del memory
    assert cuda_module().inspect_gpu()[1] == before


def test_decoding_puts_two_graphs_around_faiss_and_hides_excluded_pairs(cuda):
    model, steps = random_model(width=32), 30
    segments = [segment_of(clustered(600, 32))]
    memory = Memory(
        [Shard(segments, Index.build(segments, "IVF4,Flat", 1))], Rule.paper(4, 20, 0.5)
    )
    on_gpu(memory, None, 1)
    options = Options(beam=2, exact=True, min_length=steps, max_length=steps)
    requests = [Search([5, 6, 2], options, memory)]
    forced = Force([5, 2], [7, 8, 2], memory=memory, scores=True, exclude=range(190))
    results = {}
    for device in ("cpu", cuda):
        with closing(Engine(model, device=device, precision="float32", threads=1)) as engine:
            before = cuda_module().counters()
            ((best,),) = engine.run(requests)
            used = {name: n - before[name] for name, n in cuda_module().counters().items()}
            results[device] = best.tokens, next(engine.run([forced])).entries.tolist()
    assert results[cuda] == results["cpu"] and np.min(results[cuda][1]) >= 3 * 190
    assert used["faiss_searches"] == steps + 1 and used["waits"] <= steps + 5
    assert used["graph_launches"] > steps + 1


@pytest.mark.parametrize("factory", [None, "IVF4,Flat", "HNSW16"])
def test_a_search_never_waits_for_python(device, factory):
    segments = [segment_of(clustered(600, 32))]
    memory = Memory([Shard(segments, Index.build(segments, factory, 1))], Rule.paper(4, 20, 0.5))
    request = Search([5, 2], Options(beam=1, min_length=20, max_length=20), memory)
    with closing(Engine(random_model(width=32), device=device, threads=1)) as engine:
        start = time.monotonic()
        list(engine.run([request]))
        enough = 0.2 + 3 * (time.monotonic() - start)
        for _ in range(3):  # a busy machine may need longer
            (job,) = engine.submit([request])
            ctypes.PyDLL(None).usleep(int(enough * 1e6))  # keeps the interpreter's lock
            if job.done():
                return
            enough *= 2
    pytest.fail("the search stood still while Python's lock was held")


def test_a_signal_still_stops_faiss_on_the_main_thread():
    segments = [segment_of(clustered(600, 32))]
    Index.build(segments, "IVF4,Flat", 1).finder(None)
    means, keys = faiss.Clustering(32, 500), clustered(50_000, 32)
    means.niter = 300
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
    try:
        with pytest.raises((KeyboardInterrupt, RuntimeError)):
            means.train(keys, faiss.IndexFlatL2(32))
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert means.iteration_stats.size() < 100


@pytest.mark.parametrize(("builder", "user"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_store_built_on_one_device_serves_on_the_other(
    tiny_model, tmp_path, builder, user, monkeypatch
):
    monkeypatch.setattr(calibration, "_SCALE_SENTENCES", 1)  # the emulator is slow
    pairs = [("Save the file.", "Datei speichern."), ("Open the door.", "Mach die Tür auf.")]
    settings = {"source": "en", "target": "de", "threads": 1, "raw_text": True}
    store = Datastore.build(tmp_path / "s", pairs, model=tiny_model, device=builder, **settings)
    rule = {"exact": True, "k": 1, "knn_weight": 0.999, "beam": 1, "max_length": 30}
    with Translator(tiny_model, store=store, device=user, threads=1) as translator:
        assert translator.translate([pair[0] for pair in pairs], **rule) == [p[1] for p in pairs]
        translator.store.remove(["Save the file."])
        assert translator.translate(["Save the file."], **rule) != ["Datei speichern."]
