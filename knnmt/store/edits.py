"""Adding and removing pairs. Each call is one transaction, and slow work comes before it."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, groupby
from pathlib import Path

from knnmt.pair import Pair
from knnmt.store.build import Progress
from knnmt.store.commit import new_parts, writing
from knnmt.store.database import connect, create_tables, reading, scratch
from knnmt.store.emphasis import MOST_ENTRIES, MOST_NEW_SOURCES, find_terms
from knnmt.store.encoder import Encoder, warn_of_skipped
from knnmt.store.generation import Generation
from knnmt.store.index import FLAT_LIMIT
from knnmt.store.manifest import Emphasis, Manifest
from knnmt.store.matching import by_context, date_order, live_rows, settle
from knnmt.store.rows import (
    PairLike,
    Row,
    as_pair,
    insert,
    microseconds,
    new_rows,
    select,
    text_key,
)
from knnmt.store.segments import Entries, append_to_tail
from knnmt.store.shards import write_shard


@dataclass(frozen=True)
class AddReport:
    added: int
    replaced: int  # earlier translations that the new pairs corrected
    unchanged: int  # already in the store, from the same origin
    blank: int  # left out
    too_long: int  # added, but as exact matches only


def _judge(new: list[Row], held: list[Row], now: int | None) -> list[Row]:
    """What to store of the new translations of one source in one context.

    `now` is None for an import, and otherwise the date for corrections that have none.
    """

    def content(row: Row, date: int | None) -> tuple[object, ...]:
        return row.source, row.target, row.origin, row.synthetic, date

    if all(row.synthetic for row in new):  # these correct nothing, so they are an import
        now = None
    known = {content(row, date) for row in held for date in (row.date, None)}
    has_rival = bool({row.target_key for row in held} - {row.target_key for row in new})
    if all(content(row, row.date) in known for row in new) and (now is None or not has_rival):
        return []
    latest = max(map(date_order, held), default=-float("inf"))
    return [
        row._replace(correction=1, date=now if row.date is None else row.date)
        if now is not None and not row.synthetic and (row.date is None or row.date >= latest)
        else row
        for row in new
    ]


def _stage(
    folder: Path, staged: sqlite3.Connection, rows: Iterable[Row], *, correction: bool
) -> tuple[int, int]:
    """Fills `staged` with the rows to store; returns how many were given and how many those are."""
    now = microseconds(datetime.now(UTC)) if correction else None
    with closing(scratch()) as given, connect(folder) as database:
        for each in (given, staged):
            create_tables(each)
            each.execute("BEGIN")
        count, kept = insert(given, rows), 0
        ordered = select(given, "true ORDER BY source_key")
        for key, group in groupby(ordered, key=lambda row: row.source_key):
            held = by_context(live_rows(database, key))
            for context, new in by_context(group).items():
                kept += insert(staged, _judge(new, held[context], now))
    return count, kept


def _numbered(blocks: Iterable[Entries], first: int) -> Iterator[Entries]:
    for entries in blocks:
        entries["pairs"] += first
        yield entries


def _new_terms(
    folder: Path, staged: sqlite3.Connection, encoder: Encoder, generation: Callable[[], Generation]
) -> list[Emphasis]:
    rows = list(select(staged, "correction ORDER BY id"))
    with connect(folder) as database:
        replacing = {
            row.id
            for row in rows
            for held in by_context(live_rows(database, row.source_key))[row.context]
            if held.target_key != row.target_key
        }
    if len(rows) > MOST_NEW_SOURCES:
        rows = [row for row in rows if row.id in replacing]
    return find_terms(encoder, generation(), rows, replacing) if rows else []


def take_tail(blocks: Iterator[Entries]) -> tuple[list[Entries], bool]:
    """The first blocks, and whether they are all there is and few enough for the tail."""
    taken, size = [], 0
    for entries in blocks:
        taken.append(entries)
        size += len(entries)
        if size > FLAT_LIMIT:
            return taken, False
    return taken, True


def add(
    folder: Path,
    opened: Manifest,
    encoder: Callable[[], Encoder],
    generation: Callable[[], Generation],
    pairs: Iterable[PairLike],
    *,
    correction: bool,
    threads: int | None,
    progress: Progress,
) -> tuple[AddReport, bool]:
    """Also returns whether the pairs were so many that they got a shard of their own."""
    counts: Counter[str] = Counter()

    def reserve_ids(manifest: Manifest) -> int:
        manifest.next_pair += given
        return manifest.next_pair - given

    def store_rows(database: sqlite3.Connection, manifest: Manifest, first: int) -> None:
        rows = select(staged, "true ORDER BY id")
        numbered = (row._replace(id=first + row.id, batch=first) for row in rows)
        manifest.pair_rows += insert(database, numbered)
        for (key,) in staged.execute("SELECT DISTINCT source_key FROM pairs"):
            counts["replaced"] += settle(database, key)

    def encoded() -> Iterator[Entries]:
        blocks = encoder().encode(select(staged, "true ORDER BY id"), counts)
        for done, entries in enumerate(blocks, 1):
            progress("Encoding", done, kept)
            yield entries

    with closing(scratch()) as staged:
        given, kept = _stage(folder, staged, new_rows(pairs, counts), correction=correction)
        blocks = encoded() if kept else iter(())
        head, fits_tail = take_tail(blocks)
        if not fits_tail:
            with writing(folder, opened.identity) as (_, manifest):
                first = reserve_ids(manifest)
            with new_parts(folder) as parts:
                blocks = _numbered(chain(head, blocks), first)
                shards = write_shard(parts, manifest, blocks, threads)
                with writing(folder, opened.identity) as (database, manifest):
                    store_rows(database, manifest, first)
                    manifest.shards += shards
        elif kept:
            terms = _new_terms(folder, staged, encoder(), generation)
            with writing(folder, opened.identity) as (database, manifest):
                first = reserve_ids(manifest)
                store_rows(database, manifest, first)
                for entries in _numbered(head, first):
                    append_to_tail(database, entries)
                manifest.emphasized += [each._replace(pair=first + each.pair) for each in terms]
                del manifest.emphasized[:-MOST_ENTRIES]
    warn_of_skipped(counts)
    report = AddReport(kept, counts["replaced"], given - kept, counts["blank"], counts["too_long"])
    return report, not fits_tail


def delete_rows(database: sqlite3.Connection, manifest: Manifest, rows: list[Row]) -> None:
    for row in rows:
        database.execute("DELETE FROM pairs WHERE id = ?", (row.id,))
        has_no_segment = any(
            database.execute(f"DELETE FROM {table} WHERE pair = ?", (row.id,)).rowcount
            for table in ("tail", "unencoded")
        )
        if has_no_segment:
            database.execute("DELETE FROM masked WHERE pair = ?", (row.id,))
        else:
            database.execute("INSERT OR IGNORE INTO masked VALUES (?)", (row.id,))
    manifest.pair_rows -= len(rows)
    gone = {row.id for row in rows}
    manifest.emphasized = [each for each in manifest.emphasized if each.pair not in gone]
    for key in {row.source_key for row in rows}:
        settle(database, key)


def remove(
    folder: Path,
    opened: Manifest,
    items: Iterable[str | PairLike],
    origin: str | None,
    *,
    dry_run: bool,
) -> list[Pair]:
    # source key -> (target key, context), where None matches any
    wanted: dict[bytes, set[tuple[bytes | None, str | None]]] = {}
    for item in items:
        if isinstance(item, str):
            wanted.setdefault(text_key(item), set()).add((None, None))
        else:
            pair = as_pair(item)
            pattern = text_key(pair.target), pair.context or None
            wanted.setdefault(text_key(pair.source), set()).add(pattern)

    def matches(database: sqlite3.Connection) -> list[Row]:
        rows = set() if origin is None else set(select(database, "origin = ?", origin))
        for key, patterns in wanted.items():
            for row in select(database, "source_key = ?", key):
                if patterns & {(None, None), (row.target_key, None), (row.target_key, row.context)}:
                    rows.add(row)
        return sorted(rows)

    if dry_run:
        with reading(folder) as (database, _):
            rows = matches(database)
    else:
        with writing(folder, opened.identity) as (database, manifest):
            rows = matches(database)
            delete_rows(database, manifest, rows)
    return [row.pair for row in rows]
