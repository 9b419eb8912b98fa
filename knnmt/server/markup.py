"""Cuts a request's text into segments to translate, and what stays as it is between them."""

import html
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

from knnmt.text import MAX_LINE_LENGTH
from knnmt.text.codes import find_codes

_LINE_BREAK = re.compile(r"(\r\n|\n|\r)")
# As in a browser, whatever is left open runs to the end. So no match fails, and time is linear.
_MARKUP = re.compile(
    r"""<!--.*?(?:-->|\Z)
      | <(?P<raw>script|style|textarea)(?=[\s/>]).*?(?:</(?P=raw)\s*>|\Z)
      | <(?:(?P<end>/)?(?P<name>[a-z][^\s/>]*+)|[!?])
        (?:=\s*+"[^"]*+"?|=\s*+'[^']*+'?|[^>])*+(?:>|\Z)""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
_BLOCK = re.compile(
    "address|article|aside|blockquote|body|br|button|caption|d[dlt]|details|div|fieldset|figcaption"
    "|figure|footer|form|h[1-6r]|head|header|html|label|legend|li|link|main|meta|nav|[ou]l|option"
    "|p|pre|section|select|summary|t[dhr]|table|tbody|tfoot|thead|title"
)
_VOID = re.compile("area|base|br|col|embed|hr|img|input|link|meta|source|track|wbr")
_NOT_TO_TRANSLATE = re.compile(r"""\stranslate\s*+=\s*+["']?no\b|["'\s=]notranslate\b""", re.I)
# Decoded, these would read as markup.
_KEPT_ENTITY = re.compile(r"(&(?:lt|gt|\#0*6[02]|\#x0*3[ce]|amp(?=;\#?\w+;));)", re.I)
_ENDLESS_NUMBER = re.compile(r"&#\d{100,}+;?")  # no character, and too long for Python's int
_WHITE = " \t\r\n\f"


@dataclass(frozen=True)
class Segment:
    text: str
    markup: dict[str, str] | None = None  # for HTML: as shown in `text` -> as given

    def restore(self, translation: str) -> str:
        """In HTML, only the source's own markup stays markup: a stored text cannot add any."""
        if self.markup is None:
            return translation
        parts: list[str] = []
        done = 0
        for code in find_codes(translation):
            if code[0] in self.markup:
                parts += html.escape(translation[done : code.start()], False), self.markup[code[0]]
                done = code.end()
        return "".join([*parts, html.escape(translation[done:], False)])


Part = str | Segment


def cut_text(text: str, are_stored: Callable[[list[str]], list[bool]]) -> list[Part]:
    """The text whole, so that wrapped sentences stay whole, but for lines that are stored."""
    pieces = _LINE_BREAK.split(text)
    if len(pieces) == 1:
        return [Segment(text)]
    is_whole_stored, *stored = are_stored([text, *pieces[::2]])
    if is_whole_stored:
        return [Segment(text)]
    alone = [True] * len(stored) if len(text) > MAX_LINE_LENGTH else stored
    parts: list[Part] = []
    start = 0
    for line in range(1, len(alone)):
        if alone[line - 1] or alone[line]:
            parts += Segment("".join(pieces[start : 2 * line - 1])), pieces[2 * line - 1]
            start = 2 * line
    return [*parts, Segment("".join(pieces[start:]))]


def cut_html(text: str) -> Iterator[Part]:
    """A segment for each run of text and inline tags."""
    for is_block, group in groupby(_tokens(text), key=lambda token: token[0] == "block"):
        tokens = list(group)
        given = "".join(piece for _, piece in tokens)
        if is_block or not any(kind == "text" and piece.strip() for kind, piece in tokens):
            yield given
            continue
        shown: list[str] = []
        markup: dict[str, str] = {}
        for number, (kind, piece) in enumerate(tokens):
            if kind == "text":
                for place, part in enumerate(
                    _KEPT_ENTITY.split(_ENDLESS_NUMBER.sub("\ufffd", piece))
                ):
                    shown.append(part if place % 2 else html.unescape(part))
                    markup |= {part: part} if place % 2 else {}
            else:
                is_known = [code[0] for code in find_codes(piece)] == [piece] and "\n" not in piece
                shown.append(piece if is_known else f'<x id="kept-{number}"/>')
                markup[shown[-1]] = piece
        yield given[: len(given) - len(given.lstrip(_WHITE))]
        yield Segment(re.sub(f"[{_WHITE}]+", " ", "".join(shown)).strip(" "), markup)
        yield given[len(given.rstrip(_WHITE)) :]


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    """Pieces of kind text, inline or block. An element that is not translated is one piece."""
    done, tags = 0, _MARKUP.finditer(text)
    for tag in tags:
        yield "text", text[done : tag.start()]
        name, done = (tag["name"] or "").lower(), tag.end()
        opens = name and not (tag["end"] or tag[0].endswith("/>") or _VOID.fullmatch(name))
        if opens and (name in ("code", "pre") or _NOT_TO_TRANSLATE.search(tag[0])):
            done = _end_of_element(name, tags) or len(text)
        is_block = tag["raw"] or _BLOCK.fullmatch(name)
        yield "block" if is_block else "inline", text[tag.start() : done]
    yield "text", text[done:]


def _end_of_element(name: str, tags: Iterator[re.Match[str]]) -> int | None:
    depth = 1
    for tag in tags:
        if (tag["name"] or "").lower() == name:
            depth += -1 if tag["end"] else 1
            if not depth:
                return tag.end()
    return None
