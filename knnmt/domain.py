"""Tells from its source tokens whether a sentence is of a store's own kind, by naive Bayes."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

_OWN_PRIOR, _GENERAL_PRIOR = 1, 2  # added to each token's count of sentences
_LENGTH_PRIOR = 2  # a few tokens are weak evidence
_GENERAL_REFUSED = 0.97


@dataclass(frozen=True)
class Domain:
    tokens: Sequence[int]
    weights: Sequence[float]  # the log-odds that each gives
    unseen: float  # those of any other token
    threshold: float

    @classmethod
    def fit(cls, own: Sequence[Sequence[int]], general: Sequence[Sequence[int]]) -> Domain:
        """The threshold refuses nearly all of `general`, each judged without itself."""
        ours, theirs = (
            Counter(token for sentence in sentences for token in set(sentence))
            for sentences in (own, general)
        )
        ratio = ours.total() / theirs.total()

        def weight(token: int, left_out: int = 0) -> float:
            if ours[token] == len(own):  # a task prefix, or eos
                return 0.0
            expected = ratio * (theirs[token] - left_out + _GENERAL_PRIOR)
            return round(math.log((ours[token] + _OWN_PRIOR) / expected), 2)

        scores = [_score(weight(token, 1) for token in set(each)) for each in general]
        tokens = sorted(ours.keys() | theirs.keys())
        threshold = float(np.quantile(scores, _GENERAL_REFUSED))
        return cls(tokens, [weight(token) for token in tokens], weight(-1), threshold)

    def __contains__(self, source: Sequence[int]) -> bool:
        return _score(map(self._weights.get, set(source), repeat(self.unseen))) > self.threshold

    @cached_property
    def _weights(self) -> dict[int, float]:
        return dict(zip(self.tokens, self.weights, strict=True))


def _score(weights: Iterable[float]) -> float:
    telling = list(filter(None, weights))
    return math.fsum(telling) / (len(telling) + _LENGTH_PRIOR)
