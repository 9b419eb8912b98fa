"""Turns any line into sentences that a model can translate, and their translations into a line."""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from knnmt.errors import InputError
from knnmt.text.accelerators import (
    Accelerator,
    drop_accelerator,
    put_accelerator,
    take_accelerator,
)
from knnmt.text.codes import BREAK, CLOSE, OPEN, SENTINEL, SYMBOL, Code, scan
from knnmt.text.masking import Masked, expand, mask, mask_like, unmask
from knnmt.text.placement import Align, locate_by_length
from knnmt.text.sentences import Span, split_sentences, split_to_fit

if TYPE_CHECKING:
    from knnmt.models.model import Model

MAX_LINE_LENGTH = 100_000  # characters
_LONGEST_SENTENCE = 400  # UTF-8 bytes
_LETTER = re.compile(r"[^\W\d_]")
_EDGE = SYMBOL + BREAK + OPEN + CLOSE


def normalize(text: str) -> str:
    """`text` as exact matching compares it: no byte-order mark, Unix line ends, composed accents."""
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff").replace("\r\n", "\n"))


@dataclass(slots=True)
class Prepared:
    _masked: list[Masked]
    _glue: list[str]
    _accelerator: Accelerator | None

    @property
    def sentences(self) -> list[str]:
        return [sentence.text for sentence in self._masked]

    def restore(self, translations: Sequence[str], align: Align | None = None) -> str:
        parts = [self._glue[0]]
        for source, text, glue in zip(self._masked, translations, self._glue[1:], strict=True):
            text = " ".join(text.split()) or source.text
            parts += *unmask(source, text, partial(locate_by_length, source.text, text)), glue
        if self._accelerator:
            texts = parts[1::2]
            put_accelerator(texts, self._accelerator)
            parts[1::2] = texts
        return "".join(parts)


class TextHandler:
    version = "1"

    def __init__(self, model: Model) -> None:
        self._model = model
        self._seen: set[str] = set()
        self._lacking: set[str] = set()

    def prepare(self, line: str) -> Prepared:
        return self._prepare(line, self._model.source, self._find_lacking(line))

    def prepare_pair(self, source: str, target: str) -> list[tuple[str, str]]:
        sources = self.prepare(source)
        if sources._accelerator:
            target = drop_accelerator(target, sources._accelerator.marker)
        targets = self._prepare(target, self._model.target, self._find_lacking(source))
        if len(sources._masked) != len(targets._masked):
            return [(normalize(source), normalize(target))]
        return [
            (s.text, mask_like(t, s)) for s, t in zip(sources._masked, targets._masked, strict=True)
        ]

    def _find_lacking(self, line: str) -> Set[str]:
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(
                f"A line has {len(line):,} characters; the limit is {MAX_LINE_LENGTH:,}. "
                "Give each paragraph a line of its own."
            )
        characters = set(unicodedata.normalize("NFC", line))
        if new := characters - self._seen:
            self._lacking |= {c for c in new if not c.isspace() and self._model.tokenizer.lacks(c)}
            self._seen |= new
        return characters & self._lacking

    def _count_tokens(self, text: str) -> int:
        return len(self._model.tokenizer.encode_sources([text])[0])

    def _is_word(self, word: str) -> bool:
        return self._count_tokens(word) <= self._count_tokens("") + 1

    def _prepare(self, line: str, language: str, lacking: Set[str]) -> Prepared:
        line, accelerator = take_accelerator(line.removeprefix("\ufeff"), self._is_word)
        skeleton, codes = scan(line, lacking)
        places = [match.start() for match in SENTINEL.finditer(skeleton)]

        def masked(span: Span) -> Masked:
            return mask(skeleton[span[0] : span[1]], codes, bisect_left(places, span[0]))

        def fits(span: Span) -> bool:
            if len(skeleton[span[0] : span[1]].encode(errors="replace")) > _LONGEST_SENTENCE:
                return False
            return self._count_tokens(masked(span).text) <= self._model.max_source_length

        def verbatim(start: int, end: int) -> str:
            own: list[Code] = codes[bisect_left(places, start) : bisect_left(places, end)]
            return expand(skeleton[start:end], own)

        sentences, glue, done = [], [], 0
        for sentence in split_sentences(skeleton, language):
            for start, end in split_to_fit(skeleton, sentence, fits):
                if not _LETTER.search(skeleton, start, end):
                    continue
                while skeleton[start].isspace() or skeleton[start] in _EDGE:
                    start += 1
                while skeleton[end - 1].isspace() or skeleton[end - 1] in _EDGE:
                    end -= 1
                glue.append(verbatim(done, start))
                sentences.append(masked((start, end)))
                done = end
        return Prepared(sentences, [*glue, verbatim(done, len(skeleton))], accelerator)
