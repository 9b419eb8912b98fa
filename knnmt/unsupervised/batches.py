"""Batches of sentences of like length, and the noise on the encoder's input."""

import numpy as np

from knnmt.unsupervised.corpus import Ints
from knnmt.unsupervised.vocabulary import EOS, PAD


class Batches:
    """Endless passes over some sentences. Batch n depends only on the seed, so a run can resume."""

    def __init__(self, places: Ints, lengths: Ints, size: int, seed: list[int]) -> None:
        self._places, self._lengths, self._size, self._seed = places, lengths[places], size, seed
        self._count = -(-len(places) // size)
        self._epoch = -1

    def __getitem__(self, number: int) -> Ints:
        epoch, place = divmod(number, self._count)
        if epoch != self._epoch:
            random = np.random.default_rng([*self._seed, epoch])
            self._sorted = self._places[
                np.argsort(self._lengths + random.random(len(self._places)))
            ]
            self._order, self._epoch = random.permutation(self._count), epoch
        start = self._order[place] * self._size
        return self._sorted[start : start + self._size]


def swap_neighbors(rows: Ints, share: float, random: np.random.Generator) -> Ints:
    """Swaps a random pair of adjacent words, `share` times for each word. EOS stays."""
    rows, words = rows.copy(), (rows != PAD).sum(1) - 1
    swaps = np.where(words > 1, (words * share + random.random(len(rows))).astype(int), 0)
    for done in range(swaps.max()):
        which = np.flatnonzero(swaps > done)
        left = random.integers(words[which] - 1)
        rows[which, left], rows[which, left + 1] = rows[which, left + 1], rows[which, left]
    return rows


def drop_words(rows: Ints, share: float, random: np.random.Generator) -> Ints:
    """Leaves out each word with this probability, but never all of a sentence's."""
    is_word = (rows != PAD) & (rows != EOS)
    dropped = is_word & (random.random(rows.shape) < share)
    dropped[(dropped == is_word).all(1)] = False
    return np.take_along_axis(np.where(dropped, PAD, rows), dropped.argsort(1, kind="stable"), 1)
