"""Comma-separated pairs, or separated as a spreadsheet in another country does it."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO

from knnmt.corpus import table
from knnmt.corpus.files import FilePath, lines_with_ends, malformed
from knnmt.corpus.records import find_fields
from knnmt.pair import Pair

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 200


def read(path: FilePath, source: str, target: str) -> Iterator[Pair | str]:
    lines = lines_with_ends(path)
    sample = list(islice(lines, _SAMPLE_LINES))
    if sample and (stated := re.fullmatch(r'"?sep=([^\w\r\n"])"?\s*', sample[0])):
        sample[0], separator = "\n", stated[1]
    else:
        separator = _separator(path, sample, source, target)
    rows = table.quoted_rows(path, chain(sample, lines), separator)
    return table.pairs_in(path, rows, source, target)


def write(stream: IO[bytes], pairs: Iterable[Pair], source: str, target: str) -> None:
    stream.write(codecs.BOM_UTF8)  # without it Excel takes the file for a legacy code page
    table.write_rows(stream, pairs, source, target, ",")


def _separator(path: FilePath, sample: list[str], source: str, target: str) -> str:
    """The one that gives a header, or else two cells in the most rows."""
    fits = {}
    for separator in _SEPARATORS:
        cut = (line[:10_000] for line in sample)
        rows = [cells for cells in csv.reader(cut, delimiter=separator) if "".join(cells).strip()]
        if any(find_fields(tuple(cells), source, target) for cells in rows[: table.HEADER_ROWS]):
            return separator
        widths = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
        fits[separator] = (widths.count(2), sum(width > 1 for width in widths))
    best = [separator for separator, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and fits[best[0]][0]:
        raise malformed(
            path,
            None,
            f"either {best[0]!r} or {best[1]!r} could be the separator. "
            f"Add a header, such as {source}{best[1]}{target}.",
        )
    return best[0]
