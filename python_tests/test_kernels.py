"""The CPU kernels against NumPy. test_instruction_sets.py runs this file on every other set."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from random_transformer import forward, log_softmax, random_ids, random_model

from knnmt import _core
from knnmt.engine import Engine, Force, Search
from knnmt.memory import Memory, Segment, Shard, quantize_keys
from knnmt.models.spec import Linear
from knnmt.options import Options
from knnmt.rule import Rule

# Around the edges of a vector, a run of 16 inputs, a tile, a strip and a block of rows.
SHAPES = [(1, 1, 1), (5, 15, 17), (6, 16, 64), (7, 17, 65), (13, 100, 129), (400, 515, 200)]
MODELS = {
    "odd sizes": {},
    "heads of 64": {"width": 128, "heads": 2, "head_width": 64, "inner": 260, "t5": True},
    "gelu": {"activation": "gelu", "width": 17, "heads": 1, "head_width": 5},
    "gated gelu": {"activation": "gelu_tanh", "t5": True, "head_width": 21},
    "silu": {"activation": "silu", "width": 64, "vocabulary": 1025},
}


def operands(rows, inputs, outputs):
    random = np.random.default_rng(rows)
    x, weight = (random.standard_normal((n, inputs), np.float32) for n in (rows, outputs))
    return x, Linear(weight, random.standard_normal(outputs, np.float32))


def multiply(layer, x, precision, rectified=False):
    return _core.PackedMatrix(layer, precision, rectified).multiply(x)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-5), ("int8", 0.15)])
def test_product_matches_numpy(shape, precision, error):
    x, layer = operands(*shape)
    expected = x.astype(np.float64) @ layer.weight.T + layer.bias
    np.testing.assert_allclose(
        multiply(layer, x, precision), expected, atol=error * shape[1] ** 0.5
    )


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_row_has_the_same_bits_in_any_batch(precision):
    x, layer = operands(20, 100, 129)
    together = multiply(layer, x, precision)
    for size in range(1, 8):
        np.testing.assert_array_equal(
            multiply(layer, x[3 : 3 + size], precision), together[3:][:size]
        )


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rectified", [False, True])
def test_16_bit_sums_survive_the_largest_inputs_and_weights(sign, rectified):
    random = np.random.default_rng(0)
    x = np.ones((7, 512), np.float32)
    x[:, 96:] = 0 if rectified else 1
    equal = np.ones((64, 512))
    uneven = random.uniform(0, 1, (64, 512))  # rounding pushes some of these groups over
    lone = np.tile(np.eye(16)[np.arange(64) % 16], 32)  # each as large as a weight can be
    weight = (sign * np.concatenate([equal, uneven, lone])).astype(np.float32)
    found = multiply(Linear(weight), x, "int8", rectified)
    np.testing.assert_allclose(found, x @ weight.T, rtol=0.02)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("threshold", [0.9, 2, 10])
def test_sparse_product_has_the_dense_product_s_bits(shape, threshold):
    x, layer = operands(*shape)
    x = np.maximum(x - np.float32(threshold), 0)
    np.testing.assert_array_equal(multiply(layer, x, "int8", True), multiply(layer, x, "int8"))


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_must_be_finite(precision, value):
    _, layer = operands(1, 40, 3)
    layer.weight[2, 33] = value
    with pytest.raises(ValueError, match="finite"):
        _core.PackedMatrix(layer, precision, False)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("int8", 0.5)])
def test_transformer_matches_numpy(name, precision, error):
    model = random_model(**MODELS[name])
    random = np.random.default_rng(1)
    lengths = [(1, 1), (4, 5), (9, 3), (33, 70)]
    pairs = [[random_ids(random, model, n) for n in both] for both in lengths]
    for key in ("ffn_input", "layer_output", "final"):
        engine = Engine(model, device="cpu", precision=precision, threads=2, key=key)
        traces = engine.run(Force(*pair, keys=True, scores=True, attention=True) for pair in pairs)
        for (source, target), trace in zip(pairs, traces, strict=True):
            expected = forward(model, source, target)
            size = np.sqrt((expected[key] ** 2).mean())
            assert np.abs(trace.keys - expected[key]).mean() < error * size / 8
            np.testing.assert_allclose(trace.attention, expected["attention"], atol=error / 5)
            scores = expected["log_probs"][range(len(target)), target]
            np.testing.assert_allclose(trace.log_probs, scores, atol=error)


@pytest.mark.parametrize("width", [3, 24, 131])
@pytest.mark.parametrize("quantized", [False, True])
def test_distances_match_numpy(width, quantized):
    random = np.random.default_rng(width)
    keys, queries = (random.standard_normal((n, width), np.float32) for n in (30, 5))
    ids = np.arange(30, dtype=np.int32)
    segment = Segment(*(quantize_keys(keys) if quantized else (keys, None)), ids, ids)
    distances, _, _ = Memory([Shard([segment])], Rule(8)).search(queries, 30)
    exact = ((queries[:, None].astype(np.float64) - segment.float_keys()) ** 2).sum(-1)
    np.testing.assert_allclose(distances, np.sort(exact), rtol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_screen_that_is_the_layer_itself_keeps_the_best_token(name):
    model = random_model(**MODELS[name])
    output = model.members[0].output
    screened = Engine(model, device="cpu", precision="float32", threads=1)
    identity = Linear(np.eye(model.key_width, dtype=np.float32))
    screened._screen = _core.screen(identity, output, output, [9.0], 0, False)
    source = random_ids(np.random.default_rng(2), model, 12)
    options = Options(beam=1, max_length=20, no_repeat_ngram=2)
    ((found,),) = screened.run([Search(source, options, prefix=[7, 8])])
    (trace,) = screened.run(
        [Force(source, found.tokens, replace(options, exact=True), scores=True)]
    )
    np.testing.assert_allclose(found.token_scores, trace.log_probs, atol=0.08)
    assert found.tokens[:2] == [7, 8]
    log_probs = forward(model, source, found.tokens)["log_probs"]
    history = [0, *found.tokens]
    for step in range(2, min(len(found.tokens), 20)):
        repeats = [b for a, b in pairwise(history[: step + 1]) if a == history[step]]
        allowed = np.delete(log_probs[step], [1, *repeats])
        assert log_probs[step, found.tokens[step]] > allowed.max() - 0.1


@pytest.mark.parametrize("temperature", [0.7, 1, 1.6])
@pytest.mark.parametrize("vocabulary", [131, 9001])
def test_a_screen_counts_the_tokens_that_it_leaves_out(vocabulary, temperature):
    model = random_model(vocabulary=vocabulary)
    output = model.members[0].output
    output.weight[::3] += 0.2  # so that a sample of the rows has another mean
    identity = Linear(np.eye(model.key_width, dtype=np.float32))
    centred = Linear(output.weight - output.weight.mean(0), output.bias)
    source = random_ids(np.random.default_rng(2), model, 12)

    def error(counts_rest):
        engine = Engine(model, device="cpu", precision="float32", threads=1)
        engine._screen = _core.screen(identity, centred, output, [9.0, 3.0, 0.5], 5, counts_rest)
        options = Options(beam=1, max_length=20, temperature=temperature)
        ((found,),) = engine.run([Search(source, options)])
        log_probs = log_softmax(forward(model, source, found.tokens)["log_probs"] / temperature)
        return np.abs(log_probs[range(len(found.tokens)), found.tokens] - found.token_scores).max()

    assert error(counts_rest=True) < 0.08 < 1 < error(counts_rest=False)
