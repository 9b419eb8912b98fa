"""Cuts and masks a stored pair so that it looks like the sentences that will be translated."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from knnmt.text.codes import SYMBOL, WORD, Code
from knnmt.text.masking import Masked, render
from knnmt.text.sentences import Span

_SAME_PLACE = 20  # characters by which two boundaries may differ, once the lengths are scaled alike
_QUOTED_CODE = re.compile(r"`(.+)['`]|%<(.+)%>")
_QUOTED = re.compile(r"""["'„“‚‘«»›‹`]([^"'„“”‚‘’«»›‹`]{1,120}+)["'“”‘’«»›‹`]""")
_POSITIONAL = re.compile(r"%(\d{1,2})\$")


def quote_alike(target: str, source_codes: Sequence[Code]) -> str:
    """Writes `name' for »name« where the source has the former, so that both are one code."""
    quoted = filter(None, (_QUOTED_CODE.fullmatch(code.text) for code in source_codes))
    if spellings := {match[1] or match[2]: match[0] for match in quoted}:
        return _QUOTED.sub(lambda match: spellings.get(match[1].strip(), match[0]), target)
    return target


def match_sentences(
    sources: Sequence[Span], targets: Sequence[Span]
) -> Iterator[tuple[Span, Span]]:
    """One to one if the counts agree; otherwise cut only where both sides have a boundary."""
    if len(sources) == len(targets):
        yield from zip(sources, targets, strict=True)
        return
    if not sources or not targets:
        return
    source_ends = list(accumulate(end - start for start, end in sources))
    target_ends = list(accumulate(end - start for start, end in targets))
    scale = source_ends[-1] / target_ends[-1]
    first_source = first_target = i = j = 0
    while i < len(sources) - 1 and j < len(targets) - 1:
        ahead = source_ends[i] - scale * target_ends[j]
        if abs(ahead) <= min(_SAME_PLACE, source_ends[-1] / 10):
            yield (
                (sources[first_source][0], sources[i][1]),
                (targets[first_target][0], targets[j][1]),
            )
            first_source, first_target = i, j = i + 1, j + 1
        elif ahead < 0:
            i += 1
        else:
            j += 1
    yield (sources[first_source][0], sources[-1][1]), (targets[first_target][0], targets[-1][1])


def mask_like(target: Masked, source: Masked) -> str:
    """The text of a stored translation, with its source's stand-ins and no code of its own."""
    if not target.marks:
        return target.text
    codes = [mark for mark in source.marks if mark.kinds]
    unused = {mark.name: mark for mark in codes}
    names = []
    for mark in target.marks:
        name = next((name for name, other in unused.items() if other.text == mark.text), "")
        unused.pop(name, None)
        names.append(name)
    for index, mark in enumerate(target.marks):
        if names[index]:
            continue
        if not mark.kinds.strip(WORD + SYMBOL):  # the memory teaches the model to write these
            names[index] = mark.text
            continue
        # The translator rewrote it: %2$s for the second %s, <Datei> for <file>.
        position = _POSITIONAL.match(mark.text)
        likely = codes[int(position[1]) - 1 :][:1] if position else []
        alike = [other for other in codes if other.is_whole == mark.is_whole]
        names[index] = next((other.name for other in likely + alike if other.name in unused), "")
        unused.pop(names[index], None)
    return " ".join(render(target.between, target.marks, names).text.split())
