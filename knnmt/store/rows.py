"""A pair as the database holds it."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from knnmt.errors import InputError
from knnmt.pair import Pair
from knnmt.store.database import DamageError, row_checksum
from knnmt.text import normalize

PairLike = Pair | tuple[str, str]
LIVE = "id NOT IN masked"  # a pair that a correction replaced keeps its row, masked

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_FIELD_TYPES: Any = (str, str, str | None, datetime | None, str | None, bool)


class Row(NamedTuple):
    id: int
    batch: int  # pairs that came together share it, and later ones have a higher one
    correction: int
    source_key: bytes
    target_key: bytes
    source: str
    target: str
    context: str | None
    date: int | None  # microseconds since 1970
    origin: str | None
    synthetic: int

    @classmethod
    def of(cls, id: int, pair: Pair) -> Row:
        source, target, context, date, origin, synthetic = pair
        keys = text_key(source), text_key(target)
        time = None if date is None else microseconds(date)
        return cls(id, 0, 0, *keys, source, target, context or None, time, origin, int(synthetic))

    @property
    def pair(self) -> Pair:
        date = None if self.date is None else _EPOCH + self.date * _MICROSECOND
        return Pair(self.source, self.target, self.context, date, self.origin, bool(self.synthetic))


def microseconds(date: datetime) -> int:
    return (date.replace(tzinfo=date.tzinfo or UTC) - _EPOCH) // _MICROSECOND


def text_key(text: str) -> bytes:
    """Equal for the texts that exact matching takes to be the same."""
    return xxh3_128_digest(normalize(text).encode(errors="surrogatepass"))


def as_pair(item: Any) -> Pair:
    """Checks one item of a caller's pairs."""
    is_sequence = isinstance(item, tuple | list) and 2 <= len(item) <= len(Pair._fields)
    if not is_sequence or not all(map(isinstance, item, _FIELD_TYPES, strict=False)):
        raise InputError(f"Expected a Pair or a (source, target) of strings, got {item!r:.80}.")
    try:
        "".join(field for field in item if isinstance(field, str)).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The pair {item!r:.80} is not valid Unicode text.") from error
    return Pair(*item)


def new_rows(pairs: Iterable[PairLike], counts: Counter[str]) -> Iterator[Row]:
    """Numbers the pairs from 0, leaving out and counting those with a blank side."""
    number = 0
    try:
        for pair in map(as_pair, pairs):
            if pair.source.strip() and pair.target.strip():
                yield Row.of(number, pair)
                number += 1
            else:
                counts["blank"] += 1
    except (OSError, sqlite3.Error) as error:  # the caller's, so no sign of a damaged store
        raise InputError(f"Cannot read the pairs: {error}.") from error


def insert(database: sqlite3.Connection, rows: Iterable[Row]) -> int:
    values = ((*row, row_checksum(row)) for row in rows)
    marks = ", ".join("?" * (len(Row._fields) + 1))
    return database.executemany(f"INSERT INTO pairs VALUES ({marks})", values).rowcount


def select(database: sqlite3.Connection, clause: str, *parameters: object) -> Iterator[Row]:
    """The rows `WHERE clause`, each checked against its checksum."""
    for *values, checksum in database.execute(f"SELECT * FROM pairs WHERE {clause}", parameters):
        if checksum != row_checksum(values):
            raise DamageError(f"pair {values[0]} was altered")
        yield Row(*values)
