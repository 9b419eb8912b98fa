"""Rotates two languages' vectors into one space by self-learning (Artetxe et al., 2017 and 2018).

It starts on the commonest words and their main dimensions, which are the most reliable, and widens
both as the dictionary improves.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from knnmt.errors import InputError
from knnmt.unsupervised.matching import Hints, best_matches
from knnmt.unsupervised.vectors import Vectors, require_one_width
from knnmt.unsupervised.vocabulary import fold

_MOST_WORDS = 20_000
_FIRST_DIMENSIONS = 48
_ROUNDS = 4  # at most, at each size
_SMALL_SEED = 100  # pairs; with fewer, the first size is searched at random to escape a bad start
_PATIENCE = 20  # rounds without gain before the random search looks at twice as many candidates


@dataclass(frozen=True)
class Mapping:
    first: Vectors
    second: Vectors
    seed_size: int


def normalize(table: Tensor) -> Tensor:
    table = functional.normalize(table)
    return functional.normalize(table - table.mean(0))


def seed_pairs(first: Vectors, second: Vectors, seed: str | Iterable[tuple[str, str]]) -> Tensor:
    """[pairs, 2] of rows. `seed` is "identical", "numerals", "none" or a dictionary."""
    ours, theirs = ({word: i for i, word in enumerate(each.words)} for each in (first, second))
    if isinstance(seed, str):
        words = [] if seed == "none" else first.words
        pairs = [(word, word) for word in words if seed == "identical" or word.isdigit()]
    else:
        pairs = [(fold(left), fold(right)) for left, right in seed]
    rows = [(ours[a], theirs[b]) for a, b in pairs if a in ours and b in theirs]
    if not rows and not isinstance(seed, str):
        raise InputError(
            "No pair of the dictionary has both its words in the vocabularies. Check its "
            "languages and their order."
        )
    return torch.tensor(rows, dtype=torch.int64).view(-1, 2)


def map_vectors(
    first: Vectors, second: Vectors, seed: Tensor, hints: Hints | None = None
) -> Mapping:
    """`seed` comes from `seed_pairs`. If it is empty, only the spaces' shapes guide the start."""
    width = require_one_width(first, second)
    tables = [_principal(normalize(each.table)) for each in (first, second)]
    trust = [_trust(each) for each in (first, second)]
    both_ways = hints, hints and hints.reversed()
    vocabulary = min(map(len, tables))
    words, most = min(max(vocabulary // 16, 200), 4000), min(vocabulary // 2, _MOST_WORDS)

    def rotated(pairs: Tensor, dimensions: int) -> tuple[Tensor, Tensor]:
        ours, theirs = (normalize(table[:, :dimensions]) for table in tables)
        weights = trust[0][pairs[:, 0]].minimum(trust[1][pairs[:, 1]])
        return rotate(ours, theirs, pairs, weights)

    def learn(pairs: Tensor, rounds: int, patience: int, keep: float) -> Tensor:
        best, idle = -1.0, 0
        for _ in range(rounds):
            ours, theirs = (
                each[:words] for each in rotated(pairs, max(_FIRST_DIMENSIONS, words // 32))
            )
            found = _induce(ours, theirs, both_ways, keep)
            pairs = torch.cat([found, seed])
            objective = float((ours[found[:, 0]] * theirs[found[:, 1]]).sum(1).mean())
            best, idle = max(best, objective), 0 if objective > best + 1e-6 else idle + 1
            if idle == patience:
                break
        return pairs

    pairs = seed
    if len(seed) < _SMALL_SEED:
        profiles = _profiles(tables, words)
        pairs = torch.cat([seed, _induce(*profiles, both_ways, 1)])
        for keep in (0.1, 0.2, 0.4, 0.8):
            pairs = learn(pairs, 25 * _PATIENCE, _PATIENCE, keep)
    pairs = learn(pairs, _ROUNDS, 1, 1)
    while words < most:
        words = min(2 * words, most)
        pairs = learn(pairs, _ROUNDS, 1, 1)
    ours, theirs = rotated(pairs, width)
    return Mapping(replace(first, table=ours), replace(second, table=theirs), len(seed))


def rotate(ours: Tensor, theirs: Tensor, pairs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The rotations that bring the pairs closest. Dimensions that agree best come first."""
    left, _, right = torch.linalg.svd((ours[pairs[:, 0]].T * weights) @ theirs[pairs[:, 1]])
    return ours @ left, theirs @ right.T


def _induce(ours: Tensor, theirs: Tensor, hints: tuple[Hints | None, ...], keep: float) -> Tensor:
    """Each word with its best match, in both directions, so that mutual pairs count twice."""
    forward = torch.arange(len(ours)), best_matches(ours, theirs, hints[0], keep)
    backward = best_matches(theirs, ours, hints[1], keep), torch.arange(len(theirs))
    return torch.cat([torch.stack(forward, 1), torch.stack(backward, 1)])


def _profiles(tables: list[Tensor], words: int) -> tuple[Tensor, Tensor]:
    """A word's sorted similarities to the others, which no rotation changes."""
    words, profiles = min(words, *map(len, tables)), []
    for table in tables:
        left, values, _ = torch.linalg.svd(table[:words], full_matrices=False)
        profiles.append(normalize(((left * values) @ left.T).sort(1).values))
    return profiles[0], profiles[1]


def _principal(table: Tensor) -> Tensor:
    """The same vectors, with the dimensions of most variance first."""
    return table @ torch.linalg.eigh(table.T @ table).eigenvectors.flip(1)


def _trust(vectors: Vectors) -> Tensor:
    """A vector is reliable once its word has been seen a few hundred times."""
    if vectors.counts is None:
        return torch.ones(len(vectors.words))
    return torch.tensor(vectors.counts).clamp(max=300).sqrt()
