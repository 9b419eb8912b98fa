"""A line of text as sentences to translate and what stands between them."""

import re
from bisect import bisect_left
from collections.abc import Iterator

from knnmt.text.codes import BREAK, CLOSE, OPEN, SENTINEL, SYMBOL, VALUE, Code, expand, pair_tags
from knnmt.text.masking import Masked, mask
from knnmt.text.sentences import Span, split_sentences

LETTER = re.compile(r"[^\W\d_]")
_EDGE = SYMBOL + BREAK + OPEN + CLOSE
# A code that touches the sentence, as in "%sError" or "Done.%s", is no part of its grammar.
_TOUCHING_START = re.compile(rf"[{VALUE}{_EDGE}]++(?=[^\W\d_]{{3}})")
_STOPS = ".!?。！？"


class Line:
    def __init__(self, text: str, codes: list[Code], language: str) -> None:
        """`text` and `codes` are as `hide_codes` and `hide_lacking` give them."""
        self.skeleton, self._codes = pair_tags(text, codes) if codes else (text, codes)
        self._places = [match.start() for match in SENTINEL.finditer(text)] if codes else []
        self._language = language

    def sentences(self) -> Iterator[Span]:
        for span in split_sentences(self.skeleton, self._language):
            if trimmed := self.trim(span):
                yield trimmed

    def trim(self, span: Span) -> Span | None:
        """`span` without what can stay at its edges; None if it has nothing to translate."""
        text, (start, end) = self.skeleton, span
        if not LETTER.search(text, start, end):
            return None
        while text[start].isspace() or text[start] in _EDGE:
            start += 1
        while text[end - 1].isspace() or text[end - 1] in _EDGE:
            end -= 1
        if not self._codes:
            return start, end
        if touching := _TOUCHING_START.match(text, start, end):
            start = touching.end()
        if (bare := text[start:end].rstrip(VALUE + _EDGE))[-1] in _STOPS:
            end = start + len(bare)
        # A tag whose partner is among the words has to move with them.
        first, last = self._count(start), self._count(end)
        for code in self._codes[first:last]:
            if code.partner is not None and span[0] <= (at := self._places[code.partner]) < span[1]:
                start, end = min(start, at), max(end, at + 1)
        return start, end

    def masked(self, span: Span) -> Masked:
        return mask(self.skeleton[span[0] : span[1]], self._codes, self._count(span[0]))

    def verbatim(self, start: int, end: int) -> str:
        codes = self._codes[self._count(start) : self._count(end)]
        return expand(self.skeleton[start:end], codes) if codes else self.skeleton[start:end]

    def _count(self, position: int) -> int:
        """How many codes come before `position`."""
        return bisect_left(self._places, position)
