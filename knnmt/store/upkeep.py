"""Re-indexing and recalibration as a store grows and shrinks.

One thread of one process does this at a time, under a lock that readers and writers never take.
Each step works from a state that may be old by the time it commits, so it replaces only the
shards and tail rows that it started from.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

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
    KEYLESS,
    Entries,
    append_to_tail,
    as_segment,
    entry_type,
    read_blocks,
    read_tail,
    split_columns,
    unresident,
    write_segment,
)
from knnmt.store.shards import indexed_shard, write_shard

RETRAIN_GROWTH = 1.5  # times the entries that the index was trained for
RETRAIN_DEAD_SHARE = 0.1  # of the pairs
KEYED_SHARE = 0.02  # of a store of short codes may be additions that still have their keys
_MERGE_RATIO = 2  # a segment is merged with those after it until it is this many times their size

# Given a block of entries, a mask of those to keep.
Selection = Callable[[Entries], NDArray[np.bool_]]

_REVIVED = "SELECT pair FROM unencoded WHERE pair NOT IN masked"


def _rewritable(manifest: Manifest) -> list[ShardRecord]:
    """Largest first: the others are folded into that one."""
    shards = (shard for shard in manifest.shards if not shard.frozen and not shard.apart)
    return sorted(shards, key=lambda shard: -shard.entries)


def _keyed_apart(manifest: Manifest) -> list[ShardRecord]:
    return [shard for shard in manifest.shards if shard.apart and not shard.frozen]


def _has_too_many_keys(manifest: Manifest) -> bool:
    if manifest.key_dtype != "none" or manifest.imported:  # an import could not get them back
        return False
    keyed = sum(shard.entries for shard in _rewritable(manifest) if shard.index)
    return keyed > KEYED_SHARE * sum(shard.entries for shard in manifest.shards)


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
        shards, apart = _rewritable(manifest), _keyed_apart(manifest)
        dead = masked - manifest.masked_when_indexed
        is_indexed = any(shard.index for shard in shards + apart)
        if is_indexed and dead > RETRAIN_DEAD_SHARE * manifest.pair_rows:
            return self.retrain
        if tail > FLAT_LIMIT or len(shards) > 1:
            total = tail + sum(shard.entries for shard in shards)
            if shards and shards[0].index and total < RETRAIN_GROWTH * shards[0].trained_entries:
                return self.extend
            return self.retrain_additions if apart else self.retrain
        if _has_too_many_keys(manifest):
            return self.shed_keys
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

    def _entries(self, dtype: np.dtype[Any], segments: Iterable[Part]) -> Iterator[Entries]:
        for part in segments:
            check_part(self.folder, part)  # or damage would get a fresh checksum
            yield from read_blocks(self.folder / PARTS / part.name, dtype)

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
            blocks = chain(self._entries(entry_type(manifest), added), [tail])
            write_segment(segment, entry_type(manifest), blocks)
            shard = indexed_shard([*kept, seal(segment)], index, parts.make("index"))
            with self._replacing([main, *others], tail, [shard]):
                pass

    def shed_keys(self) -> None:
        """Leaves additions only their codes: in the main index, unless they have outgrown it."""
        with reading(self.folder) as (_, manifest):
            added = _rewritable(manifest)[0]
        assert added.index
        frozen = (shard for shard in manifest.shards if shard.frozen and not shard.apart)
        main = max([added, *frozen], key=lambda shard: shard.entries)
        assert main.index
        old, index = [main], open_index(self.folder, main.index)
        if main is not added:
            columns = [open_segment(self.folder, part) for part in added.segments]
            with unresident(*columns):
                old, index = [main, added], index.extended(list(map(as_segment, columns)))
        with new_parts(self.folder) as parts:
            segment = parts.make("segment")
            segments = [part for shard in old for part in shard.segments]
            write_segment(segment, KEYLESS, self._entries(KEYLESS, segments))
            shard = replace(indexed_shard([seal(segment)], index, parts.make("index")), frozen=True)
            with self._replacing(old, np.empty(0, KEYLESS), [shard]) as (_, manifest):
                if main is added and manifest.rule_state != "saved":  # codes give other distances
                    manifest.rule_state = "stale"

    def retrain_additions(self) -> None:
        self.retrain(only_additions=True)

    def retrain(
        self,
        *,
        recalibrate: bool = True,
        keep: Selection | None = None,
        only_additions: bool = False,
    ) -> None:
        """Rewrites the live entries (those that `keep` marks) as one segment under a new index.

        A shard that is kept apart is rewritten on its own, and only if it may lose entries.
        """
        with reading(self.folder) as (database, manifest):
            tail = read_tail(database, manifest)
            masked = read_ids(database, "SELECT pair FROM masked")
        is_masked = np.zeros(manifest.next_pair + 1, bool)  # the last is for entries with no pair
        is_masked[masked] = True
        merged, apart, dropped = _rewritable(manifest), [], masked
        for shard in manifest.shards:
            if shard in merged or not (keep or len(masked)):
                continue
            columns = [open_segment(self.folder, part)["pairs"] for part in shard.segments]
            dead = np.concatenate([pairs[is_masked[pairs]] for pairs in columns])
            if shard.frozen or only_additions:
                dropped = dropped[~np.isin(dropped, dead)]
            elif keep or len(dead):
                apart.append(shard)

        def live(shards: list[ShardRecord], *more: Entries) -> Iterator[Entries]:
            segments = [part for shard in shards for part in shard.segments]
            for entries in chain(self._entries(entry_type(manifest), segments), more):
                pairs = entries["pairs"]
                entries = entries[~is_masked[pairs]]
                yield entries[keep(entries)] if keep and len(entries) else entries

        with new_parts(self.folder) as parts:
            new = [
                replace(rewritten, apart=True)
                for shard in apart
                for rewritten in write_shard(parts, manifest, live([shard]), self.threads)
            ]
            new += write_shard(parts, manifest, live(merged, tail), self.threads)
            with self._replacing(apart + merged, tail, new) as (database, manifest):
                cleared = 0
                for pair in dropped.tolist():
                    if _has_pair(database, pair):  # replaced, and its correction may yet be removed
                        database.execute("INSERT OR IGNORE INTO unencoded VALUES (?)", (pair,))
                    else:
                        database.execute("DELETE FROM masked WHERE pair = ?", (pair,))
                        cleared += 1
                if not only_additions:  # or the other shards' dead would never add up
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
