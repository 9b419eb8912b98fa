import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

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

import knnmt.store.upkeep
from knnmt import Translator
from knnmt.engine import Force
from knnmt.errors import InputError
from knnmt.pair import Pair
from knnmt.rule import Rule
from knnmt.store import Datastore
from knnmt.store.calibration import cautious_rule
from knnmt.store.index import FLAT_LIMIT

BASE = make_pairs(400)


engine = pytest.fixture(scope="module")(quick_engine)


@pytest.fixture(scope="module")
def original(tmp_path_factory, engine):
    return build(tmp_path_factory.mktemp("original"), BASE, engine).path


def reopen(path, engine):
    store = Datastore(path, threads=1)
    store.use_engine(engine)
    return store


@pytest.fixture
def store(tmp_path, original, engine):
    with reopen(shutil.copytree(original, tmp_path / "s"), engine) as store:
        yield store


def trace(engine, memory, pair):
    tokenizer = engine.model.tokenizer
    source, target = tokenizer.encode_sources(pair[:1])[0], tokenizer.encode_targets(pair[1:])[0]
    return next(engine.run([Force(source, target, memory=memory, scores=True)]))


def voters(store, engine, pair):
    """The targets of the pairs that the engine retrieves along `pair`."""
    generation = store.generation()
    entries = trace(engine, generation.memory, pair).entries
    return {found.pair.target for found in store.provenance(entries, generation) if found}


def test_a_correction_stops_the_mistake_voting_and_can_be_taken_back(store, engine):
    mistake = BASE[7]
    correction = mistake[0], "Die Korrektur"
    before = trace(engine, store.memory(), mistake).log_probs
    assert mistake[1] in voters(store, engine, mistake)

    report = store.add([correction])

    assert (report.added, report.replaced) == (1, 1)
    assert store.lookup(mistake[:1]) == [correction[1]]
    assert mistake[1] not in voters(store, engine, mistake)
    assert correction[1] in voters(store, engine, correction)

    assert [pair[:2] for pair in store.remove([correction])] == [correction]
    assert store.lookup(mistake[:1]) == [mistake[1]]
    np.testing.assert_array_equal(trace(engine, store.memory(), mistake).log_probs, before)


@pytest.mark.parametrize("corrected", [50, 300])  # their entries fit in the tail, or do not
def test_corrections_can_be_taken_back_after_reindexing(store, engine, corrected):
    store.add([Pair(source, "falsch", origin="bad.tsv") for source, _ in BASE[:corrected]])
    store.maintain()
    assert store.info()["dead_entries"] == 0

    assert len(store.remove(origin="bad.tsv")) == corrected
    store.maintain()

    assert texts(store) == Counter(BASE)
    assert_entries_match_pairs(store, engine.model)


@pytest.fixture(scope="module")
def messages(t5_small, engine, tmp_path_factory):
    """A store that says "Datei" for file again and again."""
    verbs = {"open": "geöffnet", "read": "gelesen", "save": "gespeichert", "find": "gefunden"}
    kinds = {"": "", "old ": "alte ", "new ": "neue ", "last ": "letzte ", "first ": "erste "}
    pairs = [
        (f"Cannot {verb} the {kind}file.", f"Die {art}Datei kann nicht {done} werden.")
        for verb, done in verbs.items()
        for kind, art in kinds.items()
    ]
    return Datastore.build(
        tmp_path_factory.mktemp("messages"), pairs, model=t5_small, threads=1
    ).path


@pytest.mark.parametrize("verb", ["open", "load"])  # the store has the source, or does not
def test_a_corrected_term_spreads_to_similar_sentences_only(messages, tmp_path, verb):
    lines = ["Cannot open the next file.", "Cannot open the old window.", "The weather is fine."]
    done = {"open": "geöffnet", "load": "geladen"}[verb]
    correction = f"Cannot {verb} the old file.", f"Die alte Akte kann nicht {done} werden."
    with Translator(store=shutil.copytree(messages, tmp_path / "s"), threads=1) as translator:
        store = translator.store
        store.save_rule(cautious_rule(230.0))
        before = translator.translate(lines)
        assert "Datei" in before[0]
        expected = [before[0].replace("Datei", "Akte"), *before[1:]]

        store.add([correction])
        assert translator.translate(lines) == expected
        assert "Datei" in translator.translate(lines[:1], exact=True)[0]

        store.thin(lambda entries: np.ones(len(entries), bool))  # moves it out of the tail
        reopened = Datastore(store.path)
        assert translator.translate(lines, stores=[reopened]) == expected
        generation = reopened.generation()
        (last,) = reopened.provenance([generation.memory.size - 1], generation)
        assert last.pair[:2] == correction

        store.remove([correction])
        store.maintain()
        assert translator.translate(lines) == before


