"""Finds what must not be translated: placeholders, tags, URLs and characters the model lacks.

One sentinel character takes the place of each such code. Splitting and masking then work on that
skeleton, where no full stop inside a URL and no space inside a tag can mislead them.
"""

import re
import unicodedata
from collections.abc import Iterable, Set
from functools import cache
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
    """What the model sees for a code. It reads as a name, and no tokeniser splits it by a space."""
    return f"X{index + 1}"


# Every repetition below is bounded, or stops where the next match could start: scanning is linear.
_SIZE = r"[-+#0']{0,4}(?:\d{1,4}|\*(?:\d{1,2}\$)?)?(?:\.(?:\d{1,4}|\*(?:\d{1,2}\$)?)?)?"
_CONVERSION = r"(?:hh|ll|I64|[hlLjztw])?[diouxXeEfFgGaAcspn]"
_GCC = rf"[+#]{{0,2}}q[+#]{{0,2}}(?:{_SIZE}{_CONVERSION}|[A-Za-z])"
_FORMAT = rf"(?:{_GCC}|{_SIZE}{_CONVERSION}|[-+#]?[A-Za-z@])"
_PER_CENT = r"(?<=\d)%(?!(?:ll?|[hz])[diuxo]\b)-?[^\W\d_]{2}|%-[A-Z][a-z]"  # 50%ig, 5 %-Anteil
_PLACEHOLDER = rf"""
    %%
  | %<(?:[^%\n]|%[^<>\n]){{0,120}}+%> | %[<>]                   # GCC's quoted code
  | %\([^%()\n]{{1,60}}+\){_FORMAT} | %\([\w.]{{1,60}}+\)       # %(name)s
  | %[A-Z][A-Z_\d]{{2,60}}+(?![a-z])(?:%(?![\w%(]))?            # %PRODUCTNAME
  | %[a-z_]{{3,60}}+%(?![\w%(])                                 # %count%
  | %L?\d{{1,2}}(?!\d)(?!\$|{_SIZE}{_CONVERSION})               # Qt's %1
  | (?!{_PER_CENT})%(?:\d{{1,2}}\$)?{_FORMAT}                   # printf
  | %\d{{1,2}} | ~[as](?![\w/])                                 # Lisp's ~a
  | \{{\{{\{{?[^{{}}\n]{{0,200}}+\}}\}}\}}? | \{{%[^{{}}\n]{{0,200}}%\}}  # templates
  | [$%\#]?\{{(?:[^{{}}\s]|\{{\w{{0,30}}\}}){{0,100}}+\}}       # {{0}}, {{name:>{{width}}}}, ${{x}}
  | \$?\{{\ ?[$\-]?[\w.]{{1,60}}+(?:[,:][^{{}}\n]{{0,60}}+|\ )?\}}  # {{ $name }}, {{0, number}}
  | %[{{}}] | \$\([\w.]{{1,60}}\) | \$[A-Za-z_]\w{{0,60}}+\$? | \$\d(?![\d,.]?\d|\ [mb]illion)
"""
_TAG = r"""
    <(?P<native>ph|bpt|ept|it|code|script|style)(?:\s[^<>]*+)?(?<!/)>[^<]*+</(?P=native)>
  | <!--[^<]{0,500}?--> | <(?:!DOCTYPE|\?xml)\s[^<>]*+>
  | </?[A-Za-z][\w:.\-]*+\s++
    (?:(?=[^<>=]*+=)(?:"[^"<]*+"|[^<>])*+|checked|controls|disabled|hidden|open|selected|/)?>
  | <[^<>\s]++>
  | \[(?=[^\[\]\n]{1,200}+\]\([^\s()]++\)) | \]\([^\s()]++\)    # the two ends of a Markdown link
"""
_ADDRESS = r"""
    (?:(?<![A-Za-z])[A-Za-z]{2,12}://|\bwww\.|\bmailto:)
    (?:[.,;:!?']*+(?:[^\s<>"“”„«»‘’()\[\].,;:!?'\u3000-\u303f\uff00-\uff65]
                    |\([^\s()<>]*+\)|\[[^\s\[\]<>]*+\]))++
  | (?<![\w.+\-])[\w.+\-]{1,64}+@(?a:[\w\-]{1,63}+(?:\.[\w\-]{1,63}+){1,8})
"""
_KEY_LENGTH = 64  # letters and digits in a row: a hash or a key, and no word
_LITERAL = rf"""
    &(?:[A-Za-z]{{2,8}}\d{{0,2}}|\#\d{{1,7}}|\#[xX][\dA-Fa-f]{{1,6}});
  | `[^`'\n]{{1,80}}+[`']
  | (?:\b[A-Za-z]:|\\)(?:\\[\w$\-]++(?:\.\w++)*+)++             # Windows paths
  | (?<![\w\-])--[a-z]\w*+(?:-\w++)*+                           # command-line options
  | \\[nrt](?![a-z]) | \\[A-Za-z]++
  | (?<![A-Za-z\d+/=])[A-Za-z\d+/=]{{{_KEY_LENGTH},}}+
  | \b[A-Za-z\d]{{0,30}}X\d[A-Za-z\d]*+ | {STAND_IN} | [{SENTINELS}]
"""
# What stands between the branches of {count, plural, one {# file} other {# files}}.
_CHOICE_HEAD = (
    r"\{\s*+\w++\s*+,\s*+(?:plural|select|selectordinal)\s*+,\s*+(?:offset:\d++\s*+)?=?\w++\s*+\{"
)
_CHOICE = rf"(?P<choice>{_CHOICE_HEAD}|\}}\s*+=?\w++\s*+\{{|\}}\s*+\}})|\#"
# Kept even from a model that can spell them in bytes, and whole: joiners, tones and keycaps too.
_PICTURES = r"\u2600-\u27bf\U0001f000-\U0001faff"
_EMOJI = rf"[{_PICTURES}][{_PICTURES}\u200d\ufe0f\U000e0020-\U000e007f]*+|[\d\#*]\ufe0f?\u20e3"
_ANY = rf"(?P<emoji>{_EMOJI})|{_PLACEHOLDER}|(?P<tag>{_TAG})|{_ADDRESS}|{_LITERAL}"
# Far cheaper than the whole pattern, and matches wherever that does.
_HINT = re.compile(rf"[%{{$<&~`\\@{SENTINELS}{_PICTURES}\u20e3]|://|www\.|mailto:|--|\]\(|X\d")
_UNNUMBERED = re.compile(rf"%%|(%{_FORMAT}|\{{(?:[:!][^{{}}]*+)?\}}|~[as])")
_TAG_NAME = re.compile(r"</?([\w:.\-]+)")
_BLOCKS = re.compile(
    r"blockquote|body|br|caption|d[dlt]|div|h[1-6r]|head|html|item|li|list|nl|[ou]l|p|para|pre|qt"
    r"|script|style|t[dhr]|table|tbody|thead|title"
)
_LACKING_RUN = re.compile(r"(?<!c)c*+L[cL]*+|U[US]*+|(S++)|\*")
_TAG_KIND = "<"  # until `pair_tags` knows better
_KINDS: dict[str | None, str] = {"choice": BREAK, "emoji": SYMBOL, "tag": _TAG_KIND}


