"""What the engine can be asked, in token ids, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnmt.memory import Memory
from knnmt.mixer import Mixer
from knnmt.models.spec import Floats
from knnmt.options import Options

_USUAL = Options()  # shared, so that it is checked and translated for the core once


@dataclass(frozen=True)
class Search:
    """Gives `options.nbest` hypotheses, best first."""

    source: Sequence[int]
    options: Options = _USUAL
    memory: Memory | None = None
    prefix: Sequence[int] = ()  # replaces the tokens that the model itself forces, as `start` does
    start: int | None = None
    eos: int | None = None
    banned: Sequence[int] = ()  # besides padding
    free_eos: bool = False  # eos scores 0 from `min_length` on, as in fairseq's match_source_len
    stream: int = 0  # gives each line its own random numbers under one seed
    mixer: Mixer | None = None  # replaces the memory's rule


@dataclass(frozen=True)
class Force:
    """Runs the decoder over a given target, and gives a `Trace` with the parts asked for."""

    source: Sequence[int]
    target: Sequence[int]
    options: Options = _USUAL
    memory: Memory | None = None
    keys: bool = False
    scores: bool = False
    attention: bool = False
    exclude: Sequence[int] = ()  # pairs to keep out of the neighbours
    start: int | None = None
    mixer: Mixer | None = None  # gives `Trace.log_probs`; the other parts stay the memory's rule's


class Hypothesis(NamedTuple):
    tokens: list[int]  # ends in eos
    score: float  # log-probability / length ** length_penalty
    token_scores: list[float]


@dataclass(frozen=True)
class Trace:
    """A row for each target token. Parts that were not asked for are None."""

    keys: Floats | Any = None  # [tokens, width]
    attention: Floats | Any = None  # [tokens, source tokens]: the last layer's, mean of heads
    # With `scores`:
    model_log_probs: Floats | Any = None
    log_probs: Floats | Any = None  # after mixing
    # With `scores` and a memory:
    knn_weight: Floats | Any = None
    knn_probs: Floats | Any = None
    features: Floats | Any = None  # what the rule's network saw
    # These are [tokens, k], nearest first. A missing neighbour has distance inf and token -1.
    distances: Floats | Any = None
    tokens: NDArray[np.int32] | Any = None
    entries: NDArray[np.int64] | Any = None
    neighbor_weights: Floats | Any = None  # each neighbour's share of p_knn
