"""Stores made from another toolkit's entries, which have no pairs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnmt.errors import InputError
from knnmt.models.model import Model
from knnmt.rule import Rule
from knnmt.store.build import Build, Progress, building_site, new_manifest, no_progress
from knnmt.store.database import reporting
from knnmt.store.datastore import Datastore
from knnmt.store.encoder import engine_for
from knnmt.store.index import Index
from knnmt.store.segments import KEYLESS, NO_PAIR, entry_type, make_entries, write_segment


@contextmanager
def _importing(
    path: str | os.PathLike[str],
    model: Model,
    key: str,
    key_dtype: str,
    index: str | None = None,
    threads: int | None = None,
) -> Iterator[Build]:
    folder = Path(path).resolve()
    with reporting(folder), building_site(folder) as site:
        manifest = new_manifest(model, key, key_dtype, index, raw_text=True)
        manifest.imported = True
        with engine_for(model, device="cpu", threads=threads, key=key) as engine:
            build = Build(site, manifest, engine)
            build.store_rows(())
            yield build


def _checked_values(values: NDArray[Any], model: Model) -> NDArray[Any]:
    if len(values) and not 0 <= values.min() <= values.max() < model.vocabulary_size:
        raise InputError(
            f"The store has token ids from {values.min()} to {values.max()}, but the model has "
            f"{model.vocabulary_size} tokens. Import it with the model that it was built with."
        )
    return values


def _require_width(width: int, model: Model) -> None:
    if width != model.key_width:
        raise InputError(
            f"Expected keys of width {model.key_width} (this model's decoder), got {width}. "
            "Import the store with the model that it was built with."
        )


def from_entries(
    path: str | os.PathLike[str],
    model: Model,
    blocks: Iterable[tuple[NDArray[Any], NDArray[Any]]],  # keys [n, width] and values [n]
    *,
    key: str,
    key_dtype: str = "int8",
    index: str | None = None,
    rule: Rule | None = None,
    threads: int | None = None,
    progress: Progress = no_progress,
) -> Datastore:
    """Streams keys and values into a store and indexes them."""
    with _importing(path, model, key, key_dtype, index, threads) as build:
        dtype = entry_type(build.manifest)

        def entries() -> Iterator[NDArray[Any]]:
            for keys, values in blocks:
                _require_width(keys.shape[1], model)
                if not np.isfinite(keys).all():
                    raise InputError("Some keys are not finite numbers. Is their type right?")
                floats = np.ascontiguousarray(keys, np.float32)
                yield make_entries(dtype, floats, _checked_values(values, model))

        segment = build.make("segment")
        write_segment(segment, dtype, entries())
        build.progress = progress
        build.finish(segment, rule=rule)
    return Datastore(path)


def from_index(
    path: str | os.PathLike[str],
    model: Model,
    faiss_index: Any,  # its ids are row numbers in `values`
    values: NDArray[Any],
    *,
    key: str,
    rule: Rule | None = None,
) -> Datastore:
    """Makes a store of short codes whose keys are gone."""
    _require_width(faiss_index.d, model)
    with _importing(path, model, key, "none") as build:
        entries = np.full(len(values), NO_PAIR, KEYLESS)
        entries["values"] = _checked_values(values, model)
        segment = build.make("segment")
        write_segment(segment, KEYLESS, [entries])
        build.finish(segment, Index.from_faiss(faiss_index), rule)
    return Datastore(path)
