"""Finds a place in a translation for a line break, or for a code that the model dropped."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from operator import eq
from typing import TYPE_CHECKING

from knnmt.text.masking import Mark

if TYPE_CHECKING:
    from knnmt.models.model import Tokenizer
    from knnmt.models.spec import Floats

# A translation's pieces, and their attention [pieces, source tokens].
Alignment = tuple[Sequence[str], "Floats"]
_WORD_END = re.compile(r"(?<=[^\s.!?:,;])(?=[.!?:,;]*+(?: |$))|(?<=\S)(?= )|(?<=[\u3000-\u9fff])")
_SPACE = re.compile(r" |(?<=[\u3000-\u9fff])(?=.)")
_LENGTH_WEIGHT = 4  # pieces of attention that a whole sentence of distance outweighs; measured


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


class Placer:
    def __init__(
        self,
        source: str,
        translation: str,
        tokenizer: Tokenizer,
        align: Callable[[], Alignment] | None,
    ) -> None:
        self._source, self._translation = source, translation
        self._tokenizer, self._align = tokenizer, align

    def locate(self, mark: Mark) -> int:
        """The gap between words that best parts what came before `mark` from what came after."""
        text, end = self._translation, mark.start + len(mark.name)
        if mark.start == 0:
            return 0
        if end == len(self._source):
            return len(text)
        gaps = [gap.start() for gap in (_WORD_END if mark.kinds else _SPACE).finditer(text)]
        gaps = gaps or [len(text)]
        share = mark.start / (len(self._source) - len(mark.name))
        scores = [-_LENGTH_WEIGHT * abs(gap / len(text) - share) for gap in gaps]
        # A wrapped line should keep its length, whatever the words.
        if self._align and (mark.kinds or mark.text.splitlines() == [mark.text]):
            starts, attention = self._alignment
            before = attention[:, self._token(0) : self._token(mark.start)].sum(axis=1)
            after = attention[:, self._token(end) : self._token(len(self._source))].sum(axis=1)
            gains = [0.0, *accumulate((before - after) / (before + after + 0.1))]
            scores = [s + gains[bisect_left(starts, g)] for s, g in zip(scores, gaps, strict=True)]
        return max(zip(scores, gaps, strict=True))[1]

    @cached_property
    def _alignment(self) -> tuple[list[int], Floats]:
        """Where each piece starts in the translation, and its attention."""
        assert self._align
        pieces, attention = self._align()
        spelled = "".join(pieces)
        indent = len(spelled) - len(spelled.lstrip())
        return list(accumulate(map(len, pieces), initial=-indent))[:-1], attention

    def _token(self, position: int) -> int:
        """How many source tokens, a task prefix included, come before this character."""
        start, whole = self._tokenizer.encode_sources(
            [self._source[:position], self._source + " ."]
        )
        return common_prefix_length(start, whole)
