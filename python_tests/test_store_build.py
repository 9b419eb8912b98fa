import logging
import random
from datetime import UTC, datetime, timedelta, timezone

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
from tiny_models import make_t5

import knnmt.store.build
from knnmt.engine import Force
from knnmt.errors import InputError, StoreError
from knnmt.models import load_model
from knnmt.pair import Pair
from knnmt.rule import Rule
from knnmt.store import Datastore
from knnmt.store.foreign import from_entries, from_index
from knnmt.store.index import FLAT_LIMIT

engine = pytest.fixture(scope="module")(quick_engine)


def keys_of(store):
    return np.concatenate([columns["keys"] for columns in store.generation().columns])


@pytest.mark.parametrize("size", [0, 1, 300])
def test_a_store_has_one_entry_for_each_target_token(tmp_path, engine, size):
    pairs = make_pairs(size)
    build(tmp_path / "s", iter(pairs), engine)

    store = Datastore(tmp_path / "s")
    assert [pair[:2] for pair in store.pairs()] == pairs
    assert_entries_match_pairs(store, engine.model)
    info = store.info()
    assert (info["pairs"], info["source"], info["target"]) == (size, "en", "de")
    assert (info["index"] == "flat") == (info["entries"] <= FLAT_LIMIT) == (size < 300)
    assert store.memory() is store.memory()


@pytest.mark.parametrize("key_dtype", ["float32", "int8"])
def test_keys_are_those_of_transformers(tmp_path, tiny_t5, engine, key_dtype):
    transformers = pytest.importorskip("transformers")
    from knnmt.reference import force

    pairs = make_pairs(5)
    settings = {"precision": "float32", "raw_text": True, "key_dtype": key_dtype, "threads": 1}
    store = Datastore.build(
        tmp_path / "s", pairs, model=tiny_t5, source="en", target="de", **settings
    )

    tokenizer = store.load_model().tokenizer
    sources, targets = zip(*pairs, strict=True)
    oracle = transformers.T5ForConditionalGeneration.from_pretrained(tiny_t5).eval()
    expected, _ = force(
        oracle, tokenizer.encode_sources(sources), tokenizer.encode_targets(targets)
    )
    (columns,) = store.generation().columns
    if key_dtype == "float32":
        np.testing.assert_allclose(columns["keys"], expected, atol=1e-3)
    else:
        scales = columns["scales"][:, None]
        assert (abs(columns["keys"] * scales - np.asarray(expected)) < 0.51 * scales + 1e-3).all()


def test_calibration_holds_out_each_pair_with_its_duplicates(tmp_path, engine, monkeypatch):
    seen = []

    def calibrate(engine, shards, removed, held_out):
        seen.extend(sorted(each.exclude) for each in held_out)
        return Rule.paper(8, 10.0, 0.5)

    monkeypatch.setattr("knnmt.store.calibration.calibrate", calibrate)
    pairs = [("save", "sichern"), ("save", "speichern"), ("keep", "sichern"), ("open", "öffnen")]
    build(tmp_path / "s", pairs, engine)
    assert sorted(seen) == [[0, 1], [0, 1, 2], [0, 2], [3]]


def test_every_field_of_a_pair_comes_back(tmp_path, engine):
    date = datetime(1969, 2, 3, 4, 5, 6, 7, timezone(timedelta(hours=2)))
    pairs = [Pair("a\0b\r\n'--", " Ä 🙂 ", "menu", date, "x.po"), Pair("c", "d", synthetic=True)]
    assert list(build(tmp_path / "odd ?#%name", pairs, engine).pairs()) == pairs


def test_blank_and_overlong_pairs_are_reported(tmp_path, engine, caplog):
    long = ("long " * 2000, "lang " * 2000)
    huge = ("huge " * 30_000, "riesig")
    pairs = [("a", " "), long, ("open", "öffnen"), ("", "b"), huge]
    with caplog.at_level(logging.WARNING):
        store = build(tmp_path / "s", pairs, engine, raw_text=True)
    assert "blank: 2" in caplog.text
    assert "too long for the model: 2" in caplog.text
    assert store.lookup([long[0], huge[0], "a"]) == [long[1], huge[1], None]
    assert store.info()["entries"] == len(engine.model.tokenizer.encode_targets(["öffnen"])[0])


