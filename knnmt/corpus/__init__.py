"""The files that users bring: pairs in and out, and PO or XLIFF documents to fill.

Each format has a module, imported when a file needs it. Its `read(path, source, target)` yields,
for each unit, a `Pair` or the reason why the unit is left out.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from knnmt.corpus.files import FilePath, display_name, plain_name, read_lines, reading, writing
from knnmt.corpus.report import ReadReport
from knnmt.errors import InputError
from knnmt.pair import Pair

__all__ = ["ReadReport", "read_lines", "read_pairs", "writing"]

_FORMATS = {".tsv": "tsv", ".tab": "tsv"}


def _format(path: FilePath) -> str | None:
    return _FORMATS.get(plain_name(path).suffix)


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


def _inputs(
    paths: Sequence[FilePath], source: str, target: str
) -> Iterator[tuple[str, Iterator[Pair | str]]]:
    for path in paths:  # a mistyped last name should not wait for the files before it
        if path != "-" and not Path(path).is_fifo():
            with reading(path):
                pass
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
