"""XLIFF 1.2 and 2.0, Trados's included: read as a memory, or filled as a job."""

import codecs
import re
from collections.abc import Iterator

from lxml import etree

from knnmt.corpus import trados, xml
from knnmt.corpus.files import FilePath, reading, wrong_languages
from knnmt.corpus.records import iso_date
from knnmt.corpus.report import FillReport
from knnmt.corpus.xliff_units import Slot, slots
from knnmt.corpus.xml import Element
from knnmt.languages import direction
from knnmt.pair import Pair

_UNITS = ("trans-unit", "unit")
_BYTE_ORDERS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def _declarer(unit: Element) -> tuple[Element, str, str]:
    """The element that states a unit's languages, and its two attributes that do."""
    root = unit.getroottree().getroot()
    if xml.name(unit) == "unit":
        return root, "srcLang", "trgLang"
    return next(unit.iterancestors("{*}file"), root), "source-language", "target-language"


def _languages(unit: Element) -> tuple[str | None, str | None]:
    declarer, source_key, target_key = _declarer(unit)
    target = declarer.get(target_key)
    if not target and (element := unit.find("{*}target")) is not None:
        target = element.get(f"{xml.XML}lang")
    return declarer.get(source_key) or None, target or None


def read(path: FilePath, source: str, target: str) -> Iterator[Pair | str]:
    seen = set()
    for unit in xml.stream(path, "xliff", _UNITS):
        seen.add(languages := _languages(unit))
        way = direction(source, target, *languages)
        for slot in slots(unit):
            yield _pair(slot, way) if way else "in other languages"
    if seen and not any(direction(source, target, *languages) for languages in seen):
        raise wrong_languages(path, source, target, (tag for both in seen for tag in both if tag))


def _pair(slot: Slot, way: int) -> Pair | str:
    if not slot.translatable:
        return "not for translation"
    if not slot.segment.has_words:
        return "empty"
    if slot.is_open:
        return "untranslated"
    date = None if slot.definition is None else trados.date(slot.definition)
    source, target = (slot.segment.text, slot.translation)[::way]
    date = date or iso_date(_declarer(slot.unit)[0].get("date"))
    return slot.doubt or Pair(source, target, slot.context, date)


class Document:
    def __init__(self, path: FilePath, source: str, target: str) -> None:
        with reading(path) as file:
            self._data = file.read()
        self._root = xml.parse(path, self._data, "xliff")
        self._target = target
        self._open: list[Slot] = []
        self.report = FillReport()
        seen = set()
        for unit in self._root.iter(*(f"{{*}}{name}" for name in _UNITS)):
            seen.add(languages := _languages(unit))
            wanted = direction(source, target, *languages) == 1
            for slot in slots(unit):
                if reason := _why_kept(slot) if wanted else "in other languages":
                    self.report.kept[reason] += 1
                else:
                    self._open.append(slot)
        if seen and not any(direction(source, target, *languages) == 1 for languages in seen):
            ways = (f"{first or '?'} to {second or '?'}" for first, second in seen)
            raise wrong_languages(path, source, target, ways)
        self.report.filled = len(self._open)
        self.requests = [(slot.segment.text, slot.context) for slot in self._open]

    def filled(self, translations: Iterator[str]) -> bytes:
        if not self._open:
            return self._data
        for slot in self._open:
            slot.fill(next(translations))
            declarer, _, target_key = _declarer(slot.unit)
            if not declarer.get(target_key):
                declarer.set(target_key, self._target.replace("_", "-"))
        return self._serialized()

    def _serialized(self) -> bytes:
        """With the original's declaration, encoding, byte-order mark and line ends."""
        tree = self._root.getroottree()
        encoding = _BYTE_ORDERS.get(self._data[:2], tree.docinfo.encoding)
        original = self._data.decode(encoding, errors="replace")
        head = re.match(r"\ufeff?(<\?xml\s.*?\?>)?\s*", original, re.DOTALL)
        body = etree.tostring(tree, encoding="unicode")
        if "\r\n" in original:
            body = body.replace("\n", "\r\n")
        text = (head[0] if head else "") + body + original[len(original.rstrip()) :]
        return str(text).encode(encoding, errors="xmlcharrefreplace")


def _why_kept(slot: Slot) -> str | None:
    if not slot.translatable:
        return "not for translation"
    if slot.locked:
        return "locked"
    if slot.is_open and slot.segment.text.strip():
        return None
    return (slot.doubt or "translated") if slot.segment.has_words else "empty"
