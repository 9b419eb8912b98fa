"""A store that serves another source language with the same target."""

import json
import subprocess
import sys

import numpy as np
import pytest
from store_helpers import files_of, make_pairs
from tiny_models import make_multilingual_t5

from knnmt import Datastore, StoreError, Translator

PAIRS = make_pairs(12)
SOURCE, TARGET = PAIRS[0]
SHORT = {"max_length": 8}
RETRIEVED = {"k": 4, "knn_temperature": 10.0, "knn_weight": 1.0, **SHORT}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_multilingual_t5(tmp_path_factory.mktemp("multilingual"))


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("stores") / "en-de"
    return Datastore.build(path, PAIRS, model=model, source="en", target="de", threads=1)


def test_its_entries_vote_but_its_translations_are_not_reused(store):
    with Translator(store=store, source="fr", threads=1) as french:
        (result,) = french.results([SOURCE], **RETRIEVED)
        stored = np.concatenate(french.model.tokenizer.encode_targets([t for _, t in PAIRS]))
        assert not result.reused
        assert set(result.sentences[0].hypotheses[0].tokens) <= set(stored.tolist())
        assert [result.text] != french.translate([SOURCE], stores=[], **SHORT)
        (explained,) = french.explain([SOURCE], **RETRIEVED)
        assert any(source in json.dumps(explained.to_json()) for source, _ in PAIRS)
    assert store.lookup([SOURCE]) == [TARGET]


def test_it_can_be_chosen_for_one_call_by_either_language(model, store):
    with (
        Translator(store=store.path, source="fr", threads=1) as attached,
        Translator(model, source="fr", target="de", threads=1) as french,
        Translator(model, source="en", target="de", threads=1) as english,
    ):
        expected = attached.translate([SOURCE], **RETRIEVED)
        assert expected != [TARGET]
        for given in (store, attached.store):
            assert french.translate([SOURCE], stores=[given], **RETRIEVED) == expected
            assert english.translate([SOURCE], stores=[given]) == [TARGET]


def test_languages_are_never_mixed_in_a_store(model, tmp_path):
    settings = {"model": model, "source": "en", "target": "de", "threads": 1}
    lent, alone = (Datastore.build(tmp_path / name, PAIRS, **settings) for name in "ab")
    before = files_of(lent.path)
    with Translator(store=lent, source="fr", threads=1) as french, lent, alone:
        with pytest.raises(StoreError, match="are in en"):
            french.store.add([("Enregistrez le document.", "Speichern.")])
        with pytest.raises(StoreError, match="are in en"):
            french.store.remove([SOURCE])
        assert files_of(lent.path) == before

        # An addition in the store's own language is encoded in that language, and is seen.
        for each in (lent, alone):
            each.add([("Save the document.", "Speichern.")])
        added, expected = (each.generation().columns[-1]["keys"] for each in (lent, alone))
        np.testing.assert_array_equal(added, expected)
        assert french.store.memory().size == alone.memory().size


def test_the_command_tunes_it_for_another_source_language(store, tmp_path):
    store.backup(tmp_path / "copy")
    for language, side in {"fr": 0, "de": 1}.items():
        lines = (f"{pair[side]}\n" for pair in make_pairs(20, seed=1))
        (tmp_path / f"dev.{language}").write_text("".join(lines))
    flags = "--store copy --from fr --paper --k 2 --knn-weight 0.3 --threads 1 dev.de dev.fr"
    command = [sys.executable, "-m", "knnmt", "tune", *flags.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "every source language, en included" in result.stderr
    assert Datastore(tmp_path / "copy").memory().rule.weight == 0.3


def test_another_target_or_other_weights_are_refused(store, tmp_path):
    for source in ("en", "de"):
        with pytest.raises(StoreError, match="other weights, vocabulary or languages"):
            Translator(store=store, source=source, target="fr")
    with pytest.raises(StoreError, match="other weights"):
        Translator(make_multilingual_t5(tmp_path, seed=1), store=store, source="fr")