class Code(NamedTuple):
    text: str
    kind: str  # its sentinel
    partner: int | None = None  # for OPEN and CLOSE: the other tag's index among the line's codes


@cache
def _pattern(choices: bool) -> re.Pattern[str]:
    return re.compile(f"{_CHOICE}|{_ANY}" if choices else _ANY, re.VERBOSE)


def find_codes(text: str) -> Iterable[re.Match[str]]:
    if not _HINT.search(text) and max(map(len, text.split(" "))) < _KEY_LENGTH:
        return ()
    return _pattern("{" in text and re.search(_CHOICE_HEAD, text) is not None).finditer(text)


def is_unnumbered(text: str) -> bool:
    """Whether `text` holds an argument that is filled by its position, as %s and {} are."""
    return any(_UNNUMBERED.findall(text))


def hide_codes(text: str) -> tuple[str, list[Code]]:
    """`text` with accents composed and VALUE for each code, and those codes as they were."""
    between, codes, end = [], [], 0
    for match in find_codes(text):
        between.append(text[end : match.start()])
        end = match.end()
        kind = _KINDS.get(match.lastgroup, BREAK if match[0] in (r"\n", r"\r", r"\t") else VALUE)
        codes.append(Code(match[0], kind))
    return unicodedata.normalize("NFC", VALUE.join([*between, text[end:]])), codes


