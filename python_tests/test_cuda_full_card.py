"""A GPU whose memory has run out: really so on a card, and at every allocation on the emulator."""

import gc
from contextlib import closing, contextmanager, suppress
from itertools import count

import emulated_gpu
import numpy as np
import pytest
from random_transformer import random_model
from test_cuda_engine import agreement, run
from test_cuda_retrieval import ON_HOST, clustered, one_thread, search, segment_of  # noqa: F401

from knnmt import DeviceError
from knnmt.devices import cuda_module
from knnmt.engine import Engine, Force, Search
from knnmt.memory import Memory, Shard
from knnmt.options import Options
from knnmt.rule import Rule
from knnmt.store.faiss_gpu import SCRATCH_BYTES
from knnmt.store.index import Index

MIB = 1 << 20


def free_bytes():
    return cuda_module().inspect_gpu()[1]


@contextmanager
def card_filled(leaving=0):
    """Takes the rest of the card's memory, as another program might."""
    gc.collect()
    taken = []
    for size in (1 << bits for bits in range(34, 7, -2)):
        with suppress(DeviceError):
            while not leaving or free_bytes() - size >= leaving:
                taken.append(cuda_module().allocate(size))
    try:
        yield
    finally:
        taken.clear()


def store_with_a_tail():
    keys = clustered(900, 32)
    own, tail = segment_of(keys[:800]), segment_of(keys[800:], first=800)
    shards = [Shard([tail]), Shard([own], Index.build([own], "IVF4,Flat", threads=1))]
    return Memory(shards, Rule.paper(8, 20, 0.5), [4, 9])


def test_a_model_that_does_not_fit_is_an_error(cuda):
    with card_filled(), pytest.raises(DeviceError, match=r"out of memory.*use the device cpu"):
        Engine(random_model(vocabulary=50_000), device=cuda)


def test_only_the_jobs_at_hand_fail(cuda):
    model, requests = random_model(), [Search([5, 6, 2], Options(max_length=3))]
    with closing(Engine(model, device=cuda, precision="float32")) as engine:
        with card_filled(), pytest.raises(DeviceError, match="KNNMT_CUDA_ROWS"):
            list(engine.run(requests))
        assert agreement(engine.run(requests), run(model, requests, "cpu")) == 1


@pytest.mark.parametrize("factory", [None, "IVF4,Flat"])
def test_a_part_that_does_not_fit_is_searched_on_the_host(caplog, factory):
    keys, queries = clustered(900, 32), clustered(20, 32, seed=1)
    own, tail = segment_of(keys[:800]), segment_of(keys[800:], first=800)
    shards = [Shard([tail]), Shard([own], Index.build([own], factory, threads=1))]
    memory = Memory(shards, Rule(8), [4, 9])
    with card_filled(leaving=SCRATCH_BYTES - 8 * MIB):
        distances, _, entries, used = search(memory, queries, 8)
    expected = memory.search(queries, 8)
    np.testing.assert_allclose(distances, expected[0], rtol=1e-4)
    np.testing.assert_array_equal(entries, expected[2])
    assert used["host_searches"] == 1  # the small part is on the card all the same
    assert f"800 of the store's entries are {ON_HOST}" in caplog.text and "GiB" in caplog.text


def test_an_index_is_built_on_the_host_instead():
    segments, queries = [segment_of(clustered(800, 32))], clustered(20, 32, seed=1)
    with card_filled():
        index = Index.build(segments, threads=1, device="cuda")
    ours, usual = (
        Memory([Shard(segments, each)], Rule(8)).search(queries, 8)[2]
        for each in (index, Index.build(segments, threads=1))
    )
    np.testing.assert_array_equal(ours, usual)


def test_any_one_allocation_may_fail(cuda):
    """Whichever does, the result is right or an error, the next is right, and nothing leaks."""
    model = random_model(width=32, heads=1, head_width=8, inner=8, vocabulary=101)

    def requests():
        memory = store_with_a_tail()
        return Search([5, 2], Options(beam=2, max_length=2), memory), Force(
            [5, 2], [7, 2], memory=memory, scores=True, attention=True
        )

    def check(engine, both):
        found, trace = engine.run(both)
        assert agreement([found], [expected[0]]) == 1
        np.testing.assert_allclose(trace.log_probs, expected[1].log_probs, atol=1e-3)

    expected, errors = run(model, requests(), "cpu"), 0
    gc.collect()
    before = free_bytes()
    for failing in count(1):
        engine, both = None, requests()
        with emulated_gpu.setting("failing_allocation", failing) as countdown:
            try:
                engine = Engine(model, device=cuda, precision="float32", threads=1)
                check(engine, both)
            except DeviceError as error:
                assert "out of memory" in str(error)
                errors += 1
            if countdown.value > 0:
                break
        if engine:
            check(engine, both)
    del engine, both
    gc.collect()
    assert errors > failing / 2 > 20
    assert free_bytes() == before
