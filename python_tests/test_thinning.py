"""Making a store smaller: `compact(entries)`."""

import subprocess
import sys

import numpy as np
import pytest
from store_helpers import (
    assert_entries_match_pairs,
    build,
    files_of,
    make_pairs,
    quick_engine,
    texts,
)

from knnmt import Datastore, InputError, StoreError, Translator
from knnmt.store import thinning
from knnmt.store.foreign import from_entries
from knnmt.store.thinning import Queries, count_entries, eliminate, removal_costs


@pytest.fixture(scope="module")
def engine(tiny_model):
    yield from quick_engine(tiny_model)


def queries_on_a_line(points, tokens, model_probs):
    distances = (points[:, None] - points).astype(np.float32) ** 2
    np.fill_diagonal(distances, np.inf)
    neighbors = np.argsort(distances, axis=1)[:, :8]
    votes = thinning._vote(np.take_along_axis(distances, neighbors, 1))
    votes *= np.where(tokens[neighbors] == tokens[:, None], 1, -1)
    own = thinning._vote(np.minimum(distances.min(axis=1), 2) / 2)
    return Queries(neighbors, votes, own, model_probs.astype(np.float32))


def test_a_cost_is_what_dropping_that_entry_alone_adds_to_the_loss():
    rng = np.random.default_rng(0)
    queries = queries_on_a_line(rng.uniform(0, 20, 40), rng.integers(3, size=40), rng.random(40))
    model_vote = thinning._vote(thinning._MODEL_DISTANCE)

    def loss(keep):
        summed = 0
        for entry, (neighbors, votes, own, model_prob) in enumerate(zip(*queries, strict=True)):
            cast = [float(vote) for vote in [*votes[keep[neighbors]], own * keep[entry]]]
            right = sum(vote for vote in cast if vote > 0) + model_vote * model_prob
            summed -= np.log(right / (sum(map(abs, cast)) + model_vote))
        return summed

    keep = rng.random(40) < 0.7
    costs = removal_costs(queries, keep)
    for entry in np.flatnonzero(keep):
        without = keep & (np.arange(40) != entry)
        assert costs[entry] == pytest.approx(loss(without) - loss(keep), abs=0.01)


def test_duplicates_and_what_the_model_knows_go_first():
    """Twenty places hold six duplicates each, and forty hold one, half of them known."""
    points = np.concatenate([np.repeat(np.arange(20), 6), np.arange(20, 60)]) * 10.0
    known = points >= 400
    queries = queries_on_a_line(points, points.astype(int), np.where(known, 0.99, 0.01))
    keep = eliminate(queries, np.zeros(len(points), bool), 40)
    assert points[keep].tolist() == sorted(set(points[~known]))


def test_each_entry_gets_the_models_probability_of_its_own_token(engine, tmp_path):
    pairs = [(f"Open {s}. Then close it.", f"Datei {t}. Dann Text.") for s, t in make_pairs(6)]
    store = build(tmp_path / "store", pairs[:4], engine)
    store.add(pairs[4:])
    store.compact("60%")
    generation, count = store.generation(), store.info()["entries"]
    probs = thinning.score_entries(store, generation, lambda *_: None)
    with Translator(engine.model, device="cpu", threads=1) as alone:
        expected = {}
        for pair in pairs:
            traces = alone.trace(alone._text.prepare_pair(*pair))
            expected[pair[0]] = np.concatenate([trace.model_log_probs for trace in traces])
    origins = store.provenance(np.arange(count), generation)
    wanted = [expected[each.pair.source][each.position] for each in origins]
    np.testing.assert_allclose(np.log(probs), wanted, atol=1e-3)


def test_a_thinned_store_keeps_its_pairs_and_corrections(engine, tiny_model, tmp_path):
    pairs = make_pairs(200)
    store = build(tmp_path / "store", pairs, engine)
    store.remove([pairs[0][0]])
    store.add([(pairs[1][0], "Alle Seiten drucken")])
    before, stored = store.info(), texts(store)
    store.compact("25%")
    after = store.info()
    assert after["entries"] == round(before["entries"] / 4) and after["dead_entries"] == 0
    assert after["bytes"] < before["bytes"] and texts(store) == stored
    assert after["rule"] == before["rule"]
    origins = store.provenance(np.arange(after["entries"]), store.generation())
    assert all("".join(each.pieces).strip() == each.pair.target for each in origins)
    corrected = [each for each in origins if each.pair.source == pairs[1][0]]
    assert [each.position for each in corrected] == list(range(len(corrected[0].pieces)))
    store.verify()
    assert_entries_match_pairs(Datastore.rebuild(store.path, model=engine), tiny_model)


def test_pairs_added_meanwhile_keep_their_entries(engine, tmp_path):
    store = build(tmp_path / "store", make_pairs(10), engine)
    added = []

    def progress(stage, done, total):
        if stage == "Indexing":
            before = store.info()["entries"]
            store.add(make_pairs(2, seed=1))
            added.append(store.info()["entries"] - before)

    store.compact(50, progress)
    assert store.info()["entries"] == 50 + added[0] > 50


def test_imported_entries_are_thinned_by_their_neighbours_alone(engine, tmp_path):
    places = np.concatenate([np.zeros(200, int), np.arange(1, 21)])
    keys = np.random.default_rng(0).normal(0, 9, (21, engine.model.key_width))[places]
    store = from_entries(tmp_path / "store", engine.model, [(keys, places + 3)], key="ffn_input")
    store.use_engine(engine)
    store.compact(60)
    (columns,) = store.generation().columns
    assert len(columns["values"]) == 60 and set(columns["values"]) == set(range(3, 24))


def test_sizes():
    sizes = 7, np.int64(7), "7", "1,500", "50%", "12.5 %", ".01%"
    assert [count_entries(size, 200) for size in sizes] == [7, 7, 7, 1500, 100, 25, 1]
    for size in (0, -1, 0.5, True, "0%", "101%", "nan%", "1,5", "half", ""):
        with pytest.raises(InputError, match="entries: expected"):
            count_entries(size, 200)


def test_short_codes_cannot_be_thinned(engine, tmp_path):
    store = build(tmp_path / "store", make_pairs(200), engine, key_dtype="none")
    before = files_of(store.path)
    with pytest.raises(StoreError, match="only short codes"):
        store.compact("50%")
    assert files_of(store.path) == before


def test_the_command(engine, tmp_path):
    store = build(tmp_path / "store", make_pairs(10), engine)
    command = [sys.executable, "-m", "knnmt", "compact", "--store", store.path, "--entries", "90"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "keeping 90 of" in result.stderr and store.info()["entries"] == 90
