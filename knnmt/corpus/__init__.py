"""The files that users bring: pairs in and out, and PO or XLIFF documents to fill.

Each format has a module, imported when a file needs it. Its `read(path, source, target)` yields,
for each unit, a `Pair` or the reason why the unit is left out. A format that can be exported has
`write(stream, pairs, source, target)`, and one that can be filled has a `Document`.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Protocol

from knnmt.corpus.files import FilePath, display_name, plain_name, read_lines, reading, writing
from knnmt.corpus.report import FillReport, ReadReport
from knnmt.errors import InputError
from knnmt.pair import Pair

__all__ = [
    "FillReport",
    "ReadReport",
    "fill_document",
    "is_document",
    "is_pair_file",
    "read_lines",
    "read_pairs",
    "write_pairs",
    "writing",
]

_FORMATS = {
    ".tsv": "tsv",
    ".tab": "tsv",
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".tmx": "tmx",
    ".xlf": "xliff",
    ".xliff": "xliff",
    ".sdlxliff": "xliff",
    ".po": "po",
    ".pot": "po",
}
# Taken for lines of text, two of these would give nonsense for pairs.
_UNREAD = re.compile(r"\.(bz2|docx?|json|ods|pdf|sdltm|tbx|xlsx?|xml|zip)")


class _Document(Protocol):
    requests: list[tuple[str, str | None]]  # the text and context of whatever is untranslated
    report: FillReport

    def filled(self, translations: Iterator[str]) -> bytes: ...


def _format(path: FilePath) -> str | None:
    return _FORMATS.get(plain_name(path).suffix)


def is_pair_file(path: FilePath) -> bool:
    """Whether the name is that of a format with both languages in one file."""
    return _format(path) is not None


def is_document(path: FilePath) -> bool:
    """Whether the name is that of a file that `fill_document` takes."""
    return _format(path) in ("po", "xliff")


def _module(format: str) -> ModuleType:
    return import_module(f"knnmt.corpus.{format}")


def read_pairs(
    paths: FilePath | Iterable[FilePath], source: str, target: str, report: ReadReport | None = None
) -> Iterator[Pair]:
    """The usable pairs of any number of files, streamed in order and counted in `report`.

    Files in no known format are aligned text, two at a time; a single one is read as TSV.
    """
    report = ReadReport() if report is None else report
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    for origin, units in _inputs(paths, source, target):
        for unit in units:
            if isinstance(unit, str):
                report.skipped[unit] += 1
            elif not unit.source.strip():
                report.skipped["empty"] += 1
            elif not unit.target.strip():
                report.skipped["untranslated"] += 1
            else:
                report.pairs += 1
                yield unit if unit.origin is not None else unit._replace(origin=origin)


def require_readable(path: FilePath, formats: str) -> None:
    """`formats` are those to suggest for a file of a kind that is not read."""
    if _UNREAD.fullmatch(suffix := plain_name(path).suffix):
        raise InputError(
            f"{display_name(path)}: {suffix} files are not read. Save it as {formats}."
        )
    if path != "-" and not Path(path).is_fifo():
        with reading(path):
            pass


def _inputs(
    paths: Sequence[FilePath], source: str, target: str
) -> Iterator[tuple[str, Iterator[Pair | str]]]:
    for path in paths:  # a mistyped last name should not wait for the files before it
        require_readable(path, ".tmx, .xlf, .po, .tsv, .csv or .jsonl")
    texts = [path for path in paths if _format(path) is None]
    if len(texts) > 1 and len(texts) % 2:
        raise InputError(
            f"Aligned text files come in twos, source then target, but {len(texts)} were given: "
            f"{', '.join(map(display_name, texts))}."
        )
    waiting = None
    for path in paths:
        if _format(path) or len(texts) == 1:
            yield display_name(path), _module(_format(path) or "tsv").read(path, source, target)
        elif waiting is None:
            waiting = path
        else:
            yield display_name(waiting), _module("aligned").read(waiting, path, source, target)
            waiting = None


def write_pairs(path: FilePath, pairs: Iterable[Pair], source: str, target: str) -> int:
    """Writes TMX, TSV, CSV or JSON Lines, as the name says, and returns the number of pairs.

    `read_pairs` gives them back the same. "-" is TSV on standard output.
    """
    format = "tsv" if path == "-" else _format(path)
    if format is None or is_document(path):
        raise InputError(
            f"{display_name(path)}: expected a name that ends in .tmx, .tsv, .csv or .jsonl."
        )
    written = 0

    def counted() -> Iterator[Pair]:
        nonlocal written
        for pair in pairs:
            written += 1
            yield Pair(*pair)

    with writing(path) as stream:
        _module(format).write(stream, counted(), source, target)
    return written


def fill_document(
    path: FilePath,
    output: FilePath,
    source: str,
    target: str,
    translate: Callable[[list[str], list[str | None]], Sequence[str]],
) -> FillReport:
    """Writes a PO or XLIFF file with its untranslated units filled and marked for review.

    `translate(texts, contexts)` is called once. `output` may be `path` itself, or "-".
    """
    if not is_document(path):
        raise InputError(f"{display_name(path)}: expected a PO or XLIFF file.")
    before = _state(path)
    document: _Document = _module(str(_format(path))).Document(path, source, target)
    requests = list(dict.fromkeys(document.requests))
    with writing(output) as stream:  # first, so that a bad name costs no translating
        texts = translate([text for text, _ in requests], [context for _, context in requests])
        answers = dict(zip(requests, texts, strict=True))
        stream.write(document.filled(map(answers.__getitem__, document.requests)))
        if _state(path) != before and Path(output).resolve() == Path(path).resolve():
            raise InputError(
                f"{display_name(path)} was changed meanwhile, and is left as it is. Run this again."
            )
    return document.report


def _state(path: FilePath) -> tuple[int, int] | None:
    status = Path(path).stat() if Path(path).is_file() else None
    return status and (status.st_mtime_ns, status.st_size)
