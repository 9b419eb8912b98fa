"""Skip-gram with negative sampling (Mikolov et al., 2013).

Neighbouring words share their negative samples, so that a stretch of text is one matrix product.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from knnmt.unsupervised.corpus import Corpus
from knnmt.unsupervised.vocabulary import SPECIALS, Vocabulary

_WINDOW, _NEGATIVES, _EPOCHS = 10, 10, 10
_STRETCH, _SHARED_NEGATIVES = 32, 32
_STRETCHES_IN_A_STEP = 16
_RATE = 0.05


class _Table:
    """Vectors under Adagrad, which damps a step that sums a common word's many updates."""

    def __init__(self, rows: Tensor) -> None:
        self.rows, self._squares = rows, torch.full((len(rows),), 1e-10)

    def read(self, ids: Tensor) -> Tensor:
        return torch.embedding(self.rows, ids)

    def ascend(self, ids: Tensor, gradients: Tensor) -> None:
        ids, gradients = ids.flatten(), gradients.flatten(0, 1)
        self._squares.index_add_(0, ids, gradients.norm(dim=1).square() / gradients.shape[1])
        self.rows.index_add_(0, ids, gradients.mul_(_RATE * self._squares[ids, None].rsqrt()))


def skip_gram(vocabulary: Vocabulary, corpus: Corpus, width: int, seed: int) -> Tensor:
    random = np.random.default_rng(seed)
    shares = np.pad(vocabulary.counts, (SPECIALS, 0)) / sum(vocabulary.counts)
    noise = np.cumsum(shares**0.75)
    first = (random.random((len(shares), width), np.float32) * 2 - 1) / width
    words, contexts = _Table(torch.from_numpy(first)), _Table(torch.zeros(first.shape))

    # word2vec draws each window's size. These are the chances that it reaches a neighbour.
    gaps = (torch.arange(_STRETCH + 2 * _WINDOW) - _WINDOW - torch.arange(_STRETCH)[:, None]).abs()
    reach = ((_WINDOW + 1 - gaps) / _WINDOW).clamp(min=0) * (gaps > 0)
    middle = slice(_WINDOW, -_WINDOW)
    for ids, sentences in _steps(corpus, shares, random):
        near = reach * (sentences[:, middle, None] == sentences[:, None])
        near *= sentences[:, middle, None] > 0
        draws = random.random((len(ids), _SHARED_NEGATIVES)) * noise[-1]
        others = torch.cat([ids, torch.from_numpy(noise.searchsorted(draws, "right"))], 1)
        own, theirs = words.read(ids[:, middle]), contexts.read(others)
        chances = (own @ theirs.mT).sigmoid()
        true, false = chances.split([ids.shape[1], _SHARED_NEGATIVES], 2)
        pushes = near.sum(2, keepdim=True) * (_NEGATIVES / _SHARED_NEGATIVES)
        slopes = torch.cat([near * (1 - true), -pushes * false], 2)
        words.ascend(ids[:, middle], slopes @ theirs)
        contexts.ascend(others, slopes.mT @ own)
    return words.rows[SPECIALS:]


def _steps(
    corpus: Corpus, shares: np.ndarray, random: np.random.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Ids of subsampled text and their sentences' numbers, as stretches with a window each side.

    Padding is in sentence 0.
    """
    # The paper's subsampling, 1e-5, would leave next to nothing of a small corpus.
    threshold = min(max(1e-5, 200 / len(corpus.ids)), 0.1)
    rarity = np.divide(threshold, shares, out=np.zeros_like(shares), where=shares > 0)
    kept_share = np.sqrt(rarity) + rarity
    for _ in range(_EPOCHS):
        for part in corpus.parts(random.permutation(len(corpus))):
            sentences = np.repeat(np.arange(1, len(part) + 1), part.lengths)
            kept = random.random(len(part.ids)) < kept_share[part.ids]
            both = torch.from_numpy(np.stack([part.ids[kept], sentences[kept]]))
            both = pad(both, (_WINDOW, _WINDOW + _STRETCH))
            stretches = both.unfold(1, _STRETCH + 2 * _WINDOW, _STRETCH)
            for step in stretches.split(_STRETCHES_IN_A_STEP, 1):
                yield step[0], step[1]
