"""Improves a dictionary by treating each language as a cipher of the other.

If pairs of neighbouring words in one corpus, translated word by word, are to be distributed like
those in the other, few dictionaries will do (Dou and Knight, 2012). Expectation maximisation finds
one. It runs in both directions, and keeps what they agree on.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from knnmt.unsupervised.corpus import Corpus
from knnmt.unsupervised.mapping import Mapping, normalize
from knnmt.unsupervised.matching import Hints, csls
from knnmt.unsupervised.vectors import neighbor_counts
from knnmt.unsupervised.vocabulary import EOS, RARE, SPECIALS, START

_WINDOW = 1.0, 0.5
_STAGES = (500, 30), (1500, 6), (None, 6)  # the commonest words, and the rounds spent on them
_MOST_PAIRS = 150_000  # kinds of neighbours; the rarest are left out
_SWAPPED, _UNRELATED = 0.25, 0.1  # the shares of pairs that change order, or that come from nowhere
_TEMPERATURE = 0.15  # turns CSLS into a first guess
_HINT_POWER, _GAP_WEIGHT = 0.8, 0.075
_FLOOR = 1e-14


class _Language(NamedTuple):
    shares: Tensor  # of each word
    pairs: Any  # sparse [words, words]: the share of each pair of neighbours
    forward: Tensor  # the same, as a cause of the other language's pairs
    backward: Tensor


def decipher(corpora: Sequence[Corpus], mapping: Mapping, hints: Hints | None, most: int) -> Tensor:
    """[words, words] for the `most` commonest: how often each pair translates each other."""
    sizes = [SPECIALS + len(each.words) for each in (mapping.first, mapping.second)]
    counts = [neighbor_counts(*each, _WINDOW) for each in zip(corpora, sizes, strict=True)]
    ours, theirs = (normalize(each.table[:most, :64]) for each in (mapping.first, mapping.second))
    guess = torch.cat(list(csls(ours, theirs, hints))).div_(_TEMPERATURE)
    whole = [_language(each, most).shares[SPECIALS:] for each in counts]
    guess = (guess.softmax(1).mul_(whole[0][:, None]) + guess.softmax(0).mul_(whole[1])) / 2
    joint = guess.clone()
    for words, rounds in _STAGES:
        words = min(words or most, most)
        languages = [_language(each, words) for each in counts]
        part = joint[:words, :words]
        table = functional.pad(part, (SPECIALS, 0, SPECIALS, 0), value=_FLOOR)
        table[RARE, SPECIALS:] = joint[words:, :words].sum(0) + whole[1][:words] / 50
        table[SPECIALS:, RARE] = joint[:words, words:].sum(1) + whole[0][:words] / 50
        for special in (START, EOS, RARE):
            table[special, special] = languages[0].shares[special]
        prior = torch.zeros_like(table)
        if hints:
            prior[SPECIALS:, SPECIALS:] = hints.block(slice(len(part)), part.shape[1], _GAP_WEIGHT)
        prior.mul_(_HINT_POWER).exp_()
        for _ in range(rounds):
            table = _round(table, prior, *languages)
        part.copy_(table[SPECIALS:, SPECIALS:])
        if part.shape == joint.shape or words == most:
            break
        part.lerp_(guess[:words, :words], 0.05)  # lets the next stage undo a choice
    return joint


def _round(table: Tensor, prior: Tensor, first: _Language, second: _Language) -> Tensor:
    forward = _expected(table, first, second)
    table = _expected(table.T.contiguous(), second, first)
    table.mul_(forward.T).sqrt_().mul_(prior).add_(_FLOOR)
    # Halfway to each word's own share of the text.
    rows, columns = first.shares / table.sum(1), second.shares / table.sum(0)
    return table.mul_(rows.sqrt()[:, None]).mul_(columns.sqrt()).add_(_FLOOR)


def _expected(table: Tensor, cause: _Language, seen: _Language) -> Tensor:
    """[seen, cause]: how much of each seen word comes from each cause, given its neighbours."""
    chances = table / table.sum(1, keepdim=True)
    anywhere = cause.shares @ chances
    # [seen, cause]: the chance of the cause, with a translated neighbour after it or before it.
    after, before = (
        (pairs @ chances).addr_(cause.shares, anywhere, alpha=_UNRELATED).T.contiguous()
        for pairs in (cause.forward, cause.backward)
    )
    chances = chances.T.contiguous()
    modelled = torch.sparse.sampled_addmm(_tensor(seen.pairs), chances, after.T, beta=0)
    ratios = seen.pairs.copy()
    ratios.data /= np.maximum(modelled.values().numpy(), 1e-20)
    return (_tensor(ratios) @ after).add_(_tensor(ratios.T) @ before).mul_(chances)


def _language(counts: Any, words: int) -> _Language:
    """All but the commonest `words` count as RARE."""
    listed, size = counts.tocoo(), min(SPECIALS + words, counts.shape[0])
    places = tuple(np.where(each < size, each, RARE) for each in listed.coords)
    pairs = sparse.csr_array((listed.data / listed.data.sum(), places), shape=(size, size))
    shares = torch.from_numpy(pairs.sum(0) + pairs.sum(1)) / 2 + _FLOOR
    pairs.data[np.argsort(pairs.data, kind="stable")[:-_MOST_PAIRS]] = 0
    pairs.eliminate_zeros()
    cause = ((1 - _SWAPPED) * pairs + _SWAPPED * pairs.T) * (1 - _UNRELATED)
    return _Language(shares, pairs, _tensor(cause), _tensor(cause.T))


def _tensor(matrix: Any) -> Tensor:
    rows = matrix.tocsr()
    starts, columns, values = map(torch.from_numpy, (rows.indptr, rows.indices, rows.data))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "in beta state"
        return torch.sparse_csr_tensor(starts, columns, values, rows.shape, check_invariants=False)
