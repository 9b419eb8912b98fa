"""General sentences that show how a model usually behaves, in a file for each source language.

A language model wrote them for this project. They are only ever a model's input.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib.resources import files
from random import Random
from typing import TYPE_CHECKING

import numpy as np

from knnmt.models.spec import Floats
from knnmt.options import Options
from knnmt.requests import Force, Search

if TYPE_CHECKING:
    from knnmt.engine import Engine

LANGUAGES = frozenset(
    each.name.removesuffix(".txt") for each in files().iterdir() if each.name.endswith(".txt")
)


def sentences(language: str) -> list[str]:
    return files().joinpath(f"{language}.txt").read_text("utf-8").splitlines()


def with_marks(lines: Sequence[str]) -> list[str]:
    """Puts some words of every second line in quotes or brackets.

    A decoder remembers an open mark in directions of its own, which plain text does not show.
    """
    random, marked = Random(0), list(lines)
    for turn, line in enumerate(lines[1::2]):
        words = list(re.finditer(r"\w+", line))
        last = len(words) - 1 if turn % 2 else random.randrange(len(words))
        first = max(last - random.randrange(4), 0)
        start, end = (0, len(line)) if turn % 6 == 3 else (words[first].start(), words[last].end())
        opening, closing = "()" if turn % 3 == 1 else '""'
        marked[2 * turn + 1] = f"{line[:start]}{opening}{line[start:end]}{closing}{line[end:]}"
    return marked


def probe_pairs(engine: Engine, text: Sequence[str]) -> list[tuple[list[int], list[int]]]:
    """The sentences and the model's own translations of them, as ids."""
    model = engine.model
    sources = [ids[: model.max_source_length] for ids in model.tokenizer.encode_sources(text)]
    found = engine.run(
        Search(ids, Options(beam=1, exact=True, max_length=2 * len(ids))) for ids in sources
    )
    return [(ids, best.tokens) for ids, (best,) in zip(sources, found, strict=True)]


def probe_keys(engine: Engine, text: Sequence[str]) -> Floats:
    """The engine's keys along those translations, [tokens, width]."""
    traces = engine.run(Force(*pair, keys=True) for pair in probe_pairs(engine, text))
    return np.concatenate([trace.keys for trace in traces])
