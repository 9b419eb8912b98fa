"""Finds what must not be translated: placeholders, tags, URLs and characters the model lacks.

`scan` puts one sentinel character in the place of each such code. Splitting and masking then work
on that skeleton, where no full stop inside a URL and no space inside a tag can mislead them.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Set
from typing import NamedTuple

# Unicode reserves these noncharacters for a program's own use. In a user's text they are codes.
VALUE = "\ufdd0"  # stands for words: a placeholder, a URL, a lone tag
WORD = "\ufdd1"  # a word that the model cannot spell
SYMBOL = "\ufdd2"  # other characters that it lacks
OPEN = "\ufdd3"
CLOSE = "\ufdd4"
BREAK = "\ufdd5"  # no sentence runs across it
SENTINELS = VALUE + WORD + SYMBOL + OPEN + CLOSE + BREAK
SENTINEL = re.compile(f"[{SENTINELS}]")

STAND_IN = r"X\d{1,3}(?!\d)"


def stand_in(index: int) -> str:
    """What the model sees in the place of a sentence's code number `index`."""
    return f"X{index + 1}"


# Every repetition below is bounded, or stops where the next match could start: scanning is linear.
_SIZE = r"[-+#0']{0,4}(?:\d{1,4}|\*(?:\d{1,2}\$)?)?(?:\.(?:\d{1,4}|\*(?:\d{1,2}\$)?)?)?"
_CONVERSION = r"(?:hh|ll|I64|[hlLjztw])?[diouxXeEfFgGaAcspn]"
_FORMAT = rf"(?:q[+#]{{0,2}}(?:{_CONVERSION}|\.\*s|[A-Za-z])|{_SIZE}{_CONVERSION}|[+#]?[A-Za-z@])"
_PLACEHOLDER = rf"""
    %%
  | %<(?:[^%\n]|%[^<>\n]){{0,120}}+%> | %[<>]                   # GCC's quoted code
  | %\([\w.\- ]{{1,60}}\)(?:{_FORMAT})?                         # %(name)s
  | %[A-Z][A-Z_\d]{{2,60}}+(?![a-z])%? | %[a-z_]{{3,60}}+%(?!\w)  # %PRODUCTNAME, %count%
  | %L?\d{{1,2}}(?!\d)(?!\$|{_SIZE}{_CONVERSION})               # Qt's %1
  | (?!(?<=\d)%[a-z]{{2}}(?<!%l[dux]))%(?:\d{{1,2}}\$)?{_FORMAT}  # printf, but not "50%ig"
  | %\d{{1,2}}
  | \{{\{{\{{?[^{{}}\n]{{0,200}}+\}}\}}\}}? | \{{%[^{{}}\n]{{0,200}}%\}}  # templates
  | [$%\#]?\{{(?:[^{{}}\s]|\{{\w{{0,30}}\}}){{0,100}}+\}}       # {{0}}, {{name:>{{width}}}}, ${{x}}
  | \$?\{{\ ?[$\-]?[\w.]{{1,60}}+(?:[,:][^{{}}\n]{{0,60}}+|\ )?\}}  # {{ $name }}, {{0, number}}
  | \$\([\w.]{{1,60}}\) | \$[A-Za-z_]\w{{0,60}}+\$? | \$\d(?![\d,.]?\d|\ [mb]illion)
"""
_TAG = r"""
    <(?P<native>ph|bpt|ept|it|code)(?:\s[^<>]*+)?(?<!/)>[^<]*+</(?P=native)>
  | <!--[^<]{0,500}?-->
  | </?[A-Za-z][\w:.\-]*+\s++
    (?:(?=[^<>=]*+=)(?:"[^"<]*+"|[^<>])*+|checked|controls|disabled|hidden|open|selected|/)?>
  | <[^<>\s]++>
"""
_ADDRESS = r"""
    (?:(?<![A-Za-z])[A-Za-z]{2,12}://|\bwww\.|\bmailto:)
    (?:[.,;:!?']*+(?:[^\s<>"“”„«»‘’()\[\].,;:!?'\u3000-\u303f\uff00-\uff65]
                    |\([^\s()<>]*+\)|\[[^\s\[\]<>]*+\]))++
  | (?<![\w.+\-])[\w.+\-]{1,64}+@[\w\-]{1,63}+(?:\.[\w\-]{1,63}+){1,8}
"""
_LITERAL = rf"""
    &(?:[A-Za-z]{{2,8}}\d{{0,2}}|\#\d{{1,7}}|\#[xX][\dA-Fa-f]{{1,6}});
  | `[^`'\n]{{1,80}}+[`']
  | (?:\b[A-Za-z]:|\\)(?:\\[\w$\-]++(?:\.\w++)*+)++             # Windows paths
  | \\[nrt](?![a-z]) | \\[A-Za-z]++
  | (?<![A-Za-z\d+/=])[A-Za-z\d+/=]{{64,}}+                     # hashes and keys
  | {STAND_IN} | [{SENTINELS}]
"""
CODE = re.compile(
    rf"(?P<placeholder>{_PLACEHOLDER})|(?P<tag>{_TAG})|(?P<address>{_ADDRESS})|{_LITERAL}",
    re.VERBOSE,
)
# Far cheaper than CODE, and matches wherever that does.
_HINT = re.compile(rf"[%{{$<&`\\@{SENTINELS}]|://|www\.|mailto:|X\d|[A-Za-z\d+/=]{{64}}")
_UNNUMBERED = re.compile(rf"%%|(%{_FORMAT}|\{{(?:[:!][^{{}}]*+)?\}})")
_TAG_NAME = re.compile(r"</?([\w:.\-]+)")
_BLOCKS = re.compile(
    r"blockquote|body|br|caption|d[dlt]|div|h[1-6r]|head|html|item|li|list|nl|[ou]l|p|para|pre|qt"
    r"|t[dhr]|table|tbody|thead|title"
)
_LACKING_RUN = re.compile(r"(?<!c)c*+L[cL]*+|U[US]*+|(S++)")


