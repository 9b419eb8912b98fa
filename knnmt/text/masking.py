"""Shows the model a sentence with stand-ins for its codes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from knnmt.text.codes import (
    CLOSE,
    OPEN,
    SENTINEL,
    SENTINELS,
    VALUE,
    WORD,
    Code,
    expand,
    stand_in,
)

# Codes with next to nothing between them share a stand-in: "%dx%d", "<b>%s</b>", "%dpx".
_RUN = re.compile(
    rf"(?P<run>[{SENTINELS}](?:(?:[^\s\w{SENTINELS}]{{0,2}}|[a-z_]|(?<={WORD}) (?={WORD}))"
    rf"[{SENTINELS}])*+(?:(?<={VALUE})[a-z]{{1,2}}\b)?)|\s{{2,}}+|[^\S ]"
)
_ANYTHING_TO_MASK = re.compile(rf"[{SENTINELS}]|[^\S ]|  ")
# Around words, these disturb a translation less than two names do.
BRACKETS = "[", "]"


class Mark(NamedTuple):
    """Something that was taken out of a sentence and must go into its translation."""

    text: str
    kinds: str = ""  # its codes' sentinels; none for white space
    name: str = " "  # what the model sees
    start: int = 0  # where it sees that
    tags: tuple[tuple[int, int], ...] = ()  # each paired tag's index and its partner's
    joins_left: bool = False  # it touches a word, so a space on that side is none of the user's
    joins_right: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether it neither opens nor closes anything for the words around it."""
        return self.kinds.count(OPEN) == self.kinds.count(CLOSE)


class Masked(NamedTuple):
    text: str
    marks: Sequence[Mark] = ()
    between: Sequence[str] = ()  # the text before, between and after the marks


def mask(skeleton: str, codes: Sequence[Code], first: int) -> Masked:
    """Masks one sentence, whose first sentinel is for `codes[first]`."""
    if not _ANYTHING_TO_MASK.search(skeleton):
        return Masked(skeleton, (), (skeleton,))
    between, marks, end = [""], [], 0
    for match in _RUN.finditer(skeleton):
        between[-1] += skeleton[end : match.start()]
        end = match.end()
        if not match[0].strip(" "):
            between[-1] += " "
            continue
        kinds = "".join(SENTINEL.findall(match[0]))
        own = codes[first : first + len(kinds)]
        tags = tuple(
            (index, code.partner)
            for index, code in enumerate(own, first)
            if code.partner is not None
        )
        first += len(own)
        before, after = between[-1][-1:], skeleton[end : end + 1]
        left = before.isalnum() or (kinds.startswith(CLOSE) and before.strip() != "")
        right = after.isalnum() or (kinds.endswith(OPEN) and after.strip() != "")
        marks.append(Mark(expand(match[0], own), kinds, " ", 0, tags, left, right))
        between.append("")
    between[-1] += skeleton[end:]
    return render(between, marks, _choose_names(marks, skeleton))


def _choose_names(marks: Sequence[Mark], skeleton: str) -> list[str]:
    names = {index: " " for index, mark in enumerate(marks) if not mark.kinds}
    if not any(bracket in skeleton for bracket in BRACKETS):
        lone = {m.tags[0]: i for i, m in enumerate(marks) if m.kinds in (OPEN, CLOSE)}
        for (index, partner), place in lone.items():
            if (partner, index) in lone:
                names[place], names[lone[partner, index]] = BRACKETS
                break
    numbers = iter(range(len(marks)))
    return [names.get(index) or stand_in(next(numbers)) for index in range(len(marks))]


def render(between: Sequence[str], marks: Sequence[Mark], names: Sequence[str]) -> Masked:
    """The sentence with these names for its marks, each kept apart from a word that it touches."""
    text, named = between[0], []
    for mark, name, after in zip(marks, names, between[1:], strict=True):
        apart = name[:1].isalnum() and name != mark.text
        text += " " * (apart and text[-1:].isalnum())
        named.append(mark._replace(name=name, start=len(text)))
        text += name + " " * (apart and after[:1].isalnum()) + after
    return Masked(text, named, between)
