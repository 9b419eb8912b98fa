"""One whole state of a store, loaded for searching."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from knnmt.memory import Memory, Shard
from knnmt.rule import Rule
from knnmt.store.database import DamagedStoreError, DamageError, reading
from knnmt.store.files import PARTS
from knnmt.store.index import FLAT_LIMIT, Index
from knnmt.store.integrity import check_part
from knnmt.store.manifest import Emphasis, Manifest, Part, ShardRecord
from knnmt.store.segments import (
    Columns,
    as_segment,
    entry_type,
    map_segment,
    read_tail,
    split_columns,
)

if TYPE_CHECKING:
    from knnmt.distributed.shards import Holders

Terms = dict[Emphasis, bytes]  # a packed entry for each

_TERM_REACH = 3.0  # times the rule's scale


@dataclass(frozen=True)
class Generation:
    manifest: Manifest
    shards: list[Shard]  # the manifest's (as one, if a cluster holds them), then the tail
    columns: list[Columns]  # of every segment, in the order of the entries' numbers
    removed: NDArray[np.int32]  # pairs whose entries must not be retrieved
    terms: Terms  # copies of the emphasised entries, which are numbered last

    @cached_property
    def memory(self) -> Memory:
        rule, shards = Rule.from_json(self.manifest.rule), list(self.shards)
        if self.terms:
            replaced = np.array([each.replaced_token for each in self.terms], np.int32)
            segments = list(map(as_segment, self._term_columns))
            shards.append(Shard(segments, None, replaced, _TERM_REACH * rule.scale))
        return Memory(shards, rule, self.removed)

    @cached_property
    def _term_columns(self) -> list[Columns]:
        entries = np.frombuffer(b"".join(self.terms.values()), entry_type(self.manifest))
        return [split_columns(entries)]

    def read(self, name: str, entries: NDArray[Any]) -> NDArray[np.int32]:
        """The values, pairs or positions of these entry numbers; -1 where there is none."""
        found, start = np.full(entries.shape, -1, np.int32), 0
        for columns in self.columns + self._term_columns:
            end = start + len(columns[name])
            here = (entries >= start) & (entries < end)
            found[here] = columns[name][entries[here] - start]
            start = end
        return found

    def locate(self, entries: NDArray[Any]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The pair id and position of each entry number."""
        return self.read("pairs", entries), self.read("positions", entries)


def read_ids(database: sqlite3.Connection, query: str) -> NDArray[np.int32]:
    return np.fromiter((id for (id,) in database.execute(query)), np.int32)


def open_segment(folder: Path, part: Part) -> Columns:
    check_part(folder, part)
    return _map_unchecked(folder, part)


def _map_unchecked(folder: Path, part: Part) -> Columns:
    return map_segment(folder / PARTS / part.name, part.files)


def open_index(folder: Path, part: Part) -> Index:
    check_part(folder, part)
    return Index.load(folder / PARTS / part.name)


def open_shard(folder: Path, record: ShardRecord, columns: list[Columns] | None = None) -> Shard:
    """`columns` are its segments, if they are open already."""
    columns = columns or [open_segment(folder, part) for part in record.segments]
    index = open_index(folder, record.index) if record.index else None
    return Shard([as_segment(segment) for segment in columns], index)


def with_current_parts[Result](folder: Path, attempt: Callable[[], Result]) -> Result:
    """Runs `attempt` again whenever it fails because re-indexing took its files away."""
    while True:
        with reading(folder) as (_, before):
            pass
        try:
            return attempt()
        except DamageError, DamagedStoreError, OSError, RuntimeError:  # Faiss raises the last
            with reading(folder) as (_, after):
                if after.parts == before.parts:
                    raise


def _load_terms(manifest: Manifest, columns: list[Columns], previous: Generation | None) -> Terms:
    """Those of the emphasised entries that still exist, with their keys."""
    dtype, found, searched = entry_type(manifest), {}, set()
    if previous and entry_type(previous.manifest) == dtype:
        found, searched = dict(previous.terms), set(map(id, previous.columns))
    missing = {each[:2]: each for each in manifest.emphasized if each not in found}
    for own in reversed(columns):  # corrections are recent
        if missing and "keys" in own and id(own) not in searched:
            for row in np.flatnonzero(np.isin(own["pairs"], [pair for pair, _ in missing])):
                if each := missing.pop((own["pairs"][row], own["positions"][row]), None):
                    fields = tuple(own[name][row] for name in dtype.names or ())
                    found[each] = np.array(fields, dtype).tobytes()
    return {each: found[each] for each in manifest.emphasized if each in found}


def load_generation(
    folder: Path, previous: Generation | None = None, holders: Holders | None = None
) -> Generation:
    """The latest state. Shards that `previous` already has are not loaded again.

    Given `holders`, it is they who check, load and search the manifest's shards.
    """
    map_part = _map_unchecked if holders else open_segment

    def load_shard(record: ShardRecord, columns: list[Columns]) -> Shard:
        if previous and record in previous.manifest.shards:
            return previous.shards[previous.manifest.shards.index(record)]
        return open_shard(folder, record, columns)

    def attempt() -> Generation:
        with reading(folder) as (database, manifest):
            if previous and previous.manifest == manifest:
                return previous
            removed = read_ids(database, "SELECT pair FROM masked")
            tail = read_tail(database, manifest)
        mapped = {}
        if previous:
            names = (part.name for shard in previous.manifest.shards for part in shard.segments)
            mapped = dict(zip(names, previous.columns, strict=False))
        shards, columns = holders.hold(manifest) if holders else [], []
        for record in manifest.shards:
            own = [mapped.get(part.name) or map_part(folder, part) for part in record.segments]
            shards += [] if holders else [load_shard(record, own)]
            columns += own
        tail = tail[~np.isin(tail["pairs"], removed)]
        for start in range(0, len(tail), FLAT_LIMIT):  # more than once only until upkeep is done
            columns.append(split_columns(tail[start : start + FLAT_LIMIT]))
            shards.append(Shard([as_segment(columns[-1])]))
        terms = _load_terms(manifest, columns, previous)
        return Generation(manifest, shards, columns, removed, terms)

    return with_current_parts(folder, attempt)
