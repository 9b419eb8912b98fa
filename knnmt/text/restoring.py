"""Puts a sentence's codes into its translation, whatever the model made of their stand-ins."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from knnmt.text.codes import CLOSE, OPEN, STAND_IN, WORD, find_codes, is_unnumbered
from knnmt.text.masking import BRACKETS, Mark, Masked

_STAND_IN = re.compile(STAND_IN)
_STAND_IN_OR_BRACKET = re.compile(rf"{STAND_IN}|[\[\]]")


class _Slot(NamedTuple):
    """A stretch of the translation, perhaps empty, and what replaces it."""

    start: int
    end: int
    mark: Mark | None


def unmask(source: Masked, translation: str, locate: Callable[[Mark], int]) -> list[str]:
    """The translation as text, code, text, ... text: each of the source's codes once, no other.

    `locate` finds a place in the translation for a mark whose stand-in is not there.
    """
    missing = {mark.name: mark for mark in source.marks if mark.kinds}
    names = _STAND_IN_OR_BRACKET if BRACKETS[0] in missing else _STAND_IN
    slots: list[_Slot] = []
    strays = []
    for match in names.finditer(translation):
        if match[0] in missing:
            slots.append(_Slot(*match.span(), missing.pop(match[0])))
        else:
            strays.append(match.span())
    blanked = names.sub(lambda match: "\n" * len(match[0]), translation)
    strays += (match.span() for match in find_codes(blanked) if "\n" not in match[0])
    if not source.marks and not strays:
        return [translation]

    words = "\n".join(source.between).casefold()
    for start, end in sorted(strays):
        stray = translation[start:end]
        if stray.casefold() in words:  # "X11" for the source's "x11"
            continue
        # Most likely it is a missing code under another name, as a neighbour had it.
        likely = [mark for mark in missing.values() if mark.text == stray]
        likely += (mark for mark in missing.values() if mark.is_whole and stray not in BRACKETS)
        slots.append(_Slot(start, end, missing.pop(likely[0].name) if likely else None))
    for mark in source.marks:
        if not mark.kinds or mark.name in missing:
            slots.append(_find_slot(mark, translation, slots, locate))
    slots.sort(key=lambda slot: slot[:2])
    return _fill(translation, _put_in_order(slots, source.marks))


def _find_slot(
    mark: Mark, translation: str, taken: Sequence[_Slot], locate: Callable[[Mark], int]
) -> _Slot:
    start = translation.find(mark.text) if WORD in mark.kinds else -1  # a store can spell it
    end = start + len(mark.text)
    if start >= 0 and not any(slot.start < end and start < slot.end for slot in taken):
        return _Slot(start, end, mark)
    at = locate(mark)
    at = next((slot.end for slot in taken if slot.start < at < slot.end), at)
    return _Slot(at, at, mark)


def _put_in_order(slots: list[_Slot], marks: Sequence[Mark]) -> list[_Slot]:
    """Swaps marks until unnumbered arguments are in their order and tags nest as they did."""

    def sort(chosen: list[Mark]) -> list[_Slot]:
        in_order, members = iter(chosen), set(chosen)
        return [s._replace(mark=next(in_order)) if s.mark in members else s for s in slots]

    slots = sort([mark for mark in marks if is_unnumbered(mark.text)])
    if _nesting(slot.mark for slot in slots if slot.mark) != _nesting(marks):
        slots = sort([mark for mark in marks if mark.tags or is_unnumbered(mark.text)])
    return slots


def _nesting(marks: Iterable[Mark]) -> dict[int, int | None]:
    """For each tag, the last before it that has not cancelled out. Siblings may change places."""
    stack: list[int] = []
    before = {}
    for mark in marks:
        for index, partner in mark.tags:
            before[index] = stack[-1] if stack else None
            if partner < index and before[index] == partner:
                stack.pop()
            else:
                stack.append(index)
    return before


def _fill(translation: str, slots: Sequence[_Slot]) -> list[str]:
    parts, done = [""], 0
    last: _Slot | None = None
    for slot in [*slots, _Slot(len(translation), len(translation), None)]:
        between = translation[done : slot.start]
        done = max(done, slot.end)
        if slot.mark is None:
            parts[-1] += between
            continue
        parts[-1] = _space(parts[-1] + between, last, slot)
        parts += slot.mark.text, ""
        last = slot
    parts[-1] = _space(parts[-1], last, None)
    return parts


def _space(text: str, left: _Slot | None, right: _Slot | None) -> str:
    """`text` with the spaces that it needs towards the marks on either side, if any."""
    text = re.sub("  +", " ", text)
    before, after = left and left.mark, right and right.mark
    if left and before and left.start == left.end and text[:1].isalnum():
        text = " " + text
    if right and after and right.start == right.end and not text.endswith(" "):
        text += " " * (not after.kinds.startswith(CLOSE) or not after.joins_left)
    # Two marks that each touched a word still need a space between them.
    if before and after and before.kinds and after.kinds and text == " ":
        return "" if before.kinds.endswith(OPEN) or after.kinds.startswith(CLOSE) else text
    if not before or not before.kinds or before.joins_right:
        text = text.lstrip(" ")
    if not after or not after.kinds or after.joins_left:
        text = text.rstrip(" ")
    return text
