"""What became of the units of the files that were read."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class ReadReport:
    """Filled in while `read_pairs` is consumed; `str()` gives one line for the user."""

    pairs: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by reason, such as "fuzzy"

    def __str__(self) -> str:
        read = f"Read {self.pairs:,} pair{'' if self.pairs == 1 else 's'}"
        if not self.skipped:
            return f"{read}."
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.most_common())
        return f"{read}; skipped {self.skipped.total():,} ({reasons})."
