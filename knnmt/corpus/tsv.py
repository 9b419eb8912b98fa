"""Tab-separated pairs."""

from __future__ import annotations

from collections.abc import Iterator

from knnmt.corpus.files import FilePath, malformed, read_lines
from knnmt.pair import Pair


def read(path: FilePath, source: str, target: str) -> Iterator[Pair | str]:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            cells = line.split("\t")
            if len(cells) != 2:
                raise malformed(path, number, "expected a source, one tab and a target.")
            yield Pair(cells[0], cells[1])
