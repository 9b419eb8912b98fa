"""Inline codes as text, the same for TMX and both XLIFFs, and back again.

A pair of codes around text is <g id="1">...</g>, any other code is <x id="2"/>. They are numbered
in the source's order, so the text depends neither on the format nor on the tool's own ids.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, count
from operator import attrgetter
from typing import Literal

from knnmt.corpus.xml import Element

TAG = re.compile(r'<g id="(\d{1,9})">|<x id="(\d{1,9})"/>|</g>')


@dataclass
class Code:
    role: Literal["open", "close", "lone"]
    element: Element  # the same for both ends where it contains the text between them
    link: str  # joins an opening code to its closing one
    identity: str  # joins a code in the target to its like in the source
    number: int = 0
    is_container: bool = False  # <g>text</g>, as against <bx/>text<ex/>


Piece = str | Code


def contents(parent: Element, inner: Callable[[Element], Iterable[Piece]]) -> Iterator[Piece]:
    """The text of an element, with what `inner` makes of each child."""
    yield parent.text or ""
    for child in parent:
        if isinstance(child.tag, str):
            yield from inner(child)
        yield child.tail or ""


def around(element: Element, identity: str, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """An element that contains its text."""
    link = f"around {id(element)}"
    yield Code("open", element, link, identity, is_container=True)
    yield from pieces
    yield Code("close", element, link, identity, is_container=True)


class Segment:
    """A source segment. `text` is what the translator sees."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces = list(pieces)
        self._plain = "".join(piece for piece in self._pieces if isinstance(piece, str))
        # Text may itself hold something that looks like a code.
        taken = {int(tag[1] or tag[2] or 0) for tag in TAG.finditer(self._plain)}
        self._numbers = (number for number in count(1) if number not in taken)
        for code in _starts(self._pieces):
            code.number = next(self._numbers)
        self.text = _render(self._pieces)

    @property
    def has_words(self) -> bool:
        return bool(self._plain.strip())

    def target_text(self, pieces: Iterable[Piece]) -> str:
        """The text of a translation, its codes numbered as their likes in the source are."""
        pieces = list(pieces)
        unmatched = _starts(pieces)
        free = [code for code in self._codes() if code.role != "close"]
        # Tools rename codes, and translate the text inside them: what is left goes by order.
        for key in (attrgetter("role", "identity"), attrgetter("role")):
            alike = defaultdict(list)
            for code in reversed(free):
                alike[key(code)].append(code)
            for code in unmatched:
                code.number = alike[key(code)].pop().number if alike[key(code)] else 0
            unmatched = [code for code in unmatched if not code.number]
            free = sorted(chain(*alike.values()), key=attrgetter("number"))
        for code in unmatched:
            code.number = next(self._numbers)
        return _render(pieces)

    def write(self, target: Element, text: str, add_text: Callable[[Element, str], None]) -> None:
        """Fills an empty element with `text`, and with every code of the source exactly once."""
        parents = [target]
        for piece in self._parse(text):
            if isinstance(piece, str):
                add_text(parents[-1], piece)
            elif not piece.is_container:
                parents[-1].append(copy := deepcopy(piece.element))
                copy.tail = None
            elif piece.role == "open":
                copy = target.makeelement(piece.element.tag, piece.element.attrib)
                parents[-1].append(copy)
                parents.append(copy)
            else:
                parents.pop()

    def _codes(self) -> list[Code]:
        return [piece for piece in self._pieces if isinstance(piece, Code)]

    def _parse(self, text: str) -> list[Piece]:
        """A stored translation may have other codes than this source: it gets the source's."""
        unused = {(code.role, code.number): code for code in self._codes()}
        literal = {tag[0] for tag in TAG.finditer(self._plain)}
        pieces: list[Piece] = []
        closers: list[Piece] = []
        at = 0
        for tag in TAG.finditer(text):
            pieces.append(text[at : tag.start()])
            at, number = tag.end(), int(tag[1] or tag[2] or 0)
            if not number and closers:
                pieces.append(closers.pop())
                continue
            code = unused.pop(("open" if tag[1] else "lone", number), None)
            pieces.append(code or (tag[0] if tag[0] in literal else ""))
            if tag[1] and code:
                closers.append(unused.pop(("close", number)))
            elif tag[1]:
                closers.append("</g>" if tag[0] in literal and "</g>" in literal else "")
        return _in_working_order(
            [*pieces, text[at:], *reversed(closers), *unused.values()], self._codes()
        )


def _in_working_order(pieces: list[Piece], codes: Sequence[Code]) -> list[Piece]:
    """Overlapping pairs travel as lone codes, yet each must still start before it ends."""
    places = {id(piece): at for at, piece in enumerate(pieces)}
    starts: dict[str, int] = {}
    for code in codes:
        if code.role == "lone" and code.link:
            start, end = starts.setdefault(code.link, places[id(code)]), places[id(code)]
            if end < start:
                pieces[start], pieces[end] = pieces[end], pieces[start]
    return pieces


def _starts(pieces: Sequence[Piece]) -> list[Code]:
    """The codes that need a number: all but the ends of pairs."""
    codes = [piece for piece in pieces if isinstance(piece, Code)]
    _demote_unpaired(codes)
    return [code for code in codes if code.role != "close"]


def _render(pieces: Sequence[Piece]) -> str:
    text: list[str] = []
    opened: list[int] = []
    for piece in pieces:
        if isinstance(piece, str):
            text.append(piece)
        elif piece.role == "lone":
            text.append(f'<x id="{piece.number}"/>')
        elif piece.role == "open":
            opened.append(piece.number)
            text.append(f'<g id="{piece.number}">')
        else:
            piece.number = opened.pop()
            text.append("</g>")
    return "".join(text)


def _demote_unpaired(codes: Sequence[Code]) -> None:
    """A code whose partner is in another segment, or crosses another pair, stands alone."""
    opened: list[Code] = []
    for code in codes:
        if code.role == "open":
            opened.append(code)
        elif code.role == "close":
            depth = len(opened) - 1
            while depth >= 0 and opened[depth].link != code.link:
                if opened[depth].is_container:  # which is never broken up
                    depth = 0
                depth -= 1
            if depth < 0:
                code.role = "lone"
                continue
            for crossed in opened[depth + 1 :]:
                crossed.role = "lone"
            del opened[depth:]
    for code in opened:
        code.role = "lone"
