"""Takes a menu accelerator (_Save, &File, Sa~ve) out of its word and puts it in a translation."""

import re
from collections.abc import Callable
from typing import NamedTuple

from knnmt.text.codes import find_codes

_MARKER = re.compile("[_&~]")
_MARKED_WORD = re.compile(r"(?<![\w&~/.=])([^\W\d_]*+)([_&~])([^\W\d_]++\d*+)(?![\w&~/=(]|\.\w)")
_APPENDED = re.compile(r" ?\(([_&~])([A-Za-z\d])\)")  # as Chinese and Japanese menus have it
_EMPHASIS_END = re.compile(r"\S_(?!\w)")
_LONGEST_LABEL = 200  # characters

# Whether the source language has this as a common word.
IsWord = Callable[[str], bool]


class Accelerator(NamedTuple):
    marker: str
    before: str  # the two parts of its word
    after: str


def take_accelerator(text: str, is_word: IsWord) -> tuple[str, Accelerator | None]:
    """`text` without its accelerator, if it has one."""
    if len(text) > _LONGEST_LABEL or not _MARKER.search(text):
        return text, None
    if appended := _APPENDED.search(text):
        return _without(text, *appended.span()), Accelerator(appended[1], "", appended[2])
    marked = [match for match in _MARKED_WORD.finditer(text) if _is_accelerator(match, is_word)]
    if len(marked) != 1:
        return text, None
    (match,) = marked
    return _without(text, *match.span(2)), Accelerator(match[2], match[1], match[3])


def drop_accelerator(
    target: str, source: str, accelerator: Accelerator | None, is_word: IsWord
) -> str:
    """A stored translation without its accelerator. `source` has lost its own already."""
    if accelerator is None or _APPENDED.search(target):
        plain, own = take_accelerator(target, is_word)
        return target if own and own.before + own.marker + own.after in source else plain
    for match in re.finditer(rf"\b[^\W_]*+({accelerator.marker})\w++|([&~])\w++", target):
        if match[0] not in source and accelerator.marker in match[0]:
            return _without(target, *match.span(match.lastindex or 0))
    return target


def put_accelerator(texts: list[str], accelerator: Accelerator) -> list[str]:
    """Marks a letter in one of `texts`: the same key where possible, at best a word's first."""
    marker, before, after = accelerator
    key = after[0]
    same_word = rf"\b{before}(?={after}\b)"
    for place in (same_word, rf"(?i)\b(?={key})", rf"(?i)(?={key})", "(?=[A-Za-zÀ-ÖØ-öø-ԯ])"):
        for index, text in enumerate(texts):
            for found in re.finditer(place, text):
                marked = text[: found.end()] + marker + text[found.end() :]
                if not any(find_codes(marked)):  # "&Save;" would be an entity
                    return [*texts[:index], marked, *texts[index + 1 :]]
    *others, last = texts
    end = len(last.rstrip(".:?!…。：？！"))
    return [*others, f"{last[:end]}({marker}{key.upper()}){last[end:]}"]


def _is_accelerator(match: re.Match[str], is_word: IsWord) -> bool:
    before, marker, after = match.groups()
    if marker == "_" and match.string.count("_") > 1:  # beside identifiers, or Markdown's _stress_
        return not before and after.istitle() and not _EMPHASIS_END.search(match.string)
    if not before or marker == "~":
        return True
    if not after.islower() or not after.isalpha():  # R&D, MAX_SIZE, Drag&Drop, utf_x8
        return False
    two_words = min(len(before), len(after)) >= 3 and is_word(before) and is_word(after)
    if before.istitle():  # not Number_bytes
        named = marker == "_" and len(before) >= 3 and len(after) >= 4 and is_word(after)
        return not named or is_word(before + after)
    if marker == "&":
        return not two_words  # drag&drop
    return before.islower() and not two_words and is_word(before + after)  # not user_name, time_t


def _without(text: str, start: int, end: int) -> str:
    return text[:start] + text[end:]