class Code(NamedTuple):
    text: str
    kind: str  # its sentinel
    partner: int | None = None  # for OPEN and CLOSE: the other tag's index among the line's codes


def has_codes(text: str) -> bool:
    return _HINT.search(text) is not None and CODE.search(text) is not None


def is_unnumbered(text: str) -> bool:
    """Whether `text` holds an argument that is filled by its position, as %s and {} are."""
    return any(_UNNUMBERED.findall(text))


def scan(text: str, lacking: Set[str]) -> tuple[str, list[Code]]:
    """The skeleton of `text`, with accents composed, and the code behind each sentinel."""
    skeleton: list[str] = []
    codes: list[Code] = []
    unclosed: dict[str, list[int]] = {}
    end = 0
    for match in CODE.finditer(text) if _HINT.search(text) else ():
        _scan_words(text[end : match.start()], lacking, skeleton, codes)
        end = match.end()
        skeleton.append("")  # its kind is known once every tag has been seen
        codes.append(Code(match[0], VALUE))
        if match["tag"]:
            _pair_last_tag(codes, unclosed)
    _scan_words(text[end:], lacking, skeleton, codes)
    skeleton[1::2] = (code.kind for code in codes)
    return "".join(skeleton), codes


def _pair_last_tag(codes: list[Code], unclosed: dict[str, list[int]]) -> None:
    tag, index = codes[-1].text, len(codes) - 1
    named = _TAG_NAME.match(tag)
    name = named[1].lower() if named else ""
    closes = tag.startswith("</")
    if _BLOCKS.fullmatch(name):
        codes[index] = Code(tag, BREAK)
        return
    # XLIFF and TMX also write the two ends of a span as elements of their own.
    if name in ("bpt", "bx", "sc") or 'id="START_' in tag:
        name = "span of two elements"
    elif name in ("ept", "ex", "ec") or 'id="CLOSE_' in tag:
        name, closes = "span of two elements", True
    elif not name or tag.endswith("/>") or tag.count("<") > 1:
        return
    if not closes:
        unclosed.setdefault(name, []).append(index)
    elif unclosed.get(name):
        opener = unclosed[name].pop()
        codes[opener] = Code(codes[opener].text, OPEN, index)
        codes[index] = Code(tag, CLOSE, opener)


def _scan_words(text: str, lacking: Set[str], skeleton: list[str], codes: list[Code]) -> None:
    """Appends text, then a blank and more text for each run of lacking characters."""
    text = unicodedata.normalize("NFC", text)
    end = 0
    if not lacking.isdisjoint(text):
        classes = "".join(_classify(character, character in lacking) for character in text)
        for run in _LACKING_RUN.finditer(classes):
            skeleton += text[end : run.start()], ""
            end = run.end()
            codes.append(Code(text[run.start() : end], SYMBOL if run[1] else WORD))
    skeleton.append(text[end:])


def _classify(character: str, lacking: bool) -> str:
    """A lacking letter (L) takes its word (c) along, but not in scripts without spaces (U)."""
    in_word = character.islower() or character.isupper() or unicodedata.combining(character)
    if in_word:
        return "L" if lacking else "c"
    if lacking:
        return "U" if character.isalnum() else "S"
    return "."
