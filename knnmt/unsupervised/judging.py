"""Judges a model without references, by sending held-out text there and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import mean

import torch
from sacrebleu import BLEU

from knnmt.unsupervised.network import Network
from knnmt.unsupervised.trainer import Side
from knnmt.unsupervised.vocabulary import EOS, RARE, Vocabulary

_MOSTLY = 0.5
_LOST = 3.0  # round-trip BLEU


@dataclass(frozen=True)
class Judgement:
    """Means over the two languages."""

    round_trip_bleu: float
    copy_rate: float  # of translated words: those that are spelled like a source word, or unknown
    distinct_rate: float  # distinct translations for each distinct source

    @classmethod
    def of(cls, entry: Mapping[str, float]) -> Judgement:
        return cls(*(entry[field.name] for field in fields(cls)))

    @property
    def merit(self) -> tuple[bool, float]:
        """Copying makes a perfect round trip, so any model that translates ranks above it."""
        return self.copy_rate < _MOSTLY, self.round_trip_bleu

    @property
    def collapse(self) -> str | None:
        if self.copy_rate >= _MOSTLY:
            return f"it copies {self.copy_rate:.0%} of its words from the source"
        if self.distinct_rate < _MOSTLY:
            return f"only {self.distinct_rate:.0%} of its translations differ from one another"
        if self.round_trip_bleu < _LOST:
            return f"text does not survive a round trip (BLEU {self.round_trip_bleu:.1f})"
        return None


def judge(network: Network, vocabularies: Sequence[Vocabulary], sides: Sequence[Side]) -> Judgement:
    metric, figures = BLEU(tokenize="none", force=True), []
    for side, own in enumerate(sides):
        sources = torch.from_numpy(own.text.padded(own.held_out)).to(network.vectors.device)
        targets = network.translate(side, sources)
        returned = network.translate(1 - side, targets)
        before, after = (_texts(vocabularies[side], rows) for rows in (sources, returned))
        between = _texts(vocabularies[1 - side], targets)
        copied = [
            word in {"unknown_", *source.split()}
            for source, target in zip(before, between, strict=True)
            for word in target.split()
            if any(map(str.isalpha, word))
        ]
        bleu = metric.corpus_score(after, [before]).score
        figures.append((bleu, mean(copied or [1]), min(len(set(between)) / len(set(before)), 1)))
    return Judgement(*(float(mean(each)) for each in zip(*figures, strict=True)))


def _texts(vocabulary: Vocabulary, rows: torch.Tensor) -> list[str]:
    names = {RARE: "unknown_"}  # no word ends in an underscore
    return [
        " ".join(names.get(each) or vocabulary.form(each).lower() for each in row[: row.index(EOS)])
        for row in rows.tolist()
    ]
