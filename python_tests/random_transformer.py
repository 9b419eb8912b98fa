"""Random Transformers of awkward sizes, and their forward pass in float64 NumPy."""

import math

import numpy as np

from knnmt.models.model import Model, SpecialTokens
from knnmt.models.spec import Attention, FeedForward, Layer, Linear, Norm, Stack, TransformerSpec

START, PAD, EOS, UNK = 0, 1, 2, 3
ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def random_model(
    seed=0, width=30, heads=3, head_width=10, inner=70, vocabulary=131, activation="relu", t5=False
):
    """`t5` chooses pre-norm, RMS norm, relative positions and no biases; otherwise the opposite."""
    random = np.random.default_rng(seed)

    def floats(*shape, scale=1.0, mean=0.0):
        return random.normal(mean, scale, shape).astype(np.float32)

    def linear(outputs, inputs, gain=1.0):
        bias = None if t5 else floats(outputs, scale=0.1)
        return Linear(floats(outputs, inputs, scale=gain * inputs**-0.5), bias)

    def norm():
        bias = None if t5 else floats(width, scale=0.1)
        return Norm(floats(width, scale=0.1, mean=1), bias, centered=not t5)

    def attention():
        query = linear(heads * head_width, width, head_width**-0.5)
        key, value = (linear(heads * head_width, width) for _ in range(2))
        return Attention(norm(), query, key, value, linear(width, heads * head_width))

    def layer(decodes):
        gate = linear(inner, width) if t5 and activation != "relu" else None
        block = FeedForward(norm(), linear(inner, width), linear(width, inner), gate)
        return Layer(attention(), block, attention() if decodes else None)

    def stack(decodes):
        return Stack(
            floats(vocabulary, width),
            [layer(decodes), layer(decodes)],
            heads,
            activation,
            pre_norm=t5,
            embedding_scale=1.5,
            positions=None if t5 else floats(256, width),
            relative_bias=floats(heads, 11) if t5 else None,
            embedding_norm=None if t5 else norm(),
            final_norm=norm() if t5 else None,
        )

    spec = TransformerSpec(stack(False), stack(True), linear(vocabulary, width, 2))
    tokens = SpecialTokens(START, EOS, PAD, UNK)
    return Model("random", None, "xx", "yy", [spec], None, tokens, f"random-{seed}", 256, 256)


def _linear(layer, x):
    return x @ layer.weight.T.astype(np.float64) + (0 if layer.bias is None else layer.bias)


def _norm(norm, x):
    if norm is None:
        return x
    x = x - x.mean(-1, keepdims=True) if norm.centered else x
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + norm.epsilon) * norm.gain
    return x if norm.bias is None else x + norm.bias


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _run(stack, ids, encoded=None):
    seen = {}
    x = stack.embeddings[ids].astype(np.float64) * stack.embedding_scale
    if stack.positions is not None:
        x += stack.positions[: len(ids)]
    x = _norm(stack.embedding_norm, x)
    offsets = np.arange(len(ids)) - np.arange(len(ids))[:, None]  # key - query
    bias = np.where(offsets > 0, -np.inf, 0) if encoded is not None else 0
    if stack.relative_bias is not None:
        reach = stack.relative_bias.shape[1] // 2
        bias = bias + stack.relative_bias[:, offsets.clip(-reach, reach) + reach]

    def attend(block, x, other, bias):
        def split(layer, y):
            return _linear(layer, y).reshape(len(y), stack.heads, -1).transpose(1, 0, 2)

        other = x if other is None else other
        scores = split(block.query, x) @ split(block.key, other).transpose(0, 2, 1) + bias
        weights = np.exp(log_softmax(scores))
        seen["attention"] = weights.mean(0)
        mixed = (weights @ split(block.value, other)).transpose(1, 0, 2)
        return _linear(block.output, mixed.reshape(len(x), -1))

    def feed_forward(block, x):
        seen["ffn_input"] = x
        inner = ACTIVATIONS[stack.activation](_linear(block.inner, x))
        return _linear(block.outer, inner * (_linear(block.gate, x) if block.gate else 1))

    def residual(function, block, x, *arguments):
        if stack.pre_norm:
            return x + function(block, _norm(block.norm, x), *arguments)
        return _norm(block.norm, x + function(block, x, *arguments))

    for layer in stack.layers:
        x = residual(attend, layer.self_attention, x, None, bias)
        if encoded is not None:
            x = residual(attend, layer.cross_attention, x, encoded, 0)
        x = residual(feed_forward, layer.feed_forward, x)
    return seen | {"layer_output": x, "final": _norm(stack.final_norm, x)}


def forward(model, source, target):
    """Each kind of key, the last attention, and the log-probabilities, for each target token."""
    spec = model.members[0]
    seen = _run(spec.decoder, [START, *target[:-1]], _run(spec.encoder, source)["final"])
    return seen | {"log_probs": log_softmax(_linear(spec.output, seen["final"]))}


def random_ids(random, model, length):
    return [*random.integers(4, model.vocabulary_size, length - 1).tolist(), EOS]
