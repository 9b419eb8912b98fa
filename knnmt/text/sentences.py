"""Cuts a skeleton (see codes.py) into the stretches that the model translates one at a time."""

import re
from collections.abc import Iterator

from knnmt.text.codes import BREAK, CLOSE, OPEN, SYMBOL, VALUE, WORD

Span = tuple[int, int]

LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_CLOSERS = rf"""["'”“’»«)\]」』）{CLOSE}]*+"""
_BOUNDARY = re.compile(
    rf"""(?<![.!?…])(?P<stop>[.!?…]++)(?P<closers>{_CLOSERS})(?:(?=[\s{SYMBOL}])|(?<=\w[.!?])(?=[{OPEN}{VALUE}]))
       | (?P<wide>[。！？｡।؟۔]++[”’»)\]」』）{CLOSE}]*+)
       | {BREAK}
       | (?P<space>\s{{2,}}+|[\t{LINE_BREAKS}])""",
    re.VERBOSE,
)
_HINT = re.compile(rf"[.!?…。！？｡।؟۔{BREAK}].|[^\S ]|  ", re.DOTALL)  # far cheaper
_NEXT = re.compile(
    rf"""(?:[\s{SYMBOL}]++["'“„‘«»¿¡(\[{OPEN}]*+|[{OPEN}{VALUE}]++\s*+(?=[A-Z]))(.)"""
)
_NOT_IN_WORD = re.compile(r"[^\w.]")
_WRAP = re.compile(r" ?(?:\r\n|\n|\r) *")
# English, German, French, Romanian and Spanish; single letters and dotted forms go by rule.
_ABBREVIATION = re.compile(
    r"abb|abs|al|approx|apr|art|aug|ave|av|bsp|bspw|bzgl|bzw|ca|capt|cf|ch|chap|co|col|corp|dec"
    r"|dept|dez|dl|dna|dr|eg|env|eq|esp|evtl|ex|excl|feb|fig|figs|fr|ft|gen|ggf|gov|hr|ie|inc|incl"
    r"|inkl|jan|jr|jul|jun|lt|ltd|max|messrs|min|mio|misc|mlle|mme|mr|mrd|mrs|ms|mt|nov|nr|oct|okt"
    r"|pp|prof|ref|rep|resp|rev|sec|sen|sep|sept|sgt|sog|sr|sra|st|str|tel|vgl|viz|vol|vs|zzgl"
)
_ORDINALS_WITH_A_DOT = {
    "cs",
    "da",
    "de",
    "et",
    "fi",
    "hr",
    "hu",
    "nb",
    "no",
    "pl",
    "sk",
    "sl",
    "tr",
}
_CLAUSE_ENDS = tuple(map(re.compile, (r"[;:]\s|[；：]|\s[–—-]\s", r",\s|[，、]", r"\s")))


def split_sentences(skeleton: str, language: str) -> Iterator[Span]:
    """Spans that cover `skeleton`. A BREAK, or white space that lays text out, begins the next."""
    start = 0
    for match in _BOUNDARY.finditer(skeleton) if _HINT.search(skeleton) else ():
        if match["stop"] and not _ends_sentence(match, language):
            continue
        if match["space"] and _is_inside_sentence(match):
            continue
        cut = match.end() if match["stop"] or match["wide"] else match.start()
        yield start, cut
        start = cut
    yield start, len(skeleton)


def _ends_sentence(match: re.Match[str], language: str) -> bool:
    text, at = match.string, match.start()
    following = _NEXT.match(text, match.end())
    if not following:
        return False
    first = following[1]
    if not (first.isalnum() or first in VALUE + WORD):
        return False
    if match["stop"] != "." or match["closers"]:
        return not first.islower()
    word = _NOT_IN_WORD.split(text[max(0, at - 30) : at])[-1]
    if word.isdigit():
        return not first.islower() and (len(word) > 2 or language not in _ORDINALS_WITH_A_DOT)
    initials = all(len(part) <= 2 and part.isalpha() for part in word.split("."))
    if (initials and len(word) != 2) or _ABBREVIATION.fullmatch(word.lower()):
        return False
    if first.isdigit():
        return word.lower() != "no"
    return not first.islower() or (len(word) > 3 and word.islower())


def _is_inside_sentence(match: re.Match[str]) -> bool:
    """Whether white space is a slip of the hand, or only wraps a sentence that goes on."""
    text = match.string
    if match[0] == "  ":
        return True
    before, after = text[match.start() - 1 : match.start()], text[match.end() : match.end() + 1]
    if not (_WRAP.fullmatch(match[0]) and before and after.islower()):
        return False
    line = text[max(0, match.start() - 60) : match.start()].splitlines()[-1:]
    return before not in ".!?:" and " " in "".join(line).strip()  # not a list of single words


def halve(skeleton: str, span: Span) -> tuple[Span, Span]:
    """Cuts a sentence in two, at the strongest pause near its middle."""
    start, end = span
    middle, margin = (start + end) // 2, max(1, (end - start) // 5)
    for pause in _CLAUSE_ENDS:
        cuts = [match.end() for match in pause.finditer(skeleton, start + margin, end - margin)]
        if cuts:
            cut = min(cuts, key=lambda at: abs(at - middle))
            return (start, cut), (cut, end)
    return (start, middle), (middle, end)
