"""General sentences that show how a model usually behaves, in a file for each source language.

A language model wrote them for this project. They are only ever a model's input.
"""

from __future__ import annotations

from importlib.resources import files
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


def probe_pairs(
    engine: Engine, language: str, count: int | None = None
) -> list[tuple[list[int], list[int]]]:
    """The first `count` sentences and the model's own translations of them, as ids."""
    model = engine.model
    text = files().joinpath(f"{language}.txt").read_text("utf-8").splitlines()[:count]
    sources = [ids[: model.max_source_length] for ids in model.tokenizer.encode_sources(text)]
    found = engine.run(
        Search(ids, Options(beam=1, exact=True, max_length=2 * len(ids))) for ids in sources
    )
    return [(ids, best.tokens) for ids, (best,) in zip(sources, found, strict=True)]


def probe_keys(engine: Engine, language: str, count: int | None = None) -> Floats:
    """The engine's keys along those translations, [tokens, width]."""
    traces = engine.run(Force(*pair, keys=True) for pair in probe_pairs(engine, language, count))
    return np.concatenate([trace.keys for trace in traces])
