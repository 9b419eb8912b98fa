"""The scheduler: any batch, any thread count, cancelling, forks and bad requests."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from random_transformer import random_ids, random_model

from bench.systems import resident_mb
from knnmt.engine import Engine, Force, Search
from knnmt.errors import InputError, KnnmtError
from knnmt.memory import Memory, Segment, Shard, quantize_keys
from knnmt.options import Options
from knnmt.store.calibration import cautious_rule
from knnmt.store.index import Index

ENDLESS = Options(beam=64, exact=True, min_length=250, max_length=250)


@pytest.fixture(scope="module")
def model():
    return random_model(width=64, heads=2, head_width=32, inner=256, t5=True)


def sentences(model, count, seed=0):
    random = np.random.default_rng(seed)
    return [random_ids(random, model, random.integers(1, 20)) for _ in range(count)]


@pytest.fixture(scope="module")
def memory(model):
    """An indexed shard and a flat one."""
    pairs = list(zip(sentences(model, 500, 1), sentences(model, 500, 2), strict=True))
    traces = Engine(model, device="cpu").run(Force(*pair, keys=True) for pair in pairs)
    keys = np.concatenate([trace.keys for trace in traces])
    values = np.concatenate([target for _, target in pairs]).astype(np.int32)
    large, small = (
        Segment(*quantize_keys(keys[rows]), values[rows], values[rows])
        for rows in (slice(100, None), slice(100))
    )
    shards = [Shard([large], Index.build([large], threads=1)), Shard([small])]
    return Memory(shards, cautious_rule(scale=30))


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_a_search_has_the_same_bits_alone_and_among_others(model, memory, precision):
    kinds = [
        (Options(max_length=12), memory),
        (Options(max_length=9, beam=3, exact=True, nbest=3, k=5), memory),
        (Options(max_length=7, beam=1), None),
        (Options(max_length=8, beam=2, sampling=True, top_p=0.8), memory),
    ]
    requests = [Search(each, *kinds[i % 4]) for i, each in enumerate(sentences(model, 120))]
    single = Engine(model, device="cpu", precision=precision, threads=1)
    alone = [single.submit([request])[0].result() for request in requests]
    assert len({tuple(found[0].tokens) for found in alone}) > 60
    for threads in (1, 2, 5):
        engine = Engine(model, device="cpu", precision=precision, threads=threads)
        assert list(engine.run(requests)) == alone
        assert [engine.submit([request])[0].result() for request in requests[:8]] == alone[:8]


def test_a_search_s_scores_are_those_of_forcing_its_output(model, memory, device):
    engine = Engine(model, device=device, precision="float32", threads=2)
    sources, options = sentences(model, 6), Options(max_length=15)
    searches = engine.run(Search(source, options, memory) for source in sources)
    for source, (found,) in zip(sources, searches, strict=True):
        (trace,) = engine.run([Force(source, found.tokens, options, memory, scores=True)])
        np.testing.assert_allclose(found.token_scores, trace.log_probs, atol=1e-3)
        assert trace.knn_weight.max() > 0.01


def test_pruning_runs_fewer_rows(model):
    engine = Engine(model, device="cpu", threads=1)
    (source,) = sentences(model, 1)
    lengths = {"min_length": 20, "max_length": 20}
    pruned, exact = engine.submit(
        [Search(source, Options(exact=e, **lengths)) for e in (False, True)]
    )
    assert exact.decoder_rows() == 1 + 5 * 20
    assert pruned.decoder_rows() < exact.decoder_rows()


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan holds freed memory")
def test_dropped_hypotheses_leave_their_cache_entries_to_others():
    model = random_model(heads=4, head_width=64, t5=True)
    engine = Engine(model, device="cpu", precision="float32", threads=1)
    before, _ = resident_mb()
    (job,) = engine.submit([Search([5, 6, 2], ENDLESS)])
    entry_bytes = len(model.members[0].decoder.layers) * 2 * 4 * 64 * 4
    every_entry_mb = job.decoder_rows() * entry_bytes / 1e6
    assert every_entry_mb > 60
    assert resident_mb()[0] - before < every_entry_mb / 2


def test_threads_may_mix_searches_and_forced_passes(model, memory):
    engine = Engine(model, device="cpu", threads=2)

    def work(source):
        ((best,),) = engine.run([Search(source, Options(max_length=10), memory)])
        (trace,) = engine.run([Force(source, best.tokens, keys=True)])
        return best, trace.keys.tobytes()

    sources = sentences(model, 40)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, sources)) == list(map(work, sources))


def test_cancelled_jobs_free_the_engine(model):
    engine = Engine(model, device="cpu", threads=1)
    (source,) = sentences(model, 1)
    (expected,) = engine.run([Search(source)])
    jobs = engine.submit([Search(source, ENDLESS)] * 500)
    for job in jobs:
        job.cancel()
    with pytest.raises(CancelledError):
        jobs[-1].result()
    assert list(engine.run([Search(source)])) == [expected]
    assert all(job.done() for job in jobs)


def test_ctrl_c_interrupts_a_wait(model):
    engine = Engine(model, device="cpu", threads=1)
    jobs = engine.submit([Search(sentences(model, 1)[0], ENDLESS)] * 2000)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        jobs[-1].result()
    assert not jobs[-1].done()
    engine.close()
    assert all(job.done() for job in jobs)
    with pytest.raises(KnnmtError, match="closed"):
        engine.submit([Search([2])])


def test_a_program_may_end_while_a_daemon_thread_waits():
    program = """
import threading, time
from random_transformer import random_model
from knnmt import Options
from knnmt.engine import Engine, Search

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

request = Search([5, 2], Options(beam=64, exact=True, min_length=200, max_length=200))
engine, slow = Engine(random_model(), device="cpu", threads=1), SlowToGo()
threading.Thread(target=engine.submit([request] * 2000)[-1].result, daemon=True).start()
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_its_parent_s_engine(model):
    engine, requests = Engine(model, device="cpu", threads=2), [Search([5, 6, 2])]
    expected = list(engine.run(requests))
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(list(engine.run(requests))))
    child.start()
    assert results.get(timeout=120) == expected
    child.join()


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Search([]), "at least one token"),
        (Search([131]), "below 131, got 131"),
        (Search([-1]), "got -1"),
        (Search([2], prefix=[-3]), "negative"),
        (Search([2], eos=500), "inside the vocabulary"),
        (Force([2], []), "at least one token"),
        (Search([2] * 257), "at most 256 tokens"),
        (Force([2], [2] * 257), "at most 256 tokens"),
    ],
)
def test_a_bad_request_is_named_and_harms_nothing(request_, cause):
    engine = Engine(random_model(), device="cpu", threads=1)
    with pytest.raises(InputError, match=cause):
        engine.submit([Search([2]), request_])
    assert next(engine.run([Search([2])]))[0].tokens[-1] == 2


def test_keys_of_another_width_are_refused(memory):
    with pytest.raises(InputError, match=r"width 30.*got 64"):
        Engine(random_model(), device="cpu").submit([Search([2], memory=memory)])
