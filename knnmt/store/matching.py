"""Which of a source's translations counts: exact matches, and what a correction replaces."""

import math
import sqlite3
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from knnmt.store.rows import LIVE, Row, select, text_key

_KEYS_IN_A_QUERY = 512  # SQLite before 3.32 takes 999 parameters


def live_rows(database: sqlite3.Connection, source_key: bytes) -> list[Row]:
    return list(select(database, f"source_key = ? AND {LIVE}", source_key))


def by_context(rows: Iterable[Row]) -> dict[str | None, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.context].append(row)
    return groups


def date_order(row: Row) -> float:
    return -math.inf if row.date is None else row.date


def stored_translations(
    database: sqlite3.Connection, sources: Sequence[str], contexts: Sequence[str | None]
) -> list[str | None]:
    keys = list(map(text_key, sources))
    distinct = list(set(keys))
    held: dict[bytes, list[Row]] = defaultdict(list)
    for start in range(0, len(distinct), _KEYS_IN_A_QUERY):
        some = distinct[start : start + _KEYS_IN_A_QUERY]
        for row in select(
            database, f"source_key IN ({','.join('?' * len(some))}) AND {LIVE}", *some
        ):
            if not row.synthetic:
                held[row.source_key].append(row)
    return [
        _preferred(held[key], context) if key in held else None
        for key, context in zip(keys, contexts, strict=True)
    ]


def _preferred(rows: list[Row], context: str | None) -> str:
    """Same context first, then a correction, then the latest date, then the commonest."""
    rows = by_context(rows).get(context or None, rows)
    counts = Counter(row.target_key for row in rows)
    best = max(
        rows,
        key=lambda row: (row.correction, date_order(row), counts[row.target_key], row.id),
    )
    return unicodedata.normalize("NFC", best.target)


def settle(database: sqlite3.Connection, source_key: bytes) -> int:
    """Masks the translations of a source that a correction replaces, and unmasks the others.

    Returns how many were newly masked.
    """
    masked = 0
    for rows in by_context(select(database, "source_key = ?", source_key)).values():
        latest = {
            row.target_key: row.batch
            for row in sorted(rows, key=lambda row: row.batch)
            if row.correction
        }
        # Whatever a row's target, one of these is the latest correction that differs from it.
        rivals = sorted(latest.items(), key=lambda item: item[1])[-2:]
        for row in rows:
            if any(key != row.target_key and batch > row.batch for key, batch in rivals):
                query = "INSERT OR IGNORE INTO masked VALUES (?)"
                masked += database.execute(query, (row.id,)).rowcount
            else:
                database.execute("DELETE FROM masked WHERE pair = ?", (row.id,))
    return masked
