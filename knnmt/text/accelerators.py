"""Takes a menu accelerator (_Save, &File, Sa~ve) out of its word, and puts it into a translation."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

MARKERS = "_&~"
_MARKED_WORD = re.compile(r"(?<![\w&~/.=])([^\W\d_]*+)([_&~])([^\W\d_]++)(?![\w&~/=(]|\.\w)")
_APPENDED = re.compile(r"\s?\(([_&~])([A-Za-z\d])\)")  # as Chinese and Japanese menus have it
_LONGEST_LABEL = 200  # characters


class Accelerator(NamedTuple):
    marker: str
    key: str
    word: str  # without the marker
    offset: int  # of the key in the word


def take_accelerator(text: str, is_word: Callable[[str], bool]) -> tuple[str, Accelerator | None]:
    """`text` without its accelerator, if it has one. `is_word` knows the language's common words."""
    if len(text) > _LONGEST_LABEL:
        return text, None
    if appended := _APPENDED.search(text):
        marker, key = appended.groups()
        return text[: appended.start()] + text[appended.end() :], Accelerator(marker, key, "", 0)
    marked = [match for match in _MARKED_WORD.finditer(text) if _is_accelerator(match, is_word)]
    if len(marked) != 1:
        return text, None
    before, marker, after = marked[0].groups()
    at = marked[0].start(2)
    return text[:at] + text[at + 1 :], Accelerator(marker, after[0], before + after, len(before))


def _is_accelerator(match: re.Match[str], is_word: Callable[[str], bool]) -> bool:
    before, marker, after = match.groups()
    if marker == "_" and match.string.count("_") > 1:  # identifiers, or Markdown's _emphasis_
        return False
    if not before or marker == "~":
        return True
    if not after.islower():  # R&D, MAX_SIZE, Drag&Drop
        return False
    if marker == "&":
        return before[0].isupper() or len(before) < 4 or is_word(before + after)
    if min(len(before), len(after)) >= 3 and is_word(before) and is_word(after):  # user_name
        return False
    return before[0].isupper() or is_word(before + after)


def drop_accelerator(text: str, marker: str) -> str:
    """A translation without the accelerator that its source is known to have."""
    if appended := _APPENDED.search(text):
        return text[: appended.start()] + text[appended.end() :]
    return re.sub(rf"{marker}(?=[^\W_])", "", text, count=1)


def put_accelerator(texts: list[str], accelerator: Accelerator) -> bool:
    """Marks a letter in one of `texts`, the same key where possible. False if none has a letter."""
    marker, key, word, offset = accelerator
    if word and any(re.search(rf"{marker}{key}", text, re.IGNORECASE) for text in texts):
        return True  # a store of raw text has brought its own
    same_word = rf"\b{word[:offset]}(?={word[offset:]}\b)" if word else "(?!)"
    for place in (same_word, rf"(?i)\b(?={key})", rf"(?i)(?={key})", r"(?=[A-Za-zÀ-ÖØ-öø-ԯ])"):
        for index, text in enumerate(texts):
            if found := re.search(place, text):
                texts[index] = text[: found.end()] + marker + text[found.end() :]
                return True
    for index in reversed(range(len(texts))):
        if last := re.search(r"\w(?=\W*+$)", texts[index]):
            text = texts[index]
            texts[index] = f"{text[: last.end()]}({marker}{key.upper()}){text[last.end() :]}"
            return True
    return False
