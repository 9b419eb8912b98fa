"""What TSV and CSV share: finding the columns, and writing cells that stay text."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO

from knnmt.corpus.files import FilePath, malformed, wrong_languages
from knnmt.corpus.records import DETAILS, find_fields, label_languages, to_cells, to_pair
from knnmt.pair import Pair

Row = tuple[int, list[str]]  # its first line's number, and its cells

HEADER_ROWS = 20  # a title and notes may come before the header
_LONGEST_CELL = 1 << 24
# A spreadsheet would run such a cell. One more apostrophe in front keeps it text.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


def quoted_rows(
    path: FilePath, lines: Iterable[str], separator: str, first_line: int = 1
) -> Iterator[Row]:
    """Rows as spreadsheets quote them (RFC 4180)."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(lines, delimiter=separator, strict=True)
    number = first_line
    try:
        for cells in reader:
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error:
        problem = 'a quoted cell does not end where it should. Write a quote inside it as "".'
        raise malformed(path, number, problem) from None


def is_export(labels: Sequence[str]) -> bool:
    return tuple(label.strip() for label in labels[2:]) == DETAILS


def pairs_in(path: FilePath, rows: Iterable[Row], source: str, target: str) -> Iterator[Pair | str]:
    rows = (row for row in rows if "".join(row[1]).strip())
    top = list(islice(rows, HEADER_ROWS))
    for index, (_, labels) in enumerate(top):
        if places := find_fields(tuple(labels), source, target):
            yield from ["above the header"] * index
            yield from _under_header(path, chain(top[index + 1 :], rows), labels, places)
            return
    first = next((cells for _, cells in top if len(_filled(cells)) > 1), [])
    languages = label_languages(first, source, target)
    if len({tag[:2].lower() for tag in languages}) > 1:
        raise wrong_languages(path, source, target, languages)
    yield from _without_header(path, chain(top, rows), (_filled(first) or [0, 1])[:2])


def _filled(cells: Sequence[str]) -> list[int]:
    return [place for place, cell in enumerate(cells) if cell.strip()]


def _typed(cell: str) -> str:
    return cell.strip().replace("\r\n", "\n").replace("\r", "\n")


def _exported(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _under_header(
    path: FilePath, rows: Iterable[Row], labels: list[str], places: dict[str, int]
) -> Iterator[Pair | str]:
    text = _exported if is_export(labels) else _typed
    needed = max(places["source"], places["target"]) + 1
    width = _filled(labels)[-1] + 1
    for number, cells in rows:
        if cells == labels:  # files joined end to end repeat their header
            continue
        # A cell too many or too few has moved the others, perhaps into the wrong language.
        if len(cells) < needed or "".join(cells[width:]).strip():
            raise malformed(
                path,
                number,
                f"expected {width} cells, as in the header, got {len(cells)}. "
                "Give the row all its cells, and quote any that holds the separator.",
            )
        try:
            yield to_pair({key: text(cells[at]) for key, at in places.items() if at < len(cells)})
        except ValueError as error:
            raise malformed(path, number, str(error)) from None


def _without_header(path: FilePath, rows: Iterable[Row], places: list[int]) -> Iterator[Pair]:
    left, right = places
    for number, cells in rows:
        if len(cells) <= right:
            raise malformed(
                path,
                number,
                "expected a source and a target, got one cell. "
                "Separate them with a tab "
                "(for commas or semicolons, name the file .csv), or give two aligned files.",
            )
        if len(cells) > 2 and set(_filled(cells)) - {left, right}:
            raise malformed(
                path,
                number,
                f"expected a source and a target, got {len(cells)} cells. Remove the others, "
                'or add a header that names the columns "source" and "target".',
            )
        yield Pair(_typed(cells[left]), _typed(cells[right]))


def write_rows(
    stream: IO[bytes], pairs: Iterable[Pair], source: str, target: str, separator: str
) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(stream), delimiter=separator)
    by_language = find_fields((source, target), source, target) == {"source": 0, "target": 1}
    writer.writerow([*((source, target) if by_language else ("source", "target")), *DETAILS])
    for pair in pairs:
        writer.writerow(f"'{cell}" if _FORMULA.match(cell) else cell for cell in to_cells(pair))
