"""Every option of a translation: one name, default and help text, shared by all interfaces."""

import math
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, get_args

from knnmt.errors import InputError


def _option(default: Any, help: str, low: float = -math.inf, high: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help, "low": low, "high": high})


def value_type(option: Field[Any]) -> type:
    """A dataclass field's type, without its `| None`."""
    kind: Any = next(iter(get_args(option.type)), option.type)
    return kind


@dataclass(frozen=True)
class Options:
    beam: int = _option(5, "Hypotheses kept at each step; 1 is greedy search.", 1, 256)
    exact: bool = _option(
        False,
        "For research: fairseq's search on the line as given, with no pruning, screening, "
        "sentence splitting, placeholder handling or reuse of stored translations.",
    )
    k: int | None = _option(None, "Neighbours for each token. Default: the store's.", 1, 1024)
    knn_temperature: float | None = _option(
        None, "A fixed T in exp(-distance / T). Default: calibrated by the store.", 1e-6
    )
    knn_weight: float | None = _option(
        None,
        "A fixed weight (lambda) for the neighbours. Default: it follows the evidence. "
        "With k and knn_temperature, this is the paper's rule.",
        0,
        1,
    )
    nprobe: int | None = _option(
        None, "Index lists searched for each token. Default: the store's.", 1, 2048
    )
    nbest: int = _option(1, "Translations returned for each line, at most the beam.", 1, 256)
    length_penalty: float = _option(
        1.0, "Hypotheses are ranked by log-probability / length ** this; 0 keeps the sum.", -10, 10
    )
    unk_penalty: float = _option(0.0, "Subtracted from the unknown token's log-probability.", -1e4)
    min_length: int = _option(1, "Fewest tokens in a translation.", 0, 4096)
    max_length: int | None = _option(
        None, "Most tokens in a translation. Default: 3 times the source's, plus 20.", 0, 4096
    )
    no_repeat_ngram: int = _option(0, "No run of this many tokens occurs twice; 0 is off.", 0, 4096)
    temperature: float = _option(1.0, "Divides the model's logits.", 1e-6, 1e6)
    sampling: bool = _option(False, "Draw `beam` samples instead of searching.")
    top_k: int = _option(0, "Sample among this many likeliest tokens; 0 is all.", 0, 2**31 - 1)
    top_p: float = _option(
        0.0, "Sample among the fewest tokens that reach this probability; 0 is off.", 0, 1
    )
    seed: int = _option(1, "Seed for sampling.", 0, 2**63 - 1)
    diverse_groups: int = _option(1, "Groups of a diverse beam search; divides the beam.", 1, 256)
    diverse_strength: float = _option(0.5, "Penalty for a token that an earlier group chose.", 0)
    diversity_rate: float = _option(
        0.0, "Penalty for each rank among a hypothesis's children.", 0, 1e4
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None and option.default is None:
                continue
            kind = value_type(option)
            if not isinstance(value, {bool: bool, int: Integral, float: Real}[kind]):
                raise InputError(f"{option.name}: expected {kind.__name__}, got {value!r}.")
            low, high = option.metadata["low"], option.metadata["high"]
            if not low <= value <= high:
                raise InputError(f"{option.name}: expected {low:g} to {high:g}, got {value}.")
        if self.nbest > self.beam:
            raise InputError(f"nbest ({self.nbest}) cannot exceed beam ({self.beam}).")
        if self.beam % self.diverse_groups:
            raise InputError(
                f"diverse_groups ({self.diverse_groups}) must divide beam ({self.beam})."
            )
        if self.max_length is not None and self.min_length > self.max_length:
            raise InputError(
                f"min_length ({self.min_length}) cannot exceed max_length ({self.max_length})."
            )
        if (self.top_k or self.top_p) and not self.sampling:
            raise InputError("top_k and top_p apply only with sampling.")
        if self.sampling + (self.diverse_groups > 1) + (self.diversity_rate > 0) > 1:
            raise InputError("Choose one of sampling, diverse_groups and diversity_rate.")

    @property
    def takes_shortcuts(self) -> bool:
        """Whether only the best translation matters, so that the search may skip the rest."""
        varied = self.sampling or self.diverse_groups > 1 or self.diversity_rate > 0
        return not (self.exact or varied or self.nbest > 1)
