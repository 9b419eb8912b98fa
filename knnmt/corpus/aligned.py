"""Two text files whose lines are each other's translations."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from knnmt.corpus.files import FilePath, display_name, plain_name, read_lines
from knnmt.errors import InputError
from knnmt.languages import choose, language_tag
from knnmt.pair import Pair


def read(first: FilePath, second: FilePath, source: str, target: str) -> Iterator[Pair]:
    paths = _source_first(first, second, source, target)
    # A first pass costs little beside a build, and saves finding the fault at its end.
    if all(Path(path).is_file() for path in paths):
        for _ in _lines(*paths):
            pass
    origin = display_name(paths[0])
    for source_line, target_line in _lines(*paths):
        yield Pair(source_line, target_line, origin=origin)


def name_ending(path: FilePath) -> str:
    """Where a file's name may state its language: "de" for train.de and train.de.txt.gz."""
    return plain_name(path).name.removesuffix(".txt").rpartition(".")[2]


def _source_first(
    first: FilePath, second: FilePath, source: str, target: str
) -> tuple[FilePath, FilePath]:
    """Names such as train.en and train.de say which is which; otherwise the order does."""
    endings = [name_ending(first), name_ending(second)]
    if endings[0] == endings[1] or not all(map(language_tag, endings)):
        return first, second
    chosen = choose(source, target, tuple(str(language_tag(ending)) for ending in endings))
    if chosen.count(None) == 1:
        raise InputError(
            f"{display_name(first)} and {display_name(second)} are named as {endings[0]} and "
            f"{endings[1]}, not {source} and {target}. Give other files, or rename them."
        )
    return (second, first) if chosen[0] == language_tag(endings[1]) else (first, second)


def _lines(sources: FilePath, targets: FilePath) -> Iterator[tuple[str, str]]:
    counts = [0, 0]
    unmatched_text = False  # blank lines at the end of one file shift nothing
    for source, target in zip_longest(read_lines(sources), read_lines(targets)):
        counts[0] += source is not None
        counts[1] += target is not None
        if source is not None and target is not None:
            yield source, target
        elif (source or target or "").strip():
            unmatched_text = True
    if unmatched_text:
        raise InputError(
            f"{display_name(sources)} has {counts[0]:,} lines but {display_name(targets)} has "
            f"{counts[1]:,}. Aligned files need one line each for every pair."
        )
