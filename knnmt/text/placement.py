"""Finds the place in a translation that corresponds to a place in its source."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from knnmt.models.spec import Floats

# For sentence i: the translation's pieces, and their attention [pieces, source tokens].
Align = Callable[[int], tuple[Sequence[str], "Floats"]]
_WORD_END = re.compile(r"^|(?<=\S)(?=\s)|(?<=[^.!?:])(?=[.!?:]*+$)")


def locate_by_length(source: str, translation: str, start: int, end: int) -> int:
    share = start / max(1, len(source) - (end - start))
    places = (match.start() for match in _WORD_END.finditer(translation))
    return min(places, key=lambda at: abs(at - share * len(translation)))
