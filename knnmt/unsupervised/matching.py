"""Scores words of one language against another's, a block at a time."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from knnmt.unsupervised.vectors import Vectors

_BLOCK = 1 << 23  # scores held at once
_CSLS_NEIGHBORS = 10
_FREQUENCY_WEIGHT = 0.15  # for each unit of the logarithm
_ALIKE = 0.25  # spellings no closer than this say nothing


@dataclass(frozen=True)
class Hints:
    """Translations tend to be equally common, and spelled alike. Noisy vectors need this."""

    log_shares: tuple[Tensor, Tensor]
    spelling: Any  # sparse [words, words]

    @classmethod
    def of(cls, first: Vectors, second: Vectors) -> Hints:
        ids: dict[str, int] = {}
        left, right = (_letter_groups(each.words, ids) for each in (first, second))
        left.resize(len(first.words), len(ids))
        blocks, right = [], right.T.tocsr()
        for rows in _blocks(left.shape[0], right.shape[1]):
            blocks.append(left[rows] @ right)
            blocks[-1].data = np.maximum(blocks[-1].data - _ALIKE, 0)
            blocks[-1].eliminate_zeros()
            blocks[-1] = blocks[-1].copy()  # frees the room of the zeros
        return cls((_log_shares(first), _log_shares(second)), sparse.vstack(blocks, format="csr"))

    def knowing(self, pairs: Tensor) -> Hints:
        """These pairs of rows count as if they were spelled the same."""
        places = tuple(pairs.unique(dim=0).T.numpy())
        known = sparse.csr_array(
            (np.full(len(places[0]), 1 - _ALIKE, np.float32), places), self.spelling.shape
        )
        return Hints(self.log_shares, self.spelling.maximum(known))

    def reversed(self) -> Hints:
        return Hints(self.log_shares[::-1], self.spelling.T.tocsr())

    def block(self, rows: slice, columns: int, gap_weight: float = _FREQUENCY_WEIGHT) -> Tensor:
        gaps = (self.log_shares[0][rows, None] - self.log_shares[1][:columns]).abs_()
        return torch.from_numpy(self.spelling[rows, :columns].toarray()).sub_(
            gaps, alpha=gap_weight
        )


def csls(ours: Tensor, theirs: Tensor, hints: Hints | None = None) -> Iterator[Tensor]:
    """Blocks of rows of 2 cos(x, z) - r(x) - r(z), where r is the mean cosine to the 10 nearest."""
    crowding = torch.cat(
        [_crowding(theirs[rows] @ ours.T) for rows in _blocks(len(theirs), len(ours))]
    )
    for rows in _blocks(len(ours), len(theirs)):
        scores = ours[rows] @ theirs.T
        own = _crowding(scores)
        scores.mul_(2).sub_(crowding).sub_(own[:, None])
        yield scores.add_(hints.block(rows, len(theirs))) if hints else scores


def best_matches(
    ours: Tensor, theirs: Tensor, hints: Hints | None = None, keep: float = 1
) -> Tensor:
    """Each word's best match by CSLS, among a random share `keep` of the candidates."""
    blocks = csls(ours, theirs, hints)
    if keep < 1:
        blocks = (each.masked_fill_(torch.rand_like(each) > keep, -1e4) for each in blocks)
    return torch.cat([each.argmax(1) for each in blocks])


def nearest(ours: Tensor, theirs: Tensor) -> Tensor:
    """Each word's nearest by cosine."""
    return torch.cat(
        [(ours[rows] @ theirs.T).argmax(1) for rows in _blocks(len(ours), len(theirs))]
    )


def _blocks(rows: int, columns: int) -> Iterator[slice]:
    step = max(_BLOCK // columns, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _crowding(cosines: Tensor) -> Tensor:
    return cosines.topk(min(_CSLS_NEIGHBORS, cosines.shape[1]), sorted=False).values.mean(1)


def _log_shares(vectors: Vectors) -> Tensor:
    zipf = 1 / torch.arange(2.0, len(vectors.words) + 2)  # a .vec file gives only the order
    counts = zipf if vectors.counts is None else torch.tensor(vectors.counts).float()
    return (counts / counts.sum()).log()


def _letter_groups(words: Sequence[str], ids: dict[str, int]) -> Any:
    """Unit rows over each word's runs of two and three letters, without accents."""
    columns = []
    for word in words:
        letters = (c for c in unicodedata.normalize("NFKD", word) if not unicodedata.combining(c))
        plain = f"<{''.join(letters)}>"
        groups = sorted({plain[i : i + n] for n in (2, 3) for i in range(len(plain) - n + 1)})
        columns.append([ids.setdefault(group, len(ids)) for group in groups])
    sizes = np.array([len(each) for each in columns])
    values = np.repeat(sizes**-0.5, sizes).astype(np.float32)
    parts = values, np.concatenate(columns), np.concatenate([[0], sizes.cumsum()])
    return sparse.csr_array(parts, shape=(len(words), len(ids)))
