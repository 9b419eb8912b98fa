"""Kills build, add, remove and compact at random moments, and checks what is left.

    python python_tests/store_kills.py 200

The victims are forks of this process, which itself never starts a thread.
"""

import os
import random
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from store_helpers import assert_entries_match_pairs, make_pairs, texts, use_quick_calibration
from tiny_models import make_t5

import knnmt.store.build
from knnmt.errors import StoreError
from knnmt.models import load_model
from knnmt.store import Datastore

KINDS = "build", "add", "remove", "compact"
BASE = make_pairs(300)


def run_steps(steps, seconds=None):
    """Runs the steps in a child, killed after `seconds`. Returns how many were acknowledged."""
    reader, writer = os.pipe()
    alive, held = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            for step in steps:
                step()
                os.write(writer, b".")
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writer)
    os.close(held)
    if not select.select([alive], [], [], seconds)[0]:
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"the child ended with {status}"
    os.close(alive)
    with os.fdopen(reader, "rb") as acknowledgements:
        return len(acknowledgements.read())


def build(path, model):
    knnmt.store.build.CHECKPOINT_SECONDS = 0.02
    Datastore.build(path, BASE, model=model, threads=1)


def plan(kind, store, rng):
    """The steps of one trial, and the pairs that the store holds before and after each."""
    steps, states = [], [dict(BASE)]
    for _ in range(1 if kind == "compact" else 8):
        state = dict(states[-1])
        if kind == "add":
            pairs = make_pairs(rng.choice([1, 1, 1, 60, 200]), rng.randrange(1, 10**6))
            pairs.append((rng.choice(list(state)), f"Korrektur {len(states)}"))
            steps.append(partial(store.add, pairs))
            state.update(pairs)
        else:
            sources = rng.sample(list(state), rng.choice([1, 5, 20]))
            steps.append(partial(store.remove, sources))
            for source in sources:
                del state[source]
        states.append(state)
    # Closing waits for re-indexing, so that it gets its share of the kills.
    return [*steps, store.compact if kind == "compact" else store.close], [*states, states[-1]]


def trial(kind, path, base, model, seconds, rng):
    """Returns whether the kill came before the work was done, and how long the child ran."""
    if kind == "build":
        steps, states = [partial(build, path, model)], [dict(BASE)] * 2
    else:
        shutil.copytree(base, path)
        steps, states = plan(kind, Datastore(path, threads=1), rng)
    start = time.monotonic()
    done = run_steps(steps, seconds)
    elapsed = time.monotonic() - start
    if kind == "build" and not done:
        try:
            Datastore(path)
        except StoreError:
            run_steps(steps)
    store = Datastore(path, threads=1)
    store.verify()
    assert texts(store) in [Counter(state.items()) for state in states[done : done + 2]]
    assert_entries_match_pairs(store, model)
    run_steps([partial(store.add, [("after the kill", "danach")]), store.close])
    assert store.lookup(["after the kill"]) == ["danach"]
    shutil.rmtree(path)
    return done < len(steps), elapsed


def main(kills):
    rng, landed, longest = random.Random(0), Counter(), {}
    use_quick_calibration(pytest.MonkeyPatch())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["KNNMT_CACHE"] = str(folder / "cache")
        model = load_model(make_t5(folder / "model"), "en", "de")
        base = folder / "base"
        run_steps([partial(build, base, model)])
        Datastore(base).memory()  # imports what every child would
        while landed.total() < kills:
            kind = KINDS[landed.total() % len(KINDS)]
            seconds = rng.uniform(0, longest[kind]) if kind in longest else None
            was_killed, elapsed = trial(kind, folder / "store", base, model, seconds, rng)
            landed[kind] += was_killed
            # Follows the machine's pace, so that kills cover a whole run and few come too late.
            longest[kind] = 1.1 * longest[kind] if was_killed else elapsed
    print(f"{landed.total()} kills {dict(landed)}: nothing lost, and every store opened.")


if __name__ == "__main__":
    main(int(sys.argv[1]))
