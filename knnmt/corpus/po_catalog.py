"""A gettext catalogue: polib's entries beside the file's own lines, and its plural rule."""

import gettext
import re
from collections.abc import Iterator
from functools import cached_property

import polib

from knnmt.corpus.files import FilePath, malformed, reading

_STRING = re.compile(r'(msgctxt|msgid|msgid_plural|msgstr|msgstr\[\d\]|)\s*"((?:[^"\\]|\\.)*+)"')
_ESCAPE = re.compile(r"(?:\\(?:[0-7]{1,3}|x[0-9a-fA-F]{1,2}|a))+|\\.")
_PLURAL_RULE = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")


class _Lines(str):
    """polib splits with `splitlines`, which would also break a string at U+2028."""

    def splitlines(self, keepends: bool = False) -> list[str]:
        return self.split("\n")


class Catalog:
    def __init__(self, path: FilePath, language: str) -> None:
        self.path = path
        with reading(path) as file:
            self.data = file.read()
        self.encoding: str = polib.detect_encoding(self.data)
        self.lines = list(self._decoded_lines())  # with their ends
        try:
            self.entries = polib.pofile(_Lines("\n".join(self._strict_lines())), encoding="utf-8")
        except OSError as error:
            line = re.search(r"line (\d+)", str(error))
            raise self._syntax_error(int(line[1]) if line else None) from None
        self.header = {key.lower(): value for key, value in self.entries.metadata.items()}
        self._language = self.header.get("language") or language

    def _syntax_error(self, line: int | None) -> Exception:
        return malformed(self.path, line, "not valid PO syntax. `msgfmt -c` says more about it.")

    def _decoded_lines(self) -> Iterator[str]:
        for number, line in enumerate(self.data.splitlines(keepends=True), 1):
            try:
                yield line.decode(self.encoding)
            except UnicodeError, LookupError:
                problem = f"not {self.encoding} text. Save the file in its header's charset."
                raise malformed(self.path, number, problem) from None

    def _strict_lines(self) -> Iterator[str]:
        """Line for line what polib reads rightly. Alone it takes a cut-off file for a whole one,
        refuses "#comment", and loses the last entry when a comment follows it."""
        keyword, last = "msgstr", 0
        for number, line in enumerate(self.lines, 1):
            line = line.removeprefix("\ufeff").strip()
            if line.startswith("#,"):
                yield f"#, {line[2:]}"
            elif re.match(r'#~\s*(msg|")', line):
                yield f"#~ {line[2:]}"
            elif not line or line.startswith("#"):
                yield ""
            elif string := _STRING.fullmatch(line):
                keyword, last = string[1] or keyword, number
                yield f'{string[1]} "{_ESCAPE.sub(self._unescape_bytes, string[2])}"'
            else:
                raise self._syntax_error(number)
        if not keyword.startswith("msgstr"):
            raise self._syntax_error(last)
        yield '#~ msgid "end"'  # closes the last entry, whatever came after it

    def _unescape_bytes(self, escape: re.Match[str]) -> str:
        """polib knows neither \\a nor octal and hexadecimal escapes."""
        if not re.match(r"\\([0-7a]|x.)", escape[0]):
            return escape[0]
        codes = escape[0].split("\\")[1:]
        values = (7 if c == "a" else int(c[1:], 16) if c[0] == "x" else int(c, 8) for c in codes)
        text = bytes(value & 255 for value in values).decode(self.encoding, errors="replace")
        return str(polib.escape(text))

    @property
    def header_line(self) -> int | None:
        """The index of the header's msgid, which comes before every other."""
        if not self.header:
            return None
        return next(n for n, line in enumerate(self.lines) if re.match(r"\ufeff?\s*msgid", line))

    def messages(self) -> list[polib.POEntry]:
        return list(self.entries[:-1])

    @cached_property
    def states_plural_rule(self) -> bool:
        return bool(_PLURAL_RULE.search(self.header.get("plural-forms", "")))

    @cached_property
    def plural_rule(self) -> str:
        """The header's, or the language's where the header has none."""
        if self.states_plural_rule:
            return str(self.header["plural-forms"])
        from babel import UnknownLocaleError
        from babel.messages.plurals import get_plural

        try:
            return str(get_plural(self._language.replace("-", "_")))
        except ValueError, UnknownLocaleError:
            return "nplurals=2; plural=(n != 1);"

    @cached_property
    def _forms(self) -> tuple[int, list[int]]:
        """How many plural forms there are, and the one that each number up to 101 takes."""
        count, formula = _PLURAL_RULE.findall(self.plural_rule)[0]
        try:
            return int(count), list(map(gettext.c2py(" ".join(formula.split())), range(102)))
        except ValueError, ArithmeticError:
            line = next(n for n, text in enumerate(self.lines, 1) if "plural" in text.lower())
            raise malformed(self.path, line, "the Plural-Forms formula is not valid.") from None

    def forms(self, entry: polib.POEntry) -> list[tuple[str, str, str | None]]:
        """The source, translation and context of each of an entry's forms."""
        context = entry.msgctxt or None
        if not entry.msgid_plural:
            return [(entry.msgid, entry.msgstr, context)]
        count, form_of = self._forms
        one, several = form_of[1], form_of[2]
        # Russian's first form also serves 21, so "One file" cannot be its source.
        alike = all(entry.msgid.count(sign) == entry.msgid_plural.count(sign) for sign in "%{")
        has_singular = one != several and (alike or one not in form_of[2:])
        return [
            (
                entry.msgid if form == one and has_singular else entry.msgid_plural,
                entry.msgstr_plural.get(form, ""),
                # Further forms share a source, so only a context can tell them apart.
                context
                if form == several or (form == one and has_singular)
                else f"{context or ''}[plural form {form}]",
            )
            for form in range(count)
        ]
