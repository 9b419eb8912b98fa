"""What became of the units of the files that were read or filled."""

from collections import Counter
from dataclasses import dataclass, field


def summary(verb: str, done: int, noun: str, other_verb: str, others: Counter[str]) -> str:
    line = f"{verb} {done:,} {noun}{'' if done == 1 else 's'}"
    if others:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in others.most_common())
        line += f"; {other_verb} {others.total():,} ({reasons})"
    return f"{line}."


@dataclass
class ReadReport:
    """Filled in while `read_pairs` is consumed; `str()` gives one line for the user."""

    pairs: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason, such as "fuzzy"

    def __str__(self) -> str:
        return summary("Read", self.pairs, "pair", "skipped", self.skipped)


@dataclass
class FillReport:
    """What `fill_document` did; `str()` gives one line for the user."""

    filled: int = 0
    kept: Counter[str] = field(default_factory=Counter)  # by reason, such as "locked"

    def __str__(self) -> str:
        return summary("Filled and marked for review", self.filled, "unit", "kept", self.kept)
