"""t5-small with a store of real pairs, against transformers and the reference."""

import lzma
import re
from itertools import islice

import faiss
import numpy as np
import pytest
import sacrebleu
import torch
import transformers

from knnmt import Datastore, Translator, reference
from knnmt.engine import Force, Search
from knnmt.options import Options
from knnmt.screening import load_screen

PAIRS = [
    ("Save the document.", "Speichern Sie das Dokument."),
    ("Save all open documents.", "Sichert alle geöffneten Dokumente."),
    ("Close the window.", "Schließt das Fenster."),
    ("Insert a table into the document.", "Fügt eine Tabelle in das Dokument ein."),
]
PAPER = {"k": 8, "knn_temperature": 60.0, "knn_weight": 0.7}


def lines(path, count):
    with lzma.open(path, "rt", encoding="utf-8") as file:
        return [line.rstrip("\n") for line in islice(file, count)]


@pytest.fixture(scope="module")
def oracle(t5_small):
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5_small.name).eval()
    tokenizer, (sources, targets) = t5_small.tokenizer, zip(*PAIRS, strict=True)
    targets = tokenizer.encode_targets(targets)
    keys, _ = reference.force(network, tokenizer.encode_sources(sources), targets)
    index = faiss.IndexFlatL2(keys.shape[1])
    index.add(keys.numpy())
    values = torch.tensor(np.concatenate(targets))
    return network, reference.Retrieval(index, values, *PAPER.values()), keys


def test_keys_mixed_scores_and_output_match_the_reference(t5_small, oracle, device, tmp_path):
    network, retrieval, keys = oracle
    settings = {"device": device, "precision": "float32"}
    store = Datastore.build(
        tmp_path / "store", PAIRS, model=t5_small, key_dtype="float32", raw_text=True, **settings
    )
    np.testing.assert_allclose(store.generation().columns[0]["keys"], keys, atol=2e-4)

    engine = Translator(t5_small, store=store, **settings).engine
    sources = t5_small.tokenizer.encode_sources(["Save the table.", "Close all open windows."])
    expected = reference.generate(network, sources, retrieval, num_beams=1, max_new_tokens=30)
    assert expected != reference.generate(network, sources, num_beams=1, max_new_tokens=30)
    options = Options(beam=1, exact=True, **PAPER)
    found = list(engine.run(Search(source, options, store.memory()) for source in sources))
    assert [best.tokens for (best,) in found] == expected

    queries, log_probs = reference.force(network, sources, expected, scores=True)
    mixed = reference.mix(*retrieval.search(queries), log_probs, 60, 0.7)
    scores = np.concatenate([best.token_scores for (best,) in found])
    np.testing.assert_allclose(
        scores, mixed[range(len(mixed)), np.concatenate(expected)], atol=1e-3
    )


def test_a_store_brings_its_wording_and_letters_that_the_model_lacks(t5_small, tmp_path):
    pairs = [*PAIRS, ("Opens the selected file.", "Öffnet die ausgewählte Datei.")]
    plain = Translator(t5_small)
    store = Datastore.build(tmp_path / "store", pairs, model=plain.engine)
    line, unrelated = "Opens the selected folder.", "The river froze early that winter."
    assert "Ö" not in plain.translate([line])[0]
    assert plain.translate([line], stores=[store])[0].startswith("Öffnet ")
    assert plain.translate([unrelated], stores=[store]) == plain.translate([unrelated])


def test_a_lone_pair_does_not_replace_a_sentence_s_noun(t5_small, tmp_path):
    pairs = [("Save the document.", "Dokument sichern.")]
    translator = Translator(store=Datastore.build(tmp_path / "store", pairs, model=t5_small))
    table, image = translator.translate(["Save the table.", "Save the image."])
    assert "Tabelle" in table
    assert "Bild" in image


def test_screened_scores_are_close_to_the_full_layer_s(t5_small):
    assert load_screen(t5_small, threads=1) is not None
    engine = Translator(t5_small, device="cpu").engine
    sources = t5_small.tokenizer.encode_sources([source for source, _ in PAIRS])
    for source, (best,) in zip(sources, engine.run(map(Search, sources)), strict=True):
        (trace,) = engine.run([Force(source, best.tokens, scores=True)])
        assert 0 < np.abs(trace.log_probs - best.token_scores).mean() < 0.05


def test_the_screen_lets_a_quotation_close(t5_small):
    lines = ['The company said it was "very disappointed".', 'It speaks of a "lost generation".']
    for output in Translator(t5_small, device="cpu").translate(lines, beam=1):
        assert re.search(r'"\w+ \w+"', output)


def test_a_calibrated_store_helps_its_domain_and_spares_other_text(t5_small, shared_data, tmp_path):
    def pairs(stem, count):
        return [lines(shared_data / f"{stem}.{side}.xz", count) for side in ("en", "de")]

    plain = Translator(t5_small)
    train = zip(*pairs("lohelp-de/train", 600), strict=True)
    store = Datastore.build(tmp_path / "store", train, model=plain.engine)

    def gain(sources, references):
        outputs = (plain.translate(sources, stores=stores) for stores in ([], [store]))
        before, after = (sacrebleu.corpus_bleu(each, [references]).score for each in outputs)
        return after - before

    assert gain(*pairs("lohelp-de/dev", 80)) > 1
    assert gain(*pairs("newstest/newstest2014.en-de", 60)) > -1