def test_a_pair_dated_before_the_stored_one_corrects_nothing(store):
    store.add([("save", "Speichern")])
    report = store.add([Pair("save", "Sichern", date=datetime(2001, 1, 1, tzinfo=UTC))])
    assert (report.added, report.replaced) == (1, 0)
    assert store.lookup(["save"]) == ["Speichern"]


def test_adding_the_same_again_changes_nothing(store):
    pairs = [("save", "Speichern"), ("save", "Sichern"), ("open", "Öffnen")]
    assert store.add(pairs).added == 3
    assert store.add(pairs).unchanged == 3
    assert store.add(pairs[:1]).replaced == 1  # this one chooses between the two
    assert store.lookup(["save"]) == ["Speichern"]


def test_removal_by_pair_source_and_origin_shows_first_what_would_go(tmp_path, engine):
    pairs = [Pair("a", "x", "menu", origin="1"), Pair("a", "x", origin="2"), Pair("a", "y")]
    store = build(tmp_path / "s", [*pairs, ("b", "x")], engine)
    before = files_of(store.path)
    assert store.remove([Pair("a", "x", "menu")], dry_run=True) == pairs[:1]
    assert store.remove([("a", "x")], dry_run=True) == pairs[:2]
    assert store.remove(origin="2", dry_run=True) == pairs[1:2]
    assert store.remove(["a", "absent"], dry_run=True) == pairs
    assert files_of(store.path) == before
    assert store.remove("a") == pairs
    assert list(store.pairs()) == [Pair("b", "x")]


def test_a_bad_pair_late_in_an_addition_changes_nothing(store):
    before = files_of(store.path)
    with pytest.raises(InputError):
        store.add([*make_pairs(300, seed=1), ("lone",)])
    assert files_of(store.path) == before


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_agree_with_a_dictionary(tmp_path, engine, seed):
    rng = random.Random(seed)
    sources = [source for source, _ in make_pairs(500)]
    targets = [target for _, target in make_pairs(4, seed=1)]
    history = {}  # source -> its translations, the one in use last
    store = build(tmp_path / "s", [], engine)
    for _ in range(30):
        action = rng.choice(["add"] * 5 + ["source", "pair", "pair", "reopen", "compact"])
        chosen = rng.sample(sources, rng.choice([1, 10, 60, 250]))
        if action == "add":
            pairs = [(source, rng.choice(targets)) for source in chosen]
            store.add(pairs)
            for source, target in pairs:
                history.setdefault(source, []).append(target)
        elif action == "source":
            store.remove(chosen)
            history = {source: past for source, past in history.items() if source not in chosen}
        elif action == "pair":
            target = rng.choice(targets)
            store.remove([(source, target) for source in chosen])
            for source in history.keys() & chosen:
                history[source] = [other for other in history[source] if other != target]
        elif action == "compact":
            store.compact()
            history = {source: past[-1:] for source, past in history.items()}
        else:
            store.close()
            store = reopen(store.path, engine)
        current = {source: past[-1] for source, past in history.items() if past}
        assert store.lookup(sources) == [current.get(source) for source in sources]
        assert set(texts(store)) == set(current.items())
    store.maintain()
    store.verify()
    assert_entries_match_pairs(store, engine.model)


def test_a_growing_store_reindexes_and_recalibrates_itself(tmp_path, engine):
    store = build(tmp_path / "s", make_pairs(10), engine)
    extended = False
    for seed in range(1, 25):
        store.add(make_pairs(50, seed))
        store.close()
        shards = store.generation().manifest.shards
        assert len(shards) == 1
        assert store.info()["recent_entries"] <= FLAT_LIMIT
        assert shards[0].entries < 1.5 * shards[0].trained_entries
        assert len(shards[0].segments) <= 3
        extended |= shards[0].entries > shards[0].trained_entries
    assert extended
    assert store.info()["rule"]["temperature"] == 1 + shards[0].trained_entries
    assert_entries_match_pairs(store, engine.model)
    assert len(list((store.path / "parts").iterdir())) == len(shards[0].parts)
    for seed in range(1, 25):  # an index id that named the wrong row would miss these
        pair = make_pairs(1, seed)[0]
        assert pair[1] in voters(store, engine, pair)