@pytest.mark.parametrize(
    "bad", ["ab", ("a",), ("a", None), (1, 2), ("a", "\ud800"), ("a", "b", None, "2020")]
)
def test_a_bad_pair_leaves_nothing_behind(tmp_path, engine, bad):
    with pytest.raises(InputError):
        build(tmp_path / "s", [("a", "b"), bad], engine)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("setting", [{"index": "IVF,nonsense"}, {"key_dtype": "int4"}])
def test_bad_settings_are_refused_before_any_pair_is_read(tmp_path, engine, setting):
    pairs = iter(make_pairs(3))
    with pytest.raises(InputError, match=next(iter(setting))):
        build(tmp_path / "s", pairs, engine, **setting)
    assert len(list(pairs)) == 3


def test_nothing_is_built_over(tmp_path, engine):
    build(tmp_path / "store", make_pairs(2), engine)
    for name in ["file", "folder/notes.txt", "project/building/plan.txt", "kit/parts/list.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = files_of(tmp_path)
    causes = {"store": "already holds a store", "file": "is a file"}
    for name in ["store", "file", "folder", "project", "kit"]:
        with pytest.raises(StoreError, match=causes.get(name, "other files")):
            build(tmp_path / name, make_pairs(1), engine)
    assert files_of(tmp_path) == before


def interrupted_build(path, pairs, engine):
    def interrupt(stage, done, total):
        if stage == "Encoding" and done == 30:
            with pytest.raises(StoreError, match="Another process is building"):
                build(path, pairs, engine)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(path, pairs, engine, progress=interrupt)
    with pytest.raises(StoreError, match="it resumes"):
        Datastore(path)


@pytest.mark.parametrize("same_pairs", [True, False])
def test_an_interrupted_build_resumes_if_its_input_is_the_same(
    tmp_path, engine, monkeypatch, same_pairs
):
    monkeypatch.setattr(knnmt.store.build, "CHECKPOINT_SECONDS", 0)
    interrupted_build(tmp_path / "s", make_pairs(40), engine)
    monkeypatch.undo()

    pairs, reports = make_pairs(40, seed=0 if same_pairs else 1), []
    store = build(tmp_path / "s", pairs, engine, progress=lambda *report: reports.append(report))

    first = next(done for stage, done, _ in reports if stage == "Encoding")
    assert first == (30 if same_pairs else 0)
    np.testing.assert_array_equal(keys_of(store), keys_of(build(tmp_path / "whole", pairs, engine)))
    assert sorted(path.name for path in store.path.iterdir()) == ["parts", "store.sqlite"]


def test_other_weights_are_refused_until_the_store_is_moved(tmp_path, engine, tiny_t5):
    store = build(tmp_path / "s", make_pairs(20), engine)
    store.add([(make_pairs(1)[0][0], "Korrektur")])
    before = list(store.pairs())
    other = load_model(make_t5(tmp_path / "other", seed=1), "en", "de")
    for model in (other, load_model(tiny_t5, "en", "fr")):
        with pytest.raises(StoreError, match="other weights, vocabulary or languages"):
            store.check(model)

    moved = Datastore.rebuild(store.path, model=other.name, threads=1)

    moved.check(other)
    assert list(moved.pairs()) == before
    assert_entries_match_pairs(moved, other)
    for use in (store.memory, lambda: store.add([("a", "b")])):
        with pytest.raises(StoreError, match="rebuilt for another model"):
            use()


def test_a_store_that_is_being_rebuilt_is_read_but_not_edited(tmp_path, engine):
    store = build(tmp_path / "s", [("a", "b")], engine)
    stages = []

    def meanwhile(stage, done, total):
        stages.append(stage)
        assert store.lookup(["a"]) == ["b"]
        with pytest.raises(StoreError, match="being rebuilt"):
            store.add([("c", "d")])

    Datastore.rebuild(store.path, model=engine, progress=meanwhile)
    assert "Encoding" in stages
    assert store.add([("c", "d")]).added == 1


def test_lookup_prefers_context_then_correction_then_date_then_the_commonest(tmp_path, engine):
    old, new = datetime(2001, 1, 1, tzinfo=UTC), datetime(2002, 1, 1, tzinfo=UTC)
    pairs = [
        *[Pair("common", target) for target in ["oft", "selten", "oft", "rar"]],
        *[Pair("dated", "alt", date=old)] * 2,
        Pair("dated", "neu", date=new),
        Pair("dated", "ohne Datum"),
        Pair("open", "Öffnen", "menu", old),
        Pair("open", "offen", "state", new),
        Pair("café\nnoir", "Cafe\u0301"),
        Pair("made up", "erfunden", synthetic=True),
    ]
    random.Random(0).shuffle(pairs)
    store = build(tmp_path / "s", pairs, engine)
    sources = ["common", "dated", "cafe\u0301\r\nnoir", "made up", "Common", "\ud800"]
    assert store.lookup(sources) == ["oft", "neu", "Café", None, None, None]
    assert store.lookup(["open"] * 3, ["menu", "state", None]) == ["Öffnen", "offen", "offen"]

    store.add([("open", "Aufmachen")])
    store.add([Pair("open", "später", date=datetime(2200, 1, 1, tzinfo=UTC))], correction=False)
    assert store.lookup(["open"] * 3, ["menu", "new", None]) == ["Öffnen", *["Aufmachen"] * 2]


def test_an_entry_leads_back_to_its_pair_and_token(tmp_path, engine):
    store = build(tmp_path / "s", make_pairs(20), engine)
    store.add([("Save it. Then close it.", "Das speichern. Dann das schließen.")])
    generation = store.generation()
    values = np.concatenate([columns["values"] for columns in generation.columns])
    tokenizer = engine.model.tokenizer

    *found, missing = store.provenance([*range(len(values)), -1], generation)

    assert missing is None
    for value, (_, pair, pieces, position) in zip(values.tolist(), found, strict=True):
        assert "".join(pieces).strip() == pair.target
        assert pieces[position].strip() == tokenizer.pieces([value])[0].strip()
    assert {item.pair[:2] for item in found} == set(texts(store))


def nearest_tokens(engine, store, pair):
    tokenizer = engine.model.tokenizer
    source, target = tokenizer.encode_sources(pair[:1])[0], tokenizer.encode_targets(pair[1:])[0]
    (trace,) = engine.run([Force(source, target, memory=store.memory(), scores=True)])
    return trace.tokens[:, 0].tolist(), target


@pytest.mark.parametrize("has_keys", [True, False])
def test_an_imported_store_is_searched_and_added_to(tmp_path, engine, has_keys):
    import faiss

    pairs, model = make_pairs(10), engine.model
    own = build(tmp_path / "own", pairs, engine, key_dtype="float32", raw_text=True)
    keys, values = (np.array(own.generation().columns[0][name]) for name in ("keys", "values"))
    if has_keys:
        blocks = [(keys[:7].astype(np.float16), values[:7]), (keys[7:], values[7:])]
        store = from_entries(tmp_path / "s", model, blocks, key="ffn_input")
    else:
        index = faiss.IndexFlatL2(keys.shape[1])
        index.add(keys)
        store = from_index(tmp_path / "s", model, index, values, key="ffn_input")
    store.use_engine(engine)
    added = make_pairs(300, seed=1)
    store.add(added)
    store.remove(added[1:])
    store.compact()

    for pair in (pairs[3], added[0]):
        found, target = nearest_tokens(engine, store, pair)
        assert found == target
    with pytest.raises(StoreError, match="imported without its pairs"):
        Datastore.rebuild(store.path)


def test_an_import_for_another_model_is_refused(tmp_path, tiny_model):
    width = tiny_model.key_width
    for block in [
        (np.zeros((1, width + 1)), np.array([3])),
        (np.zeros((1, width)), np.array([-3])),
    ]:
        with pytest.raises(InputError, match="the model that it was built with"):
            from_entries(tmp_path / "s", tiny_model, [block], key="final")
        assert not (tmp_path / "s").exists()


def test_a_store_of_short_codes_is_edited_and_compacted(tmp_path, engine):
    pairs = make_pairs(300)
    store = build(tmp_path / "s", pairs, engine, key_dtype="none")
    store.add(make_pairs(3, seed=1))
    store.remove(pairs[:50])
    store.compact()
    assert not list(store.path.rglob("keys.npy"))
    assert store.info()["dead_entries"] == 0
    assert_entries_match_pairs(store, engine.model)
