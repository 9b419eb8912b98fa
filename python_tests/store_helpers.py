"""Made-up pairs, and a check of a store's entries against its pairs."""

import random
from collections import Counter, defaultdict
from contextlib import closing

import pytest

from knnmt.engine import Engine
from knnmt.rule import Rule
from knnmt.store import Datastore
from knnmt.text import TextHandler

ENGLISH = [
    "save",
    "open",
    "close",
    "print",
    "choose",
    "copy",
    "paste",
    "select",
    "file",
    "window",
    "page",
    "folder",
    "text",
    "table",
]
GERMAN = [
    "Dokument",
    "Datei",
    "Fenster",
    "Ordner",
    "Seiten",
    "Text",
    "Tabelle",
    "öffnen",
    "drucken",
    "kopieren",
    "alle",
]


def make_pairs(count, seed=0):
    """Pairs of about 30 entries each. No source occurs twice, whatever the seeds."""
    rng = random.Random(seed)
    return [
        (
            f"{' '.join(rng.choices(ENGLISH, k=3))} {seed}x{number}",
            " ".join(rng.choices(GERMAN, k=rng.randint(4, 9))),
        )
        for number in range(count)
    ]


def use_quick_calibration(patch):
    """Fitting a rule takes a second. This one only notes, as its temperature, the entries seen."""

    def calibrate(engine, shards, removed, held_out):
        return Rule.paper(8, 1.0 + sum(map(len, shards)), 0.5)

    patch.setattr("knnmt.store.calibration.calibrate", calibrate)
    patch.setattr("knnmt.store.calibration.CALIBRATION_PAIRS", 10)


def quick_engine(tiny_model):
    """The body of each test module's `engine` fixture."""
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(Engine(tiny_model, device="cpu", threads=1)) as engine,
    ):
        use_quick_calibration(patch)
        yield engine


def build(path, pairs, engine, **settings):
    store = Datastore.build(path, pairs, model=engine, threads=1, **settings)
    store.use_engine(engine)
    return store


def texts(store):
    return Counter((pair.source, pair.target) for pair in store.pairs())


def voting_tokens(store):
    """For each pair that can be retrieved, its entries' tokens in the order of their positions."""
    generation = store.generation()
    removed, entries = set(generation.removed.tolist()), defaultdict(list)
    for columns in generation.columns:
        names = "pairs", "positions", "values"
        for pair, *entry in zip(*(columns[name].tolist() for name in names), strict=True):
            if pair not in removed:
                entries[pair].append(entry)
    return Counter(tuple(token for _, token in sorted(own)) for own in entries.values())


def expected_tokens(pairs, model):
    handler, expected = TextHandler(model), Counter()
    for source, target in pairs:
        sentences = [sentence for _, sentence in handler.prepare_pair(source, target)]
        ids = model.tokenizer.encode_targets(sentences)
        expected[tuple(token for sentence in ids for token in sentence)] += 1
    return expected


def assert_entries_match_pairs(store, model):
    expected = expected_tokens(texts(store).elements(), model)
    assert voting_tokens(store) == expected
    assert store.info()["entries"] == sum(map(len, expected.elements()))


def files_of(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
