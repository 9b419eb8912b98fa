"""Tab-separated pairs, as `paste` writes them (quotes are text) or as a spreadsheet does."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO

from knnmt.corpus import table
from knnmt.corpus.files import FilePath, lines_with_ends
from knnmt.pair import Pair

_SAMPLE_LINES = 1000
# The last cell of a sample may be cut off.
_CELL = re.compile(r'(?:"((?:[^"]|"")*+)(?:"|\Z)|([^"\t\r\n]*+))(?:[\t\r\n]|\Z)')


def read(path: FilePath, source: str, target: str) -> Iterator[Pair | str]:
    return table.pairs_in(path, rows(path, lines_with_ends(path)), source, target)


def write(stream: IO[bytes], pairs: Iterable[Pair], source: str, target: str) -> None:
    table.write_rows(stream, pairs, source, target, "\t")


def rows(path: FilePath, lines: Iterator[str]) -> Iterator[table.Row]:
    """The two styles agree up to the first quote; the lines from there on tell them apart."""
    before: list[str] = []
    for number, line in enumerate(lines, 1):
        cells = _split(line)
        if '"' in line or (number == 1 and table.is_export(cells)):
            sample = [line, *islice(lines, _SAMPLE_LINES)]
            if table.is_export(cells) or _is_quoted(before, sample):
                yield from table.quoted_rows(path, chain(sample, lines), "\t", number)
            else:
                yield from enumerate(map(_split, chain(sample, lines)), number)
            return
        if len(cells) > 1 and line.strip():
            before = [line]
        yield number, cells


def _split(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _is_quoted(before: list[str], sample: list[str]) -> bool:
    """Whether every quote stands as a spreadsheet would put it, with a sign that one did."""
    text, at = "".join(before + sample), 0
    quoted: list[str] = []
    bare: list[str] = []
    while at < len(text):
        if not (cell := _CELL.match(text, at)):
            return False
        if cell[1] is not None:
            quoted.append(cell[1])
        elif cell[2].strip():
            bare.append(cell[2])
        at = cell.end()
    if any('"' in cell for cell in quoted):
        return True
    if any(re.search("[\t\r\n]", cell) for cell in quoted):
        return len({line.count("\t") for line in before + sample if line.strip()}) > 1
    if len(quoted) <= 2:  # one pair that is a quotation
        return False
    quotes_all_text = not any(re.search(r"[^\W\d]", cell) for cell in bare)
    quotes_commas = all("," in cell for cell in quoted) and not any("," in cell for cell in bare)
    return quotes_all_text or quotes_commas  # as R does, and as Excel does
