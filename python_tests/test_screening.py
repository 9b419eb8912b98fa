"""Fitting the screen, on output layers whose distributions are known."""

from dataclasses import replace

import numpy as np
import pytest
from random_transformer import log_softmax

from knnmt import probes, screening
from knnmt.models.spec import Linear
from knnmt.probes import sentences

WIDTH, VOCABULARY, USUAL = 32, 6000, 100


def layer_and_states(tail, directions=6):
    """States vary mostly in a few directions. A hundred tokens share all but about `tail`."""
    random = np.random.default_rng(0)
    states = random.normal(0, 0.02, (1500, WIDTH))
    states[:, :directions] = random.normal(0, 1, (len(states), directions))
    states *= directions**0.5 / np.linalg.norm(states, axis=1, keepdims=True)
    weight = random.normal(0, 0.1, (VOCABULARY, WIDTH))
    weight[:USUAL] *= 15
    usual = np.exp(states @ weight[:USUAL].T).sum(1)
    bias = np.where(np.arange(VOCABULARY) < USUAL, 0, np.log(tail * np.median(usual) / VOCABULARY))
    # What every token shares changes no probability, but it does change every logit.
    arrays = weight + random.normal(0, 1, WIDTH), bias, states + random.normal(0, 0.01, WIDTH)
    weight, bias, states = (each.astype(np.float32) for each in arrays)
    return Linear(weight, bias), states


@pytest.mark.parametrize(("tail", "counts_rest"), [(1e-4, False), (0.1, True)])
def test_a_screen_gives_the_best_token_its_probability_on_new_states(tail, counts_rest):
    output, states = layer_and_states(tail)
    fitted = screening.fit_screen(output, states[:1000])
    assert fitted["counts_rest"] == counts_rest

    states = states[1000:].astype(np.float64)
    logits = states @ (output.weight - output.weight.mean(0)).T + output.bias
    estimates = (states @ fitted["down"].T + fitted["shift"]) @ fitted["up"].T + fitted["bias"]
    near = estimates >= estimates.max(1, keepdims=True) - fitted["margins"][0]
    screened = np.where(near, logits, estimates if counts_rest else -np.inf)
    best = np.arange(len(states)), logits.argmax(1)
    assert near[best].all()
    assert near.mean() < 1 / 24
    assert np.abs(log_softmax(screened) - log_softmax(logits))[best].mean() < 0.01


def test_states_that_vary_in_every_direction_get_no_screen():
    assert screening.fit_screen(*layer_and_states(0.1, directions=WIDTH)) == {}


@pytest.mark.parametrize(("source", "language"), [("de-AT", "de"), ("fra", "fr"), ("fi", None)])
def test_a_screen_is_fitted_on_the_source_s_language_or_not_at_all(
    tiny_model, monkeypatch, source, language
):
    model = replace(tiny_model, source=source)
    encode, read = model.tokenizer.encode_sources, []
    monkeypatch.setattr(model.tokenizer, "encode_sources", lambda t: encode(read.extend(t) or t))
    monkeypatch.setattr(screening, "_SMALLEST_LAYER", 0)
    screening.load_screen(model, threads=1)
    assert read == (probes.with_marks(sentences(language)) if language else [])


@pytest.mark.parametrize("language", sorted(probes.LANGUAGES))
def test_marks_are_all_that_half_of_the_probes_gain(language):
    plain = sentences(language)
    marked = probes.with_marks(plain)
    assert sum(map(str.__ne__, plain, marked, strict=True)) == len(plain) // 2
    unmark = str.maketrans("", "", '"()')
    assert "\n".join(marked).translate(unmark) == "\n".join(plain).translate(unmark)


def test_every_language_has_as_many_probes_as_english_and_shares_none():
    everything = [line for language in probes.LANGUAGES for line in sentences(language)]
    assert {len(sentences(each)) for each in probes.LANGUAGES} == {len(sentences("en"))}
    assert len(set(filter(None, everything))) == len(everything)
