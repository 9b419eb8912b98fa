"""Looking into a store: its summary, its health, and where an entry came from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnmt.pair import Pair
from knnmt.store.database import DamageError, connect, reading, scalar, snapshot
from knnmt.store.encoder import Encoder
from knnmt.store.files import DATABASE, lock, size_on_disk
from knnmt.store.generation import Generation, open_segment, read_ids, with_current_parts
from knnmt.store.integrity import check_database, check_part, has_stamp, stamp, vouch_for_database
from knnmt.store.manifest import FORMAT_VERSION, Manifest
from knnmt.store.rows import LIVE, select
from knnmt.text import normalize

_LISTED_ORIGINS = 100
_SEARCH_BLOCK = 2048  # pairs
_USUAL_TOKENS = 128  # of a pair


class Provenance(NamedTuple):
    """The stored sentence that an entry was made from."""

    pair_id: int
    pair: Pair
    pieces: list[str]  # the target as the model saw it, a string for each token
    position: int  # of the entry's token in `pieces`


def open_checked(folder: Path, *, parts: bool = True) -> Manifest:
    """The manifest, once every file that changed since it was last checked has passed.

    Without `parts`, those are left to whoever searches them.
    """

    def attempt() -> Manifest:
        with reading(folder) as (_, manifest):
            pass
        if not has_stamp(folder / DATABASE):
            with lock(folder):  # a writer may be between its commit and its stamp
                vouch_for_database(folder)
        for part in manifest.parts if parts else ():
            check_part(folder, part)
        return manifest

    return with_current_parts(folder, attempt)


def verify(folder: Path) -> None:
    def attempt() -> None:
        try:
            with snapshot(folder) as (database, manifest):
                check_database(database, manifest)
        except DamageError:
            stamp(folder / DATABASE, "damaged")
            raise
        for part in manifest.parts:
            check_part(folder, part, trust_stamps=False)

    with_current_parts(folder, attempt)


def summarize(folder: Path) -> dict[str, Any]:
    def attempt() -> dict[str, Any]:
        with reading(folder) as (database, manifest):
            masked = read_ids(database, "SELECT pair FROM masked")
            replaced = scalar(database, "SELECT count(*) FROM masked JOIN pairs ON id = pair")
            tail = scalar(database, "SELECT sum(entries) FROM tail WHERE pair NOT IN masked")
            groups = database.execute(
                f"SELECT origin, count(*), sum(synthetic) FROM pairs WHERE {LIVE} "
                "GROUP BY origin ORDER BY 2 DESC, 1"
            ).fetchall()
        dead = sum(
            int(np.isin(open_segment(folder, part)["pairs"], masked).sum())
            for shard in manifest.shards
            for part in (shard.segments if len(masked) else ())
        )
        identity = manifest.identity
        shards = sorted(manifest.shards, key=lambda shard: -shard.entries)
        return {
            "pairs": manifest.pair_rows - replaced,
            "entries": sum(shard.entries for shard in shards) - dead + tail,
            "model": identity.model,
            "source": identity.source,
            "target": identity.target,
            "revision": identity.revision,
            "fingerprint": identity.fingerprint,
            "text_version": identity.text_version,
            "key": identity.key,
            "key_width": identity.key_width,
            "key_dtype": manifest.key_dtype,
            "index": " + ".join(dict.fromkeys(shard.description for shard in shards)) or "flat",
            "shards": len(shards),
            "rule": {name: each for name, each in manifest.rule.items() if name != "domain"},
            "rule_state": manifest.rule_state,
            "synthetic_pairs": sum(synthetic for _, _, synthetic in groups),
            "replaced_pairs": replaced,
            "recent_entries": tail,
            "dead_entries": dead,
            "origins": {
                origin: count for origin, count, _ in groups[:_LISTED_ORIGINS] if origin is not None
            },
            "imported": manifest.imported,
            "bytes": size_on_disk(folder),
            "format": FORMAT_VERSION,
            "generation": manifest.generation,
        }

    return with_current_parts(folder, attempt)


def search_pairs(folder: Path, text: str) -> Iterator[Pair]:
    """Reads a block at a time, because commits wait for a reader."""
    wanted = normalize(text).casefold()

    def holds(side: str) -> bool:
        return wanted in normalize(side).casefold()

    with reading(folder) as (_, manifest):
        starts = range(0, manifest.next_pair, _SEARCH_BLOCK)
    clause = f"id BETWEEN ? AND ? AND {LIVE} AND (holds(source) OR holds(target)) ORDER BY id DESC"
    for start in reversed(starts):
        with connect(folder) as database:
            database.create_function("holds", 1, holds)
            rows = list(select(database, clause, start, start + _SEARCH_BLOCK - 1))
        yield from (row.pair for row in rows)


def _stored_tokens(
    generation: Generation, pairs: NDArray[np.int32], first_entries: NDArray[Any]
) -> dict[int, list[int]]:
    """Those of each pair's tokens that still lie where its first entry would put them."""
    steps = np.arange(_USUAL_TOKENS)
    entries = first_entries[:, None] + steps
    owners, positions = generation.locate(entries)
    in_place = (owners == pairs[:, None]) & (positions == steps)
    tokens = zip(pairs.tolist(), generation.read("values", entries), in_place, strict=True)
    return {pair: values[own.cumprod() > 0].tolist() for pair, values, own in tokens}


def trace_entries(
    folder: Path, generation: Generation, encoder: Encoder, entries: NDArray[Any]
) -> list[Provenance | None]:
    pairs, positions = generation.locate(entries)
    ids, places = np.unique(pairs, return_index=True)
    stored = _stored_tokens(generation, ids, (entries - positions)[places])
    with connect(folder) as database:
        rows = [row for id in stored for row in select(database, "id = ?", id)]
    found = {row.id: (row.pair, encoder.pieces(row, stored[row.id])) for row in rows}
    return [
        Provenance(id, *found[id], position) if id in found else None
        for id, position in zip(pairs.tolist(), positions.tolist(), strict=True)
    ]
