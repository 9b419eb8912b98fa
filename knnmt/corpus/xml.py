"""XML that never reads a DTD or an outside entity, and whose faults are named by line."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lxml import etree

from knnmt.corpus.files import FilePath, malformed, reading

Element = Any  # lxml ships no types

XML = "{http://www.w3.org/XML/1998/namespace}"
FORBIDDEN = re.compile("([\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff])")  # even as &#1;

_SAFE = {
    "resolve_entities": "internal",
    "load_dtd": False,
    "no_network": True,
    # Trados embeds the original document as one text. libxml2 still limits entity expansion.
    "huge_tree": True,
}


def name(element: Element) -> str:
    """The tag without its namespace; empty for a comment or a processing instruction."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


@contextmanager
def _naming_faults(path: FilePath) -> Iterator[None]:
    try:
        yield
    except etree.XMLSyntaxError as error:
        cause = " ".join(re.sub(r",? line \d+, column \d+$", "", error.msg).split())
        problem = f"not well-formed XML ({cause}). Repair the file or export it again."
        raise malformed(path, error.lineno or 1, problem) from None


def _check_root(path: FilePath, root: Element, expected: str) -> None:
    if name(root) != expected:
        problem = f"expected <{expected}>, got <{name(root)}>. Is the file's ending right?"
        raise malformed(path, root.sourceline, problem)


def stream(path: FilePath, root: str, units: Sequence[str]) -> Iterator[Element]:
    """Each unit with its ancestors. A unit is freed once the next is asked for."""
    with reading(path) as file, _naming_faults(path):
        events = etree.iterparse(file, tag=[f"{{*}}{unit}" for unit in units], **_SAFE)
        for _, unit in events:
            yield unit
            unit.clear()
            for done in (unit, *unit.iterancestors()):
                while done.getparent() is not None and done.getprevious() is not None:
                    del done.getparent()[0]
        _check_root(path, events.root, root)


def parse(path: FilePath, data: bytes, root: str) -> Element:
    with _naming_faults(path):
        element = etree.fromstring(data, etree.XMLParser(strip_cdata=False, **_SAFE))
    _check_root(path, element, root)
    return element


def append_text(parent: Element, text: str) -> None:
    if (last := next(reversed(parent), None)) is not None:
        last.tail = (last.tail or "") + text
    else:
        parent.text = (parent.text or "") + text
