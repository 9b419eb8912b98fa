"""Fits the mixing rule's network: one hidden layer, by Adam, in about a second."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from knnmt import _core
from knnmt.engine import Trace
from knnmt.models.spec import Floats
from knnmt.rule import Rule

_STEPS = 1500
_BATCH = 512
_LEARNING_RATE = 0.03


class Examples(NamedTuple):
    """A row for each target token."""

    features: Floats  # [rows, features + 1], the last being 1
    gaps: Floats  # [rows, k]: how much farther than the nearest, as a share of the rule's scale
    right: Floats  # [rows, k]: 1 where the neighbour has the target's token
    model_probs: Floats  # [rows]

    @classmethod
    def of(cls, traces: Sequence[Trace], targets: Sequence[Sequence[int]], rule: Rule) -> Examples:
        def joined(name: str) -> Floats:
            return np.concatenate([getattr(trace, name) for trace in traces])

        distances = joined("distances")
        usable = np.isfinite(distances[:, 0])
        distances = distances[usable]
        gaps = np.minimum((distances - distances[:, :1]) / rule.scale, 1e4)
        right = joined("tokens") == np.concatenate(targets)[:, None]
        model_probs = np.exp(np.maximum(joined("model_log_probs"), _core.LOG_PROB_FLOOR))
        features = _with_ones(joined("features")[usable])
        return cls(features, gaps, right[usable].astype(np.float32), model_probs[usable])

    def take(self, random: np.random.Generator, count: int) -> Examples:
        rows = random.integers(len(self.features), size=count)
        return Examples(*(column[rows] for column in self))


def fit(rule: Rule, near: Examples, far: Examples, far_weight: float) -> Rule:
    """Makes the targets of `near` likely, and the neighbours' weight on `far` small."""
    random = np.random.default_rng(0)
    hidden = random.normal(0, 0.2, rule.hidden.shape).astype(np.float32)
    output = random.normal(0, 0.1, rule.output.shape).astype(np.float32)
    output[:, -1] = 0, -2
    parameters = hidden, output
    means, squares = ([np.zeros_like(each) for each in parameters] for _ in range(2))
    for step in range(1, _STEPS + 1):
        batches = near.take(random, _BATCH), far.take(random, _BATCH // 2)
        rate = _LEARNING_RATE * (1 - step / _STEPS) * np.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        gradients = loss_gradients(hidden, output, *batches, far_weight)
        for values, gradient, mean, square in zip(
            parameters, gradients, means, squares, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            values -= rate * mean / (np.sqrt(square) + 1e-8)
    return replace(rule, hidden=hidden, output=output)


def loss_gradients(
    hidden: Floats, output: Floats, near: Examples, far: Examples, far_weight: float
) -> tuple[Floats, Floats]:
    """Of mean(-log p(target)) over `near`, plus far_weight * mean(-log(1 - weight)) over `far`."""
    features = np.concatenate([near.features, far.features])
    units = _with_ones(np.maximum(features @ hidden.T, 0))
    weight, sharpness = (0.5 + 0.5 * np.tanh(units @ output.T / 2)).T  # sigmoids
    rows = len(near.features)
    errors = np.zeros((len(features), 2), features.dtype)  # by each output, before its sigmoid
    errors[rows:, 0] = weight[rows:] * far_weight / len(far.features)

    weight, sharpness = weight[:rows], sharpness[:rows]
    votes = np.exp(np.maximum(-_core.SHARPEST * sharpness[:, None] * near.gaps, -60))
    votes /= votes.sum(axis=1, keepdims=True)
    knn_probs = (votes * near.right).sum(axis=1)
    probs = weight * knn_probs + (1 - weight) * near.model_probs + 1e-12
    errors[:rows, 0] = (near.model_probs - knn_probs) * weight * (1 - weight) / probs / rows
    gap_of_right = (votes * (near.right - knn_probs[:, None]) * near.gaps).sum(axis=1)
    slope = _core.SHARPEST * sharpness * (1 - sharpness)
    errors[:rows, 1] = weight * gap_of_right * slope / probs / rows

    unit_errors = errors @ output[:, :-1] * (units[:, :-1] > 0)
    return unit_errors.T @ features, errors.T @ units


def _with_ones(values: Floats) -> Floats:
    return np.column_stack([values, np.ones(len(values), values.dtype)])
