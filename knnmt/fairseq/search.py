"""fairseq's search strategies. Here they only name settings: the native search does the work."""

from dataclasses import dataclass
from typing import Any

from knnmt.errors import InputError


@dataclass
class BeamSearch:
    tgt_dict: Any


@dataclass
class Sampling:
    tgt_dict: Any
    sampling_topk: int = -1
    sampling_topp: float = -1.0


class DiverseBeamSearch:
    def __init__(self, tgt_dict: Any, num_groups: int, diversity_strength: float) -> None:
        self.num_groups = num_groups
        self.diversity_strength = -diversity_strength  # as fairseq's class keeps it


@dataclass
class DiverseSiblingsSearch:
    tgt_dict: Any
    diversity_rate: float


@dataclass
class LengthConstrainedBeamSearch:
    tgt_dict: Any
    min_len_a: float
    min_len_b: int
    max_len_a: float
    max_len_b: int


def strategy_settings(strategy: Any) -> dict[str, Any]:
    """The flags that mean the same as one of these classes, or as fairseq's of the same name."""
    kind = type(strategy)
    stock = kind.__module__ in (__name__, "fairseq.search")
    match kind.__name__ if stock else None:
        case _ if strategy is None:
            return {}
        case "BeamSearch":
            return {}
        case "Sampling":
            limits = {name: getattr(strategy, name) for name in ("sampling_topk", "sampling_topp")}
            return {"sampling": True, **limits}
        case "DiverseBeamSearch":
            return {
                "diverse_beam_groups": strategy.num_groups,
                "diverse_beam_strength": -strategy.diversity_strength,
            }
        case "DiverseSiblingsSearch":
            return {"diversity_rate": strategy.diversity_rate}
        case "LengthConstrainedBeamSearch":
            bounds = strategy.min_len_a, strategy.min_len_b, strategy.max_len_a, strategy.max_len_b
            if bounds != (1, 0, 1, 0):
                raise InputError("LengthConstrainedBeamSearch is supported only with 1, 0, 1, 0.")
            return {"match_source_len": True}
    raise InputError(
        f"The search strategy {kind.__name__} is not supported. "
        "Use one of those in knnmt.fairseq.search."
    )
