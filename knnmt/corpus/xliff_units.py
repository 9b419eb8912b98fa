"""The segments of an XLIFF unit, 1.2 or 2.0: their text, their state, and how to fill them."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

from knnmt.corpus import trados, xml
from knnmt.corpus.inline import Code, Piece, Segment, around, contents
from knnmt.corpus.xml import Element

_DONE = {"translated", "reviewed", "final", "signed-off", "x-reviewed", "x-approved"}
_UNSTARTED = {"new", "needs-translation", "initial"}
_FOR_REVIEW = "knnmt:needs-review"
_MACHINE = re.compile(r"(?i)\b(n?mt|machine)\b")  # as in mt-suggestion and leveraged-mt
_WRAPPED = re.compile(r"(?<!\n)\n++[ \t]\s*")
_ANGULAR_END = re.compile(r"(START|CLOSE)_(.+?)(_\d+)?")  # Angular's <x> for each end of a tag
_OPENING, _CLOSING = ("bx", "bpt", "sc", "sm"), ("ex", "ept", "ec", "em")


@dataclass
class Slot:
    """One segment, and the place for its translation."""

    unit: Element
    holder: Element  # of <source> and <target>: the unit in 1.2, a <segment> in 2.0
    source: Element  # a <source>, or a <mrk> in <seg-source>
    definition: Element | None = None  # Trados's <sdl:seg>

    @cached_property
    def segment(self) -> Segment:
        return Segment(self._unwrapped(self.source))

    @property
    def context(self) -> str | None:
        key = self.unit.get("resname") or self.unit.get("name")
        return str(key) if key and key != self.segment.text else None

    @property
    def translatable(self) -> bool:
        is_header = self.unit.get("restype") == "x-gettext-domain-header"
        return _inherited(self.holder, "translate") != "no" and not is_header

    @property
    def locked(self) -> bool:
        return any(
            key.rpartition("}")[2] == "locked" and value.lower() in ("true", "yes", "1", "locked")
            for element in (self.unit, self.holder, self.definition)
            if element is not None
            for key, value in element.attrib.items()
        )

    @cached_property
    def translation(self) -> str:
        target = self._target()
        return "" if target is None else self.segment.target_text(self._unwrapped(target))

    @property
    def is_open(self) -> bool:
        """Whether the target is empty, or only the copy of the source that tools start with."""
        if self.definition is None:
            state, detail = self._state()
            unstarted = state in _UNSTARTED and detail != _FOR_REVIEW
        else:
            unstarted = self.definition.get("conf", "Unspecified") == "Unspecified"
        text = self.translation.strip()
        return not text or (unstarted and text == self.segment.text.strip())

    @property
    def doubt(self) -> str | None:
        """Why the translation is not to be trusted, if it is not."""
        if self.definition is not None:
            return trados.doubt(self.definition)
        state, detail = self._state()
        approved = self.unit.get("approved")
        reviewed = approved == "yes" or (state in _DONE and state != "translated")
        if _MACHINE.search(detail) and not reviewed:
            return "machine-translated"
        confirmed = state in _DONE if state else approved != "no" and "fuzzy" not in detail
        return None if confirmed else "unconfirmed"

    def fill(self, text: str) -> None:
        target = self._target()
        if target is None:
            target = self._new_target()
        _empty(target)
        self.segment.write(target, text, self._add_text)
        if self.definition is not None:
            trados.mark_for_review(self.definition)
        elif self.holder is self.unit:
            whole = self.holder.find("{*}target")
            whole.set("state", "needs-review-translation")
            whole.attrib.pop("state-qualifier", None)
            if self.unit.get("approved"):
                self.unit.set("approved", "no")
        else:  # 2.0 has no state between untouched and translated
            self.holder.attrib.update({"state": "initial", "subState": _FOR_REVIEW})

    def _state(self) -> tuple[str, str]:
        target = self.holder.find("{*}target")
        attributes = {**self.holder.attrib, **({} if target is None else target.attrib)}
        detail = attributes.get("state-qualifier") or attributes.get("subState", "")
        return attributes.get("state", "").lower(), detail

    def _target(self) -> Element | None:
        target = self.holder.find("{*}target")
        if target is None or xml.name(self.source) == "source":
            return target
        return _marks(target).get(self.source.get("mid"))

    def _new_target(self) -> Element:
        segmented = xml.name(self.source) != "source"
        before = next(self.holder.iterchildren("{*}seg-source"), self.source)
        target = self.holder.find("{*}target")
        if target is None:
            target = before.makeelement(before.tag.removesuffix(xml.name(before)) + "target")
            if space := before.get(f"{xml.XML}space"):
                target.set(f"{xml.XML}space", space)
            previous = before.getprevious()
            indent = self.holder.text if previous is None else previous.tail
            before.addnext(target)
            target.tail, before.tail = before.tail, indent
        if segmented and not _marks(target):  # what lies between the segments comes along
            _empty(target)
            target.text = before.text
            target.extend(map(deepcopy, before))
            for mark in _marks(target).values():
                _empty(mark)
        elif segmented:
            _insert_mark(target, self.source, list(_marks(before)))
        return self._target()

    def _unwrapped(self, element: Element) -> list[Piece]:
        """Without xml:space="preserve", a line break followed by indentation is only layout."""
        pieces = list(contents(element, self._inline))
        if "preserve" in (_inherited(end, f"{xml.XML}space") for end in (self.source, element)):
            return pieces
        for index, piece in enumerate(pieces):
            if isinstance(piece, str) and "\n" in piece:
                lines = [line.rstrip(" \t") for line in _WRAPPED.split(piece + ".")]
                text = " ".join(lines)[:-1]
                text = text.lstrip(" ") if index == 0 and not lines[0] else text
                at_end = index == len(pieces) - 1 and lines[-1] == "."
                pieces[index] = text.rstrip(" ") if at_end else text
        return pieces

    def _inline(self, element: Element) -> Iterable[Piece]:
        kind, mark = xml.name(element), element.get("mtype", "")
        identity = element.get("id") or element.get("mid") or element.get("startRef") or mark
        link = element.get("rid") or identity
        if kind == "cp" and re.fullmatch("0*(1?[0-9A-F]|FFF[EF])", element.get("hex", "").upper()):
            return [chr(int(element.get("hex"), 16))]
        if mark == "x-sdl-deleted":  # a tracked change
            return []
        if kind == "mrk" and (mark == "protected" or element.get("translate") == "no"):
            return [Code("lone", element, "", identity)]
        if kind in ("mrk", "sm", "em") and not self._is_source_annotation(element):
            return contents(element, self._inline)
        if kind in ("g", "pc", "mrk"):
            return around(element, identity, contents(element, self._inline))
        if kind == "x" and (end := _ANGULAR_END.fullmatch(identity)):
            return [Code("open" if end[1] == "START" else "close", element, end[2], identity)]
        if kind in _OPENING or kind in _CLOSING:
            return [Code("open" if kind in _OPENING else "close", element, link, identity)]
        return [Code("lone", element, "", identity)]

    def _is_source_annotation(self, element: Element) -> bool:
        """A reviewer's comments and the tool's own marks are no part of the text."""
        if re.match("seg$|x-sdl-", element.get("mtype", "")):
            return False
        keys = ("id", "mid", "startRef", "mtype")
        return any(
            all(element.get(key) == other.get(key) for key in keys)
            for other in self.source.iter(element.tag)
        )

    def _add_text(self, parent: Element, text: str) -> None:
        for index, part in enumerate(xml.FORBIDDEN.split(text)):
            if index % 2 == 0:
                xml.append_text(parent, part)
            elif self.holder is not self.unit:  # 1.2 cannot hold such a character at all
                tag = self.source.tag.removesuffix("source") + "cp"
                parent.append(parent.makeelement(tag, hex=f"{ord(part):04X}"))


def slots(unit: Element) -> Iterator[Slot]:
    for holder in unit.iterchildren("{*}segment") if xml.name(unit) == "unit" else [unit]:
        source, segmented, target = (
            holder.find(f"{{*}}{name}") for name in ("source", "seg-source", "target")
        )
        if source is None:
            continue
        whole = Slot(unit, holder, source)
        marks = {} if segmented is None else _marks(segmented)
        if not marks or (target is not None and not _marks(target) and not whole.is_open):
            yield whole
            continue
        definitions = trados.definitions(unit)
        for mid, mark in marks.items():
            yield replace(whole, source=mark, definition=definitions.get(mid))


def _marks(parent: Element) -> dict[str, Element]:
    return {mark.get("mid"): mark for mark in parent.iter("{*}mrk") if mark.get("mtype") == "seg"}


def _insert_mark(target: Element, original: Element, order: list[str]) -> None:
    """Gives a target the segment that it lacks, where the source has it."""
    mark, present = target.makeelement(original.tag, original.attrib), _marks(target)
    later = order[order.index(original.get("mid")) :]
    if following := [present[mid] for mid in later if mid in present]:
        following[0].addprevious(mark)
        mark.tail = original.tail
    else:
        previous = original.getprevious()
        if previous is not None and not target[-1].tail:
            target[-1].tail = previous.tail
        target.append(mark)


def _empty(element: Element) -> None:
    element.text = None
    del element[:]


def _inherited(element: Element, attribute: str) -> str | None:
    values = (ancestor.get(attribute) for ancestor in (element, *element.iterancestors()))
    return next(filter(None, values), None)
