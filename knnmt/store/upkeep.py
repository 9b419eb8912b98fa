"""Re-indexing and recalibration as a store grows and shrinks.

One thread of one process does this at a time, under a lock that readers and writers never take.
Each step works from a state that may be old by the time it commits, so it replaces only the
shards and tail rows that it started from.
"""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from knnmt.store.commit import new_parts, writing
from knnmt.store.database import reading, scalar, snapshot
from knnmt.store.edits import take_tail
from knnmt.store.encoder import Encoder
from knnmt.store.files import PARTS, lock, seal
from knnmt.store.generation import load_generation, open_index, open_segment, read_ids
from knnmt.store.index import FLAT_LIMIT
from knnmt.store.integrity import check_part
from knnmt.store.manifest import Identity, Manifest, Part, ShardRecord
from knnmt.store.rows import select
from knnmt.store.segments import (
    Entries,
    append_to_tail,
    as_segment,
    entry_type,
    read_blocks,
    read_tail,
    split_columns,
    write_segment,
)
from knnmt.store.shards import indexed_shard, write_shard

RETRAIN_GROWTH = 1.5  # times the entries that the index was trained for
RETRAIN_DEAD_SHARE = 0.1  # of the pairs
_MERGE_RATIO = 2  # a segment is merged with those after it until it is this many times their size

# Given a block of entries, a mask of those to keep.
Selection = Callable[[Entries], NDArray[np.bool_]]

_REVIVED = "SELECT pair FROM unencoded WHERE pair NOT IN masked"


def _rewritable(manifest: Manifest) -> list[ShardRecord]:
    """Largest first: the others are folded into that one."""
    shards = (shard for shard in manifest.shards if not shard.frozen)
    return sorted(shards, key=lambda shard: -shard.entries)


def _has_pair(database: sqlite3.Connection, pair: int) -> bool:
    return bool(scalar(database, "SELECT count(*) FROM pairs WHERE id = ?", pair))


