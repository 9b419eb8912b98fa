"""What is known of single words before training: their shared vectors and likely translations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from knnmt.unsupervised.corpus import Corpus, Ints
from knnmt.unsupervised.deciphering import decipher
from knnmt.unsupervised.mapping import Mapping, normalize, rotate
from knnmt.unsupervised.matching import Hints, best_matches, nearest
from knnmt.unsupervised.vocabulary import SPECIALS

_CANDIDATES = 6
_JUDGED_WORDS = 300


@dataclass(frozen=True)
class Lexicon:
    """One language's side, with a row for each id. The specials translate to themselves."""

    vectors: Tensor  # [ids, width], of unit length
    candidates: Tensor  # [ids, candidates]: the other language's ids, best first
    chances: Tensor  # [ids, candidates]

    def translate(self, rows: Ints, random: np.random.Generator) -> Ints:
        """Word by word, drawing each from its candidates."""
        bounds = self.chances.numpy()[rows].cumsum(-1)[..., :-1]
        return self.candidates.numpy()[rows, (random.random((*rows.shape, 1)) > bounds).sum(-1)]


def make_lexicons(
    corpora: Sequence[Corpus], mapping: Mapping, hints: Hints | None, deciphered: int
) -> list[Lexicon]:
    tables = mapping.first.table, mapping.second.table
    if not deciphered:
        certain = [torch.ones(len(table), 1) for table in tables]
        return [
            _lexicon(tables[i], nearest(tables[i], tables[1 - i])[:, None], certain[i])
            for i in (0, 1)
        ]

    joint = decipher(corpora, mapping, hints, deciphered)
    top = joint.topk(min(_CANDIDATES, joint.shape[1]))
    rows = torch.arange(len(joint))[:, None].expand_as(top.indices)
    weights = top.values / (joint.sum(1, keepdim=True) * joint.sum(0)[top.indices]) ** 0.35
    pairs = torch.stack([rows.flatten(), top.indices.flatten()], 1)
    tables = rotate(*tables, pairs, weights.flatten())
    return [
        _blended(*tables, joint, hints),
        _blended(*tables[::-1], joint.T, hints and hints.reversed()),
    ]


def likeness(lexicon: Lexicon, mapping: Mapping) -> float:
    """Whether common words that keep like company have translations that do: a correlation."""
    translations = lexicon.candidates[SPECIALS : SPECIALS + _JUDGED_WORDS, 0] - SPECIALS
    tables = mapping.first.table[:_JUDGED_WORDS], mapping.second.table[translations]
    apart = translations[:, None] != translations
    similarities = torch.stack([(table @ table.T)[apart] for table in map(normalize, tables)])
    return float(torch.corrcoef(similarities)[0, 1].nan_to_num()) if apart.any() else 0.0


def _blended(ours: Tensor, theirs: Tensor, joint: Tensor, hints: Hints | None) -> Lexicon:
    """Moves each word halfway to its translations. Words too rare for `joint` go by CSLS."""
    chances, candidates = joint.topk(min(_CANDIDATES, joint.shape[1]))
    chances = functional.normalize(chances, p=1, eps=1e-30)
    if rest := len(ours) - len(joint):
        matches = best_matches(ours, theirs, hints)[-rest:, None].expand(-1, chances.shape[1])
        candidates = torch.cat([candidates, matches])
        chances = functional.pad(chances, (0, 0, 0, rest), value=1 / chances.shape[1])
    pull = functional.embedding_bag(candidates, theirs, per_sample_weights=chances**2, mode="sum")
    return _lexicon(functional.normalize(ours + functional.normalize(pull)), candidates, chances)


def _lexicon(vectors: Tensor, candidates: Tensor, chances: Tensor) -> Lexicon:
    width = candidates.shape[1]
    specials = torch.arange(SPECIALS)[:, None].expand(-1, width)
    return Lexicon(
        functional.pad(vectors, (0, 0, SPECIALS, 0)),
        torch.cat([specials, candidates + SPECIALS]),
        functional.pad(chances, (0, 0, SPECIALS, 0), value=1 / width),
    )
