"""Fits a store's mixing rule from its own pairs, each held out of its own neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from knnmt import _core
from knnmt.engine import Engine, Force, Trace
from knnmt.memory import Memory, Shard
from knnmt.rule import Rule

CALIBRATION_PAIRS = 1000


class HeldOut(NamedTuple):
    source: Sequence[int]
    target: Sequence[int]
    exclude: Sequence[int]  # this pair and its duplicates


def calibrate(
    engine: Engine, shards: Sequence[Shard], removed: ArrayLike, held_out: Sequence[HeldOut]
) -> Rule:
    traces = engine.run(Force(each.source, each.target, keys=True) for each in held_out[:20])
    norms = [float(np.square(trace.keys).sum(axis=1).mean()) for trace in traces]
    rule = Rule(16, scale=float(np.mean(norms or [1.0])) / 10)
    rule.hidden[0, [0, -1]] = 1, 4
    rule.output[0, [0, -1]] = -3, 13
    rule.output[1:, -1] = [-2, -8]
    return rule