@dataclass
class Upkeep:
    folder: Path
    identity: Identity
    encoder: Callable[[], Encoder]  # loads the model, which most steps do not need
    threads: int | None

    def next_step(self) -> Callable[[], None] | None:
        with reading(self.folder) as (database, manifest):
            tail = scalar(database, "SELECT sum(entries) FROM tail")
            masked = scalar(database, "SELECT count(*) FROM masked")
            if scalar(database, f"SELECT EXISTS ({_REVIVED})"):
                return self.encode_revived
        shards = _rewritable(manifest)
        dead = masked - manifest.masked_when_indexed
        is_indexed = any(shard.index for shard in shards)
        if is_indexed and dead > RETRAIN_DEAD_SHARE * manifest.pair_rows:
            return self.retrain
        if tail > FLAT_LIMIT or len(shards) > 1:
            total = tail + sum(shard.entries for shard in shards)
            if shards and shards[0].index and total < RETRAIN_GROWTH * shards[0].trained_entries:
                return self.extend
            return self.retrain
        return self.recalibrate if manifest.rule_state == "stale" else None

    def run(self, *, wait: bool) -> None:
        """Takes every step that is due. Without `wait`, leaves them to whoever is already at it."""
        # Looking again after unlocking catches a writer that came just before the unlock.
        while self.next_step():
            with lock(self.folder / PARTS, wait=wait) as locked:
                if not locked:
                    return
                while step := self.next_step():
                    step()

    def _entries(self, manifest: Manifest, segments: Iterable[Part]) -> Iterator[Entries]:
        for part in segments:
            check_part(self.folder, part)  # or damage would get a fresh checksum
            yield from read_blocks(self.folder / PARTS / part.name, entry_type(manifest))

    @contextmanager
    def _replacing(
        self, old: list[ShardRecord], tail: Entries, new: list[ShardRecord]
    ) -> Iterator[tuple[sqlite3.Connection, Manifest]]:
        with writing(self.folder, self.identity) as (database, manifest):
            manifest.shards = [shard for shard in manifest.shards if shard not in old] + new
            for pair in np.unique(tail["pairs"]).tolist():
                if not database.execute("DELETE FROM tail WHERE pair = ?", (pair,)).rowcount:
                    database.execute("INSERT INTO masked VALUES (?)", (pair,))  # removed meanwhile
            yield database, manifest

    def extend(self) -> None:
        """Puts the tail and any other shards into the largest shard's index, as it is trained."""
        with reading(self.folder) as (database, manifest):
            tail = read_tail(database, manifest)
        main, *others = _rewritable(manifest)
        assert main.index
        added = [part for shard in others for part in shard.segments]
        columns = [open_segment(self.folder, part) for part in added]
        if len(tail):
            columns.append(split_columns(tail))
        index = open_index(self.folder, main.index).extended(list(map(as_segment, columns)))

        # Merging keeps the rows in order, and the number of segments logarithmic.
        kept, size = list(main.segments), index.size - main.entries
        while kept:
            last = len(open_segment(self.folder, kept[-1])["values"])
            if last >= _MERGE_RATIO * size:
                break
            added.insert(0, kept.pop())
            size += last
        with new_parts(self.folder) as parts:
            segment = parts.make("segment")
            blocks = chain(self._entries(manifest, added), [tail])
            write_segment(segment, entry_type(manifest), blocks)
            shard = indexed_shard([*kept, seal(segment)], index, parts.make("index"))
            with self._replacing([main, *others], tail, [shard]):
                pass

    def retrain(self, *, recalibrate: bool = True, keep: Selection | None = None) -> None:
        """Rewrites the live entries (those that `keep` marks) as one segment under a new index."""
        with reading(self.folder) as (database, manifest):
            tail = read_tail(database, manifest)
            masked = read_ids(database, "SELECT pair FROM masked")
        old = _rewritable(manifest)
        dropped = masked
        for shard in manifest.shards:
            for part in shard.segments if shard.frozen else ():
                dropped = dropped[~np.isin(dropped, open_segment(self.folder, part)["pairs"])]
        is_masked = np.zeros(manifest.next_pair + 1, bool)  # the last is for entries with no pair
        is_masked[masked] = True

        def live() -> Iterator[Entries]:
            segments = [part for shard in old for part in shard.segments]
            for entries in chain(self._entries(manifest, segments), [tail]):
                entries = entries[~is_masked[entries["pairs"]]]
                yield entries[keep(entries)] if keep and len(entries) else entries

        with new_parts(self.folder) as parts:
            new = write_shard(parts, manifest, live(), self.threads)
            with self._replacing(old, tail, new) as (database, manifest):
                cleared = 0
                for pair in dropped.tolist():
                    if _has_pair(database, pair):  # replaced, and its correction may yet be removed
                        database.execute("INSERT OR IGNORE INTO unencoded VALUES (?)", (pair,))
                    else:
                        database.execute("DELETE FROM masked WHERE pair = ?", (pair,))
                        cleared += 1
                manifest.masked_when_indexed = len(masked) - cleared
                if recalibrate and manifest.rule_state != "saved":
                    manifest.rule_state = "stale"

    def encode_revived(self) -> None:
        """Restores entries that retraining dropped while their pair was replaced."""
        with reading(self.folder) as (database, manifest):
            rows = list(select(database, f"id IN ({_REVIVED}) ORDER BY id"))
        blocks = self.encoder().encode(rows, Counter())
        head, fits_tail = take_tail(blocks)
        with new_parts(self.folder) as parts:
            new = []
            if not fits_tail:
                new = write_shard(parts, manifest, chain(head, blocks), self.threads)
            with writing(self.folder, self.identity) as (database, manifest):
                manifest.shards += new
                for row in rows:
                    database.execute("DELETE FROM unencoded WHERE pair = ?", (row.id,))
                    if new and not _has_pair(database, row.id):
                        database.execute("INSERT INTO masked VALUES (?)", (row.id,))
                for entries in head if fits_tail else ():
                    if _has_pair(database, int(entries["pairs"][0])):
                        append_to_tail(database, entries)

    def recalibrate(self) -> None:
        from knnmt.store.calibration import calibrate

        encoder = self.encoder()
        # Sampled first: a pair added in between must not be held out of a state that lacks it.
        with snapshot(self.folder) as (database, _):
            held_out = encoder.held_out(database)
        generation = load_generation(self.folder)
        rule = calibrate(encoder.engine, generation.shards, generation.removed, held_out)
        with writing(self.folder, self.identity) as (_, manifest):
            if manifest.rule_state == "stale":  # the user may have saved one meanwhile
                manifest.rule, manifest.rule_state = rule.to_json(), "calibrated"
