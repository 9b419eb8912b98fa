"""Shows the model a sentence with stand-ins for its codes, and puts the codes into its translation."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from knnmt.text.codes import (
    CODE,
    SENTINEL,
    SENTINELS,
    STAND_IN,
    SYMBOL,
    WORD,
    Code,
    has_codes,
    is_unnumbered,
    stand_in,
)

# Codes with next to nothing between them share a stand-in: "%dx%d", "<b>%s</b>", "%dpx".
_RUN = re.compile(
    rf"(?P<run>[{SENTINELS}](?:(?:[^\s\w{SENTINELS}]{{0,2}}|[a-z_]|(?<={WORD}) (?={WORD}))"
    rf"[{SENTINELS}])*+(?:(?<![\ufdd2-\ufdd4])[a-z]{{1,2}}\b)?)|\s{{2,}}+|[^\S ]"
)
_STAND_IN = re.compile(STAND_IN)
_QUOTED = re.compile(rf"""["'„“‚‘«»›‹]\s?({STAND_IN})\s?["'“”‘’«»›‹]""")


class Mark(NamedTuple):
    """Something that was taken out of a sentence and must go into its translation."""

    text: str
    start: int  # where the masked sentence has its stand-in, or the space that it became
    end: int
    kinds: str = ""  # its codes' sentinels; none for white space
    tags: tuple[tuple[int, int], ...] = ()  # the index and the partner's, for each tag
    padded_left: bool = False  # the space beside the stand-in is ours
    padded_right: bool = False


class Masked(NamedTuple):
    text: str
    marks: Sequence[Mark] = ()  # mark i has stand-in i
    spaces: Sequence[Mark] = ()  # line breaks and other white space that became a plain space


# The place in a translation for a stretch of the masked source.
Locate = Callable[[int, int], int]


def mask(skeleton: str, codes: Sequence[Code], first: int) -> Masked:
    """Masks one sentence, whose first sentinel is for `codes[first]`."""
    text, end = "", 0
    marks: list[Mark] = []
    spaces: list[Mark] = []
    for match in _RUN.finditer(skeleton):
        text += skeleton[end : match.start()]
        end = match.end()
        if not match["run"]:
            if match[0].strip(" "):
                spaces.append(Mark(match[0], len(text), len(text) + 1))
            text += " "
            continue
        kinds = "".join(SENTINEL.findall(match[0]))
        own = codes[first : first + len(kinds)]
        tags = tuple(
            (index, code.partner)
            for index, code in enumerate(own, first)
            if code.partner is not None and not first <= code.partner < first + len(own)
        )
        first += len(own)
        left, right = text[-1:].isalnum(), skeleton[end : end + 1].isalnum()
        text += " " * left
        name = stand_in(len(marks))
        original = expand(match[0], own)
        marks.append(Mark(original, len(text), len(text) + len(name), kinds, tags, left, right))
        text += name + " " * right
    return Masked(text + skeleton[end:], marks, spaces)


def expand(skeleton: str, codes: Iterable[Code]) -> str:
    texts = (code.text for code in codes)
    return SENTINEL.sub(lambda _: next(texts), skeleton)


def mask_like(target: Masked, source: Masked) -> str:
    """The text of a stored translation, with the stand-ins that its source has."""
    unused = dict(enumerate(source.marks))
    names: dict[int, str] = {}
    for index, mark in enumerate(target.marks):
        same = next((i for i, other in unused.items() if other.text == mark.text), None)
        if same is not None:
            names[index] = stand_in(same)
            del unused[same]
    text, end = "", 0
    for index, mark in enumerate(target.marks):
        name = names.get(index, "")
        if not name and not mark.kinds.strip(WORD + SYMBOL):
            name = mark.text
        elif not name and unused:  # the translator rewrote it: %2$s for %s, <Datei> for <file>
            numbered = re.match(r"%(\d+)\$", mark.text)
            same = int(numbered[1]) - 1 if numbered else -1
            same = same if same in unused else next(iter(unused))
            name = stand_in(same)
            del unused[same]
        text += target.text[end : mark.start] + name
        end = mark.end
    text += target.text[end:]
    quoting = {
        stand_in(index)
        for index, mark in enumerate(source.marks)
        if mark.text.startswith(("`", "%<", "%q"))
    }
    text = _QUOTED.sub(lambda match: match[1] if match[1] in quoting else match[0], text)
    return " ".join(text.split())


def unmask(source: Masked, translation: str, locate: Locate) -> list[str]:
    """The translation as text, code, text, ... text, with each of the source's codes once."""
    marks = source.marks
    if not marks and not source.spaces and not has_codes(translation):
        return [translation]
    slots: list[tuple[int, int, Mark | None]] = []  # what replaces each stretch of the translation
    missing = {stand_in(index): mark for index, mark in enumerate(marks)}
    strays = []
    for match in _STAND_IN.finditer(translation):
        if match[0] in missing:
            slots.append((*match.span(), missing.pop(match[0])))
        else:
            strays.append(match.span())
    blanked = _STAND_IN.sub(lambda match: " " * len(match[0]), translation)
    strays += (match.span() for match in CODE.finditer(blanked))
    for start, end in sorted(strays):  # most likely a missing code under the wrong name
        name = next((n for n in missing if missing[n].text == translation[start:end]), None)
        slots.append((start, end, missing.pop(name or next(iter(missing))) if missing else None))
    for mark in [*missing.values(), *source.spaces]:
        at = locate(mark.start, mark.end)
        at = next((end for start, end, _ in slots if start < at < end), at)
        slots.append((at, at, mark))
    slots.sort(key=lambda slot: slot[:2])
    return _fill(source.text, translation, slots, _put_in_order([slot[2] for slot in slots], marks))


def _put_in_order(placed: list[Mark | None], marks: Sequence[Mark]) -> list[Mark | None]:
    """Swaps marks until unnumbered arguments are in their order and tags nest as they did."""

    def sort(chosen: list[Mark]) -> list[Mark | None]:
        in_order = iter(chosen)
        return [next(in_order) if mark in chosen else mark for mark in placed]

    placed = sort([mark for mark in marks if is_unnumbered(mark.text)])
    if _nesting(mark for mark in placed if mark) != _nesting(marks):
        placed = sort([mark for mark in marks if mark.tags or is_unnumbered(mark.text)])
    return placed


def _nesting(marks: Iterable[Mark]) -> dict[int, tuple[int, ...]]:
    """For each tag, the tags before it that have not cancelled out. Siblings may change places."""
    stack: list[int] = []
    before = {}
    for mark in marks:
        for index, partner in mark.tags:
            before[index] = tuple(stack)
            if partner < index and stack[-1:] == [partner]:
                stack.pop()
            else:
                stack.append(index)
    return before


def _fill(
    source: str,
    translation: str,
    slots: list[tuple[int, int, Mark | None]],
    marks: list[Mark | None],
) -> list[str]:
    parts, done = [""], 0
    strip_next = pad_next = False
    for (start, end, _), mark in zip([*slots, (len(translation), 0, None)], [*marks, None]):
        between = translation[done:start]
        done = max(done, end)
        if strip_next:
            between = between.lstrip(" ")
        elif pad_next and between[:1].isalnum():
            between = " " + between
        parts[-1] += between
        if mark is None:
            strip_next, pad_next = parts[-1].endswith(" ") or parts == [""], False
            continue
        space = not mark.kinds
        if mark.padded_left or space:
            parts[-1] = parts[-1].rstrip(" ")
        elif start == end and parts != [""] and not parts[-1].endswith(" "):
            parts[-1] += " "
        strip_next, pad_next = mark.padded_right or space, start == end
        parts += mark.text, ""
    parts[-1] = parts[-1].rstrip(" ")
    return parts
