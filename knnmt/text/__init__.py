"""Turns any line into sentences that a model can translate, and their translations into a line."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from knnmt.errors import InputError
from knnmt.text.accelerators import (
    Accelerator,
    drop_accelerator,
    put_accelerator,
    take_accelerator,
)
from knnmt.text.codes import hide_codes, hide_lacking
from knnmt.text.line import LETTER, Line
from knnmt.text.masking import Masked
from knnmt.text.pairs import mask_like, match_sentences, quote_alike
from knnmt.text.placement import Alignment, Placer
from knnmt.text.restoring import unmask
from knnmt.text.sentences import Span, halve

if TYPE_CHECKING:
    from knnmt.models.model import Model

MAX_LINE_LENGTH = 100_000  # characters
_LONGEST_SENTENCE = 400  # UTF-8 bytes; models lose words well before their own limit
_TOKENS_PER_BYTE = 2  # at most: the byte itself, and a mark for the start of a word
_UNSPACED_LANGUAGES = ("zh", "ja", "yue")


def normalize(text: str) -> str:
    """`text` as exact matching sees it: no byte-order mark, Unix line ends, composed accents."""
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff").replace("\r\n", "\n"))


@dataclass(slots=True)
class Prepared:
    """A line taken apart. Translate its `sentences`, then `restore` it."""

    model: Model
    masked: list[Masked]
    glue: list[str]  # what stands before, between and after the sentences
    accelerator: Accelerator | None

    @property
    def sentences(self) -> list[str]:
        return [sentence.text for sentence in self.masked]

    def restore(
        self, translations: Sequence[str], align: Callable[[int], Alignment] | None = None
    ) -> str:
        """The translated line. `align(i)` is called only if sentence i has lost something."""
        parts = [self.glue[0]]  # kept as it was, translated, kept, ...
        for index, (source, text) in enumerate(zip(self.masked, translations, strict=True)):
            text = " ".join(text.split())
            aligner = partial(align, index) if align and text else None
            if self.glue[index + 1].startswith("…") and not source.text.endswith("."):
                text = text.rstrip(" .…")
            text = text or source.text  # better untranslated than missing
            placer = Placer(source.text, text, self.model.tokenizer, aligner)
            parts += *unmask(source, text, placer.locate), self.glue[index + 1]
        if self.accelerator:
            marker = self.accelerator.marker
            # A store of raw text may have brought its own.
            if "".join(parts[1::2]).count(marker) <= "".join(self.sentences).count(marker):
                parts[1::2] = put_accelerator(parts[1::2], self.accelerator)
        return "".join(parts)


class TextHandler:
    """Text handling for one model. Threads may share it."""

    version = "2"  # a store's keys depend on what `prepare_pair` gives: raise this when it changes

    def __init__(self, model: Model) -> None:
        self._model = model
        self._seen: set[str] = set()
        self._lacking: set[str] = set()

    def prepare(self, line: str) -> Prepared:
        line = _checked(line)
        text, codes = hide_codes(line)
        plain, accelerator = take_accelerator(text, self._is_word)
        whole = Line(*hide_lacking(plain, codes, self._lacks(plain)), self._model.source)
        masked: list[Masked] = []
        glue, done = [], 0
        for sentence in whole.sentences():
            for (start, end), part in self._fitted(whole, sentence):
                between = whole.verbatim(done, start)
                glue.append(self._join(masked[-1].text, between) if masked else between)
                masked.append(part)
                done = end
        if not masked:
            return Prepared(self._model, [], [line], None)
        glue.append(whole.verbatim(done, len(whole.skeleton)))
        return Prepared(self._model, masked, glue, accelerator)

    def prepare_pair(self, source: str, target: str) -> list[tuple[str, str]]:
        """The sentence pairs that a store encodes. Characters that only `target` has stay in."""
        source, source_codes = hide_codes(_checked(source))
        target, target_codes = hide_codes(quote_alike(_checked(target), source_codes))
        source, accelerator = take_accelerator(source, self._is_word)
        target = drop_accelerator(target, source, accelerator, self._is_word)
        lacking = self._lacks(source)
        sources = Line(*hide_lacking(source, source_codes, lacking), self._model.source)
        targets = Line(*hide_lacking(target, target_codes, lacking), self._model.target)
        matched = match_sentences(list(sources.sentences()), list(targets.sentences()))
        return [pair for spans in matched for pair in self._fitted_pairs(sources, targets, *spans)]

    def _fitted(self, line: Line, span: Span) -> Iterator[tuple[Span, Masked]]:
        """A sentence, in parts if it is too long for the model."""
        if span[1] - span[0] <= _LONGEST_SENTENCE:
            masked = line.masked(span)
            fits = _size(masked.text) <= _LONGEST_SENTENCE and self._fits(masked.text)
            if fits or span[1] - span[0] == 1:
                if any(map(LETTER.search, masked.between)):  # not "%dpx"
                    yield span, masked
                return
        for half in filter(None, map(line.trim, halve(line.skeleton, span))):
            yield from self._fitted(line, half)

    def _fitted_pairs(
        self, sources: Line, targets: Line, source_span: Span, target_span: Span
    ) -> Iterator[tuple[str, str]]:
        """Halves can only be matched roughly, so a pair stays whole if the model can take it."""
        longer = max(source_span[1] - source_span[0], target_span[1] - target_span[0])
        if longer <= 4 * _LONGEST_SENTENCE:
            source = sources.masked(source_span)
            target = mask_like(targets.masked(target_span), source)
            if longer == 1 or (self._fits(source.text) and self._fits_target(target)):
                yield source.text, target
                return
        source_halves = map(sources.trim, halve(sources.skeleton, source_span))
        target_halves = map(targets.trim, halve(targets.skeleton, target_span))
        for source_half, target_half in zip(source_halves, target_halves, strict=True):
            if source_half and target_half:
                yield from self._fitted_pairs(sources, targets, source_half, target_half)

    def _fits(self, source: str) -> bool:
        room = self._model.max_source_length - self._frame
        return _TOKENS_PER_BYTE * _size(source) <= room or self._count_tokens(source) <= room

    def _fits_target(self, target: str) -> bool:
        limit = self._model.max_target_length
        if _TOKENS_PER_BYTE * _size(target) + len(self._model.tokens.forced) < limit:
            return True
        return len(self._model.tokenizer.encode_targets([target])[0]) <= limit

    def _join(self, sentence: str, between: str) -> str:
        """Chinese and Japanese put no space between sentences, and other languages need one."""
        if self._model.target.startswith(_UNSPACED_LANGUAGES):
            return "" if between == " " else between
        return between or ("" if sentence[-1].isascii() else " ")

    def _lacks(self, text: str) -> Set[str]:
        if not self._seen.issuperset(text):
            new = set(text) - self._seen
            self._lacking |= {c for c in new if not c.isspace() and self._model.tokenizer.lacks(c)}
            self._seen |= new  # second, so that another thread never takes one for present
        return self._lacking.intersection(text)

    @cached_property
    def _frame(self) -> int:
        """The tokens around every source: a task prefix, a language, eos."""
        return len(self._model.tokenizer.encode_sources([""])[0])

    def _count_tokens(self, text: str) -> int:
        return len(self._model.tokenizer.encode_sources([text])[0]) - self._frame

    def _is_word(self, word: str) -> bool:
        return self._count_tokens(word) == 1


def _checked(line: str) -> str:
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(
            f"The line that begins {line[:40]!r} has {len(line):,} characters, and the limit is "
            f"{MAX_LINE_LENGTH:,}. Give each paragraph a line of its own."
        )
    return line.removeprefix("\ufeff")


def _size(text: str) -> int:
    return len(text.encode())