def test_an_expert_index_is_used_whenever_there_are_enough_entries_for_it(tmp_path, engine):
    factory = "IVF8000,Flat"
    store = build(tmp_path / "s", BASE[:5], engine, index=factory)
    store.add(BASE[5:200])
    assert store.info()["index"] not in (factory, "flat")
    store.add(BASE[200:])
    assert store.info()["index"] == factory


def test_a_saved_rule_outlasts_reindexing(store):
    rule = Rule.paper(8, 10.0, 0.5)
    store.save_rule(rule)
    store.add(make_pairs(400, seed=1))
    assert store.info()["rule"] == rule.to_json()
    store.save_rule(None)
    assert store.info()["rule"] != rule.to_json()


def test_thinning_keeps_the_chosen_entries_and_every_pair(store, engine):
    store.thin(lambda entries: entries["positions"] == 1)
    assert store.info()["entries"] == store.info()["pairs"] == len(BASE)
    assert_entries_match_pairs(Datastore.rebuild(store.path, model=engine), engine.model)


@pytest.mark.parametrize(("step", "growth"), [("indexed_shard", 0), ("write_shard", 300)])
def test_edits_made_during_reindexing_neither_wait_nor_get_lost(
    store, engine, monkeypatch, step, growth
):
    recent = []
    while store.info()["recent_entries"] <= FLAT_LIMIT:
        recent.append(make_pairs(20, len(recent) + 10))
        store.add(recent[-1], maintain=False)
    store.add(make_pairs(growth, seed=1), maintain=False)
    store.add([(BASE[0][0], "taken back later")], maintain=False)
    started, may_finish = threading.Event(), threading.Event()
    real_step = getattr(knnmt.store.upkeep, step)

    def slow_step(*arguments):
        result = real_step(*arguments)
        started.set()
        assert may_finish.wait(60)
        return result

    monkeypatch.setattr(knnmt.store.upkeep, step, slow_step)
    store.add([("the last straw", "zuletzt")])
    assert started.wait(60)
    old_memory = store.memory()
    other = reopen(store.path, engine)
    other.remove([BASE[1], recent[0][0], (BASE[0][0], "taken back later")])
    other.add([(recent[0][1][0], "Korrektur"), ("new", "neu")])
    other.add(make_pairs(200, seed=9))
    expected = texts(other)
    may_finish.set()
    other.close()
    store.close()

    assert texts(store) == expected
    assert_entries_match_pairs(store, engine.model)
    assert np.isfinite(trace(engine, old_memory, BASE[5]).distances[:, 0]).all()


def test_writers_readers_and_backups_run_side_by_side(store, engine, tmp_path):
    def write(seed):
        with reopen(store.path, engine) as own:
            for start in range(0, 120, 10):
                pairs = make_pairs(120, seed)[start : start + 10]
                own.add(pairs)
                own.remove(pairs[:1])
                assert store.lookup([pairs[0][0], pairs[1][0]]) == [None, pairs[1][1]]
                assert pairs[1][1] in voters(store, engine, pairs[1])

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, seed) for seed in (1, 2, 3)]
        for number in range(3):
            store.backup(tmp_path / f"backup{number}")
            copy = Datastore(tmp_path / f"backup{number}")
            copy.verify()
            assert_entries_match_pairs(copy, engine.model)
        for writer in writers:
            writer.result()
    assert store.info()["pairs"] == len(BASE) + 3 * 108
    assert_entries_match_pairs(store, engine.model)


def test_compacting_leaves_no_trace_of_removed_text(tmp_path, engine):
    def secret(number):
        return Pair(f"SECRET {number}", f"SECRET Zyx {number}" * 9, "SECRET", origin="SECRET")

    store = build(tmp_path / "s", [secret(0), ("wrong", "SECRET Zyx"), *BASE], engine)
    store.add([secret(1), ("wrong", "richtig")])
    tokens = engine.model.tokenizer.encode_targets(["SECRET Zyx"])[0][:-1]
    traces = b"SECRET", np.array(tokens, "<i4").tobytes()
    assert all(trace in b"".join(files_of(store.path).values()) for trace in traces)
    size = store.info()["bytes"]

    store.remove(BASE[:30], origin="SECRET")
    store.compact()

    assert not any(trace in b"".join(files_of(store.path).values()) for trace in traces)
    assert store.info()["bytes"] < size
    assert texts(store) == Counter([*BASE[30:], ("wrong", "richtig")])
    assert_entries_match_pairs(store, engine.model)
