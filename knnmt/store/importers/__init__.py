"""Stores of other kNN-MT toolkits: the paper's own code, knn-box and knn-transformers."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnmt.errors import InputError
from knnmt.models import Model
from knnmt.rule import Rule
from knnmt.store.build import Progress, no_progress, require_vacant
from knnmt.store.datastore import Datastore
from knnmt.store.foreign import from_entries, from_index
from knnmt.store.importers.key_type import choose_key
from knnmt.store.importers.layouts import Dump, Layout, find_layout


class Imported(NamedTuple):
    store: Datastore
    toolkit: str
    has_keys: bool  # otherwise only the index's short codes were left
    dropped: int  # rows that were never filled, or that hold padding


def import_store(
    path: str | os.PathLike[str],
    origin: str | os.PathLike[str],
    model: Model,
    *,
    faiss_index: str | os.PathLike[str] | None = None,
    key: str | None = None,
    key_dtype: str = "int8",
    index: str | None = None,
    rule: Rule | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Makes a store at `path` from the folder, file or file prefix `origin`, which is only read.

    `faiss_index` is needed only where the keys are gone and the index is not in its usual place.
    `key` is the decoder state that the keys are; by default it is read off the keys themselves.
    """
    require_vacant(Path(path).resolve())
    try:
        layout = find_layout(Path(origin), model)
        if layout.keys and layout.values:
            key = choose_key(model, _sample(layout.keys), key, layout.usual_key)
            store = from_entries(
                path,
                model,
                _filled_rows(layout.keys, layout.values, model),
                key=key,
                key_dtype=key_dtype,
                index=index,
                rule=rule,
                threads=threads,
                progress=progress or no_progress,
            )
            rows = layout.values.rows
        else:
            key = choose_key(model, None, key, layout.usual_key)
            codes, values, rows = _read_codes(layout, faiss_index, model)
            store = from_index(path, model, codes, values, key=key, rule=rule)
    except OSError as error:
        raise InputError(f'Cannot read "{error.filename or origin}": {error.strerror}.') from error
    return Imported(store, layout.toolkit, bool(layout.keys), rows - store.info()["entries"])


def _sample(keys: Dump) -> NDArray[Any]:
    """The first filled rows."""
    for block in keys.blocks():
        if len(filled := block[block.any(axis=1)]):
            return filled
    raise InputError(f'"{keys.path}" holds only zeros: its build stopped before the first entry.')


def _filled_rows(keys: Dump, values: Dump, model: Model) -> Iterator[tuple[NDArray, NDArray]]:
    """A row that was never written has a zero key. Its token proves nothing: Marian's eos is 0."""
    for key_block, value_block in zip(keys.blocks(), values.blocks(), strict=True):
        tokens = value_block.ravel()
        kept = key_block.any(axis=1) & (tokens != model.tokens.pad)
        if kept.any():
            yield key_block[kept], tokens[kept]


def _read_codes(
    layout: Layout, given: str | os.PathLike[str] | None, model: Model
) -> tuple[Any, NDArray[Any], int]:
    """An index whose ids are rows, those rows' tokens, and how many entries it had."""
    from knnmt.store.importers.codes import list_ids, read_index, renumber

    path = Path(given) if given else layout.index
    if path is None:
        raise InputError(
            f"This {layout.toolkit} store has values, but neither keys nor an index beside them. "
            "Give its index with --faiss-index."
        )
    index = read_index(path)
    ids = list_ids(index)
    if layout.values is None:  # the paper's --use-faiss-only
        if len(np.unique(ids)) == len(ids):
            raise InputError(
                f'The ids in "{path}" are row numbers, not tokens. Import the values file that '
                "goes with it, and give the index with --faiss-index."
            )
        tokens, kept = ids, np.ones(len(ids), bool)
    else:
        values = np.concatenate(list(layout.values.blocks())).ravel()
        if not 0 <= ids.min() <= ids.max() < len(values) or len(np.unique(ids)) < len(ids):
            raise InputError(
                f'The ids in "{path}" are not rows of "{layout.values.path}". '
                "Give the index and the values of one store."
            )
        # Without keys, unwritten rows show only as a run of token 0, after the last eos.
        written = len(np.trim_zeros(values, "b")) + (model.tokens.eos == 0)
        tokens, kept = values[ids], ids < written
    kept &= tokens != model.tokens.pad
    renumber(index, kept)
    return index, tokens[kept], len(ids)