def hide_lacking(text: str, codes: list[Code], lacking: Set[str]) -> tuple[str, list[Code]]:
    """Does the same to `hide_codes`' result for the characters in `lacking`."""
    if lacking.isdisjoint(text):
        return text, codes
    if "<" in lacking:  # brackets stay together
        lacking = {*lacking, ">"}
    classes = {ord(each): _classify(each, each in lacking) for each in set(text)}
    between, merged, end, earlier = [], [], 0, iter(codes)
    for run in _LACKING_RUN.finditer(text.translate(classes)):
        between.append(text[end : run.start()])
        end = run.end()
        kind = SYMBOL if run[1] else WORD
        merged.append(next(earlier) if run[0] == "*" else Code(text[run.start() : end], kind))
    return VALUE.join([*between, text[end:]]), merged


def _classify(character: str, lacking: bool) -> str:
    """A lacking letter (L) takes its word (c) along, but not in scripts without spaces (U)."""
    if character == VALUE:
        return "*"
    if character.islower() or character.isupper() or unicodedata.combining(character):
        return "L" if lacking else "c"
    if lacking:
        return "U" if character.isalnum() else "S"
    return "."


def pair_tags(text: str, codes: list[Code]) -> tuple[str, list[Code]]:
    """Settles what each tag is, and gives every code its own kind of sentinel."""
    codes = codes.copy()
    unclosed: dict[str, list[int]] = {}
    for index, (tag, kind, _) in enumerate(codes):
        if kind != _TAG_KIND:
            continue
        name, closes = _read_tag(tag)
        codes[index] = Code(tag, BREAK if _BLOCKS.fullmatch(name) else VALUE)
        if codes[index].kind == BREAK or closes is None:
            continue
        if not closes:
            unclosed.setdefault(name, []).append(index)
        elif unclosed.get(name):
            opener = unclosed[name].pop()
            codes[opener] = Code(codes[opener].text, OPEN, index)
            codes[index] = Code(tag, CLOSE, opener)
    kinds = (code.kind for code in codes)
    return SENTINEL.sub(lambda _: next(kinds), text), codes


def _read_tag(tag: str) -> tuple[str, bool | None]:
    """Its name, and whether it closes a span; None if it is whole in itself."""
    if not tag.startswith("<"):
        return "[]", tag != "["
    named = _TAG_NAME.match(tag)
    name = named[1].lower() if named else ""
    # XLIFF and TMX also write the two ends of a span as elements of their own.
    if name in ("bpt", "bx", "sc") or 'id="START_' in tag:
        return "<>", False
    if name in ("ept", "ex", "ec") or 'id="CLOSE_' in tag:
        return "<>", True
    whole = not name or tag.endswith("/>") or tag.count("<") > 1
    return name, None if whole else tag.startswith("</")


def expand(skeleton: str, codes: Iterable[Code]) -> str:
    texts = (code.text for code in codes)
    return SENTINEL.sub(lambda _: next(texts), skeleton)
