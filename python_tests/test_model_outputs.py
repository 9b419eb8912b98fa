"""Each transformers family against transformers: log-probabilities and greedy output."""

import os
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers as tf
from tiny_families import MAKERS, PAIRS

from knnmt import Datastore, Translator
from knnmt.engine import Engine, Force, Search
from knnmt.models import load_model
from knnmt.options import Options

REAL_PAIRS = [
    ("Save the document before you close the window.", "Speichern Sie das Dokument."),
    ("The committee met on Tuesday, and 12 of its members voted against the plan.", "Am Dienstag."),
]
large = pytest.mark.skipif(
    not os.environ.get("KNNMT_LARGE_TESTS"), reason="a large download; set KNNMT_LARGE_TESTS=1"
)


def assert_same_as_transformers(model, pairs, device, generate, tolerance):
    network = tf.AutoModelForSeq2SeqLM.from_pretrained(model.name, dtype=torch.float32).eval()
    engine = Engine(model, device=device, precision="float32", threads=1)
    sources = model.tokenizer.encode_sources([source for source, _ in pairs])
    targets = model.tokenizer.encode_targets([target for _, target in pairs])
    start = generate.get("decoder_start_token_id", network.generation_config.decoder_start_token_id)
    longest = 16
    greedy = Options(beam=1, exact=True, min_length=0, max_length=longest)
    for source, target in zip(sources, targets, strict=True):
        inputs = {"input_ids": torch.tensor([source])}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        with torch.no_grad():
            previous = torch.tensor([[start, *target[:-1]]])
            logits = network(**inputs, decoder_input_ids=previous, use_cache=False).logits[0]
        expected = logits.log_softmax(-1)[range(len(target)), target]
        (trace,) = engine.run([Force(source, target, scores=True)])
        np.testing.assert_allclose(trace.model_log_probs, expected, atol=tolerance)

        expected = network.generate(
            **inputs,
            **generate,
            num_beams=1,
            max_length=longest + 1,
            min_length=0,
            no_repeat_ngram_size=0,
            forced_eos_token_id=None,
            suppress_tokens=[model.tokens.pad],
        )[0, 1:].tolist()
        ((best,),) = engine.run([Search(source, greedy)])
        assert list(best.tokens)[:longest] == expected
    engine.close()


@pytest.mark.parametrize("name", MAKERS)
def test_random_weights_match_transformers(make_family, name, device):
    family = make_family(name)
    assert_same_as_transformers(family.model, PAIRS, device, family.generate, 2e-4)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("google-t5/t5-small", "translate English to German: "),
        ("google/flan-t5-small", "translate English to German: "),
        pytest.param("google-t5/t5-base", "translate English to German: ", marks=large),
        pytest.param("facebook/bart-large-cnn", "", marks=large),
    ],
)
@pytest.mark.heavy
def test_real_weights_match_transformers(name, prefix, device):
    model = load_model(name, "en", "de" if prefix else "en")
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    for source, target in REAL_PAIRS:
        assert model.tokenizer.encode_sources([source]) == [tokenizer(prefix + source).input_ids]
        assert model.tokenizer.encode_targets([target]) == [tokenizer(target).input_ids]
    assert_same_as_transformers(model, REAL_PAIRS, device, {}, 1e-3)


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.heavy
def test_a_store_gives_its_own_wording_with_every_family(make_family, name, device, tmp_path):
    """Random weights produce the target only if start, language and eos tokens all line up."""
    source, target = "Open the file.", "Die Änderung öffnen."
    settings = {"device": device, "precision": "float32", "threads": 1}
    model = make_family(name).model
    store = Datastore.build(tmp_path / "store", [(source, target)], model=model, **settings)
    with closing(Translator(store=store.path, **settings)) as translator:
        rule = {"k": 1, "knn_temperature": 10.0, "knn_weight": 0.99}
        assert translator.translate([source], exact=True, beam=1, **rule) == [target]
