"""Translation Memory eXchange, versions 1.1 to 1.4."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC
from typing import IO
from urllib.parse import quote, unquote

from lxml import etree

from knnmt.corpus import trados, xml
from knnmt.corpus.files import FilePath, wrong_languages
from knnmt.corpus.inline import TAG, Code, Piece, Segment, around, contents
from knnmt.corpus.records import iso_date, zoned
from knnmt.corpus.xml import Element
from knnmt.languages import choose
from knnmt.pair import Pair

_OURS = "x-knnmt-"
_CHARACTER = f"{_OURS}character"  # a <ph> for one that XML forbids
_ESCAPED = "-urlencoded"  # the same for a property
# Ours, the Translate Toolkit's, and those of OmegaT's alternative translations.
_CONTEXTS = (f"{_OURS}context", "x-context", "id", "file")


def read(path: FilePath, source: str, target: str) -> Iterator[Pair | str]:
    seen: set[str] = set()
    found = False
    for unit in xml.stream(path, "tmx", ["tu"]):
        variants: dict[str, Element] = {}
        for variant in unit.iterchildren("{*}tuv"):
            variants.setdefault(variant.get(f"{xml.XML}lang") or variant.get("lang", ""), variant)
        seen.update(variants)
        first, second = choose(source, target, tuple(variants))
        if first and second:
            found = True
            yield _pair(unit, variants[first], variants[second])
        else:
            yield "untranslated" if first and len(variants) == 1 else "in other languages"
    if seen and not found:
        raise wrong_languages(path, source, target, seen)


def _pair(unit: Element, original: Element, translation: Element) -> Pair | str:
    properties = _properties(unit) | _properties(translation)
    attributes = {**unit.attrib, **translation.attrib}
    level = properties.get("x-ConfirmationLevel")
    if level not in trados.CONFIRMED:
        author = attributes.get("changeid") or attributes.get("creationid")
        if author == "MT!" or trados.is_machine(properties.get("x-Origin")):
            return "machine-translated"
        if level:
            return "unconfirmed"
    segment = Segment(_pieces(original.find("{*}seg")))
    if not segment.has_words:
        return "empty"
    dates = (properties.get(f"{_OURS}date"), *map(attributes.get, ("changedate", "creationdate")))
    return Pair(
        segment.text,
        segment.target_text(_pieces(translation.find("{*}seg"))),
        next(filter(None, map(properties.get, _CONTEXTS)), None),
        next(filter(None, map(iso_date, filter(None, dates))), None),
        properties.get(f"{_OURS}origin"),
        f"{_OURS}synthetic" in properties,
    )


def _properties(parent: Element) -> dict[str, str]:
    properties = {}
    for element in parent.iterchildren("{*}prop"):
        kind, text = element.get("type", ""), element.text or ""
        if kind.startswith(_OURS) and kind.endswith(_ESCAPED):
            kind, text = kind.removesuffix(_ESCAPED), unquote(text)
        properties[kind] = text
    return properties


def _pieces(segment: Element | None) -> Iterable[Piece]:
    return [] if segment is None else contents(segment, _inline)


def _inline(element: Element) -> Iterable[Piece]:
    kind, native = xml.name(element), "".join(element.itertext())
    if element.get("type") == _CHARACTER and re.fullmatch("00[01][0-9A-F]|FFF[EF]", native):
        return [chr(int(native, 16))]
    # x matches codes across languages. Without it, the native code is the best witness.
    identity = element.get("x") or native or element.get("type") or element.get("i", "")
    if kind == "hi":
        return around(element, element.get("x", ""), _pieces(element))
    if kind in ("bpt", "ept"):
        return [Code("open" if kind == "bpt" else "close", element, element.get("i", ""), identity)]
    return [Code("lone", element, "", identity)]


def write(stream: IO[bytes], pairs: Iterable[Pair], source: str, target: str) -> None:
    header = {
        "creationtool": "knnmt",
        "creationtoolversion": "1",  # of the x-knnmt properties
        "segtype": "sentence",
        "o-tmf": "knnmt",
        "adminlang": "en",
        "srclang": source.replace("_", "-"),
        "datatype": "plaintext",
    }
    stream.write(b'<?xml version="1.0" encoding="UTF-8"?>\n<tmx version="1.4">\n')
    stream.write(etree.tostring(etree.Element("header", header)) + b"\n<body>\n")
    for pair in pairs:
        stream.write(etree.tostring(_unit(pair, source, target), encoding="utf-8") + b"\n")
    stream.write(b"</body>\n</tmx>\n")


def _unit(pair: Pair, source: str, target: str) -> Element:
    unit = etree.Element("tu")
    properties = {"context": pair.context, "origin": pair.origin}
    if pair.synthetic:
        properties["synthetic"] = "true"
    if pair.date:
        date = zoned(pair.date).astimezone(UTC)
        unit.set("changedate", f"{date.year:04}{date:%m%dT%H%M%S}Z")
        if date.microsecond:  # of two corrections in one second, the later must still win
            properties["date"] = date.isoformat()
    for kind, text in properties.items():
        if text and xml.FORBIDDEN.search(text):
            kind, text = kind + _ESCAPED, quote(text)
        if text:
            etree.SubElement(unit, "prop", type=_OURS + kind).text = text
    segments = _segments(pair)
    for language, segment in zip((source, target), segments, strict=True):
        etree.SubElement(unit, "tuv", {f"{xml.XML}lang": language.replace("_", "-")}).append(
            segment
        )
    return unit


def _segments(pair: Pair) -> list[Element]:
    """Inline codes become TMX's own again, unless that would read back as other text."""
    if TAG.search(pair.source + pair.target):
        coded = [_coded(pair.source), _coded(pair.target)]
        check = Segment(_pieces(coded[0]))
        if check.has_words and (check.text, check.target_text(_pieces(coded[1]))) == pair[:2]:
            return coded
    return [_add_text(etree.Element("seg"), text) for text in pair[:2]]


def _coded(text: str) -> Element:
    segment, opened, at = etree.Element("seg"), [], 0
    for tag in TAG.finditer(text):
        _add_text(segment, text[at : tag.start()])
        at = tag.end()
        if tag[1]:
            opened.append(tag[1])
            etree.SubElement(segment, "bpt", i=tag[1], x=tag[1])
        elif tag[2]:
            etree.SubElement(segment, "ph", x=tag[2])
        elif opened:
            etree.SubElement(segment, "ept", i=opened.pop())
    return _add_text(segment, text[at:])


def _add_text(segment: Element, text: str) -> Element:
    for index, part in enumerate(xml.FORBIDDEN.split(text)):
        if index % 2:
            etree.SubElement(segment, "ph", type=_CHARACTER).text = f"{ord(part):04X}"
        else:
            xml.append_text(segment, part)
    return segment
