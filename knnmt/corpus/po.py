"""gettext PO: read as a memory, or filled as a job."""

import re
from collections.abc import Iterator

import polib

from knnmt.corpus.files import FilePath, wrong_languages
from knnmt.corpus.po_catalog import Catalog
from knnmt.corpus.records import iso_date
from knnmt.corpus.report import FillReport
from knnmt.languages import direction, language_tag
from knnmt.pair import Pair

_PRINTF_FLAGS = {f"{name}-format" for name in ("c", "objc", "python", "php", "perl", "javascript")}
_PERCENT = re.compile(r"%%|(%)(?![\w(#*.'+-])|(%)(?=[.'+-](?![\w*]))")


def _direction(catalog: Catalog, source: str, target: str, allowed: tuple[int, ...]) -> int:
    first, second = (
        language_tag(catalog.header.get(key, "")) for key in ("x-source-language", "language")
    )
    way = direction(source, target, first, second)
    if way != 1:  # nothing but the custom says that an unnamed msgid language is English
        way = direction(source, target, first or "en", second)
    if way not in allowed:
        raise wrong_languages(catalog.path, source, target, [f"{first or 'en'} to {second or '?'}"])
    return way


def read(path: FilePath, source: str, target: str) -> Iterator[Pair | str]:
    catalog = Catalog(path, target)
    way = _direction(catalog, source, target, (1, -1))
    date = iso_date(catalog.header.get("po-revision-date"))
    for entry in catalog.messages():
        if entry.obsolete or entry.fuzzy:
            yield "obsolete" if entry.obsolete else "fuzzy"
            continue
        for original, translation, context in catalog.forms(entry):
            first, second = (original, translation)[::way]
            yield Pair(first, second, context, date) if translation else "untranslated"


class Document:
    """Only the lines that change are written anew, so a diff shows just the new translations."""

    def __init__(self, path: FilePath, source: str, target: str) -> None:
        self._catalog = catalog = Catalog(path, target)
        _direction(catalog, source, target, (1,))
        self._target = target
        self._open: list[polib.POEntry] = []
        self.requests: list[tuple[str, str | None]] = []
        self.report = FillReport()
        for entry in catalog.messages():
            forms = [] if entry.obsolete else catalog.forms(entry)
            if missing := [(text, context) for text, done, context in forms if text and not done]:
                self._open.append(entry)
                self.requests += missing
            else:
                reason = "obsolete" if entry.obsolete else "fuzzy" if entry.fuzzy else "translated"
                self.report.kept[reason] += 1
        self.report.filled = len(self._open)

    def filled(self, translations: Iterator[str]) -> bytes:
        catalog = self._catalog
        if not self._open:
            return catalog.data
        lines = catalog.lines.copy()  # an edit keeps every line's index
        mark = "\ufeff" if lines[0].startswith("\ufeff") else ""
        lines[0] = lines[0].removeprefix(mark)
        newline = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"
        for entry in self._open:
            texts = [
                done or (original and _fitted(next(translations), original, entry))
                for original, done, _ in catalog.forms(entry)
            ]
            start = max(entry.linenum - 1, 0)
            _replace_strings(lines, start, texts, bool(entry.msgid_plural), newline)
            if not entry.fuzzy:
                _mark_fuzzy(lines, start, newline)
        encoding = catalog.encoding
        if "".join(lines).encode(encoding, "replace").decode(encoding) != "".join(lines):
            encoding = "utf-8"
        self._complete_header(lines, encoding, newline)
        return (mark + "".join(lines)).encode(encoding)

    def _complete_header(self, lines: list[str], encoding: str, newline: str) -> None:
        """A template leaves open what a translation has to state."""
        catalog, fields = self._catalog, {}
        if not catalog.header.get("language"):
            fields["Language"] = self._target.replace("-", "_")
        stated = re.search(r"charset=(?!CHARSET)\S", catalog.header.get("content-type", ""))
        if not stated or encoding != catalog.encoding:
            fields["Content-Type"] = "text/plain; charset=UTF-8"
        has_plurals = any(entry.msgid_plural for entry in catalog.messages())
        if not catalog.states_plural_rule and (has_plurals or "plural-forms" in catalog.header):
            fields["Plural-Forms"] = catalog.plural_rule
        if not fields:
            return
        names = {name.lower() for name in fields}
        kept = {k: v for k, v in catalog.entries.metadata.items() if k.lower() not in names}
        text = "".join(f"{key}: {value}\n" for key, value in (kept | fields).items())
        if catalog.header_line is None:
            lines[0] = f'msgid ""{newline}{_strings([text], False, newline)}{newline}{lines[0]}'
        else:
            _replace_strings(lines, catalog.header_line, [text], False, newline)


def _fitted(text: str, original: str, entry: polib.POEntry) -> str:
    """What msgfmt demands beyond the placeholders: the same outer newlines, and no bare %."""
    if _PRINTF_FLAGS.intersection(entry.flags) and _escape_percent(original) == original:
        text = _escape_percent(text)
    if not text.strip():
        return original
    opening = original[: len(original) - len(original.lstrip("\n"))]
    return opening + text.strip("\n") + original[len(original.rstrip("\n")) :]


def _escape_percent(text: str) -> str:
    return _PERCENT.sub("%%", text)


def _strings(texts: list[str], plural: bool, newline: str) -> str:
    if plural:
        entry = polib.POEntry(msgstr_plural=dict(enumerate(texts)))
    else:
        entry = polib.POEntry(msgstr=texts[0])
    return str(entry).removeprefix('msgid ""\n').replace("\n", newline)


def _replace_strings(
    lines: list[str], start: int, texts: list[str], plural: bool, newline: str
) -> None:
    """Replaces the msgstr lines of the entry that begins at `start`."""
    while not lines[start].lstrip().startswith("msgstr"):
        start += 1
    lines[start] = _strings(texts, plural, newline)
    for index in range(start + 1, len(lines)):
        if lines[index].lstrip().startswith(("msgstr", '"')):
            lines[index] = ""
        elif lines[index].strip():
            break


def _mark_fuzzy(lines: list[str], start: int, newline: str) -> None:
    while not lines[start].lstrip().startswith(("#,", "msgctxt", "msgid")):
        start += 1
    if flags := re.match(r"\s*#,[ \t]*(?=\S)", lines[start]):
        lines[start] = f"#, fuzzy, {lines[start][flags.end() :]}"
        return
    while start and lines[start - 1].startswith("#|"):
        start -= 1
    lines[start] = f"#, fuzzy{newline}{lines[start]}"
