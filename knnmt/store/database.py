"""The SQLite database: a store's only commit point."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from xxhash import xxh32_intdigest

from knnmt.errors import StoreError
from knnmt.store.files import BUILDING, DATABASE
from knnmt.store.manifest import FORMAT_VERSION, Manifest

APPLICATION_ID = int.from_bytes(b"knMT")
_BUSY_SECONDS = 600
_UNSPILLED_PAGES = 65536  # a transaction locks readers out early only once it outgrows this

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE manifest (checksum INTEGER NOT NULL, json TEXT NOT NULL);
CREATE TABLE pairs (
    id INTEGER PRIMARY KEY, batch INTEGER NOT NULL, correction INTEGER NOT NULL,
    source_key BLOB NOT NULL, target_key BLOB NOT NULL, source TEXT NOT NULL, target TEXT NOT NULL,
    context TEXT, date INTEGER, origin TEXT, synthetic INTEGER NOT NULL, checksum INTEGER NOT NULL
);
CREATE INDEX pairs_by_source ON pairs (source_key);
CREATE TABLE masked (pair INTEGER PRIMARY KEY);
CREATE TABLE unencoded (pair INTEGER PRIMARY KEY);
CREATE TABLE tail (
    pair INTEGER PRIMARY KEY, entries INTEGER NOT NULL, checksum INTEGER NOT NULL,
    data BLOB NOT NULL
);
"""


class DamageError(Exception):
    """Something in a store is not what was written. `reporting` words it for the user."""


class DamagedStoreError(StoreError):
    """A store that needs `rebuild`."""


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a store's files into a `StoreError`."""
    try:
        yield
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise StoreError(f'Cannot use the store "{folder}": {cause or error}.') from error
    except (DamageError, sqlite3.Error) as error:
        if not is_damage(error):
            raise StoreError(f'Cannot use the store "{folder}": {error}.') from error
        raise DamagedStoreError(
            f'The store "{folder}" is damaged: {error}. '
            "Run `knnmt rebuild --store` on it, or restore a backup."
        ) from error


def is_damage(error: Exception) -> bool:
    """Tells a bad database from a full, locked or read-only one."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    return code in {
        sqlite3.SQLITE_CORRUPT,
        sqlite3.SQLITE_NOTADB,
        sqlite3.SQLITE_ERROR,  # our statements are fixed, so the schema is not ours
        sqlite3.SQLITE_CONSTRAINT,
    }


def row_checksum(values: object) -> int:
    return xxh32_intdigest(json.dumps(values, default=bytes.hex).encode())


@contextmanager
def connect(folder: Path, mode: str = "rw") -> Iterator[sqlite3.Connection]:
    """A connection for one operation, so that none is shared by threads or crosses a fork."""
    uri = f"{(folder / DATABASE).as_uri()}?mode={mode}"
    with closing(
        sqlite3.connect(uri, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)
    ) as database:
        try:
            yield database
        except UnicodeDecodeError as error:  # SQLite's message quoted a broken schema
            raise DamageError(f"{DATABASE} cannot be read") from error


def scratch() -> sqlite3.Connection:
    """A nameless database that lives in memory until it is large, and vanishes when closed."""
    return sqlite3.connect("", isolation_level=None, check_same_thread=False)


def create_tables(database: sqlite3.Connection) -> None:
    """For a database that nobody reads before it is complete and synced."""
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_SCHEMA}")


def prepare_to_write(database: sqlite3.Connection) -> None:
    # EXTRA also syncs the journal's deletion, which is the moment of commit.
    database.executescript(
        "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
        f"PRAGMA cache_spill = {_UNSPILLED_PAGES};"
    )


def require_store(folder: Path) -> None:
    if (folder / DATABASE).is_file():
        return
    if (folder / BUILDING).is_dir():
        raise StoreError(
            f'The build of "{folder}" has not finished. If it was interrupted, '
            "run the same `knnmt build` again: it resumes."
        )
    raise StoreError(f'There is no store at "{folder}". Make one with `knnmt build`.')


def require_known_format(database: sqlite3.Connection, folder: Path) -> None:
    version = scalar(database, "PRAGMA user_version")
    if scalar(database, "PRAGMA application_id") != APPLICATION_ID or version < 1:
        raise DamageError(f"{DATABASE} is not a store's database")
    if version > FORMAT_VERSION:
        raise StoreError(
            f'The store "{folder}" has format {version}, and this knnmt reads up to '
            f"{FORMAT_VERSION}. Upgrade knnmt."
        )


def scalar(database: sqlite3.Connection, query: str, *parameters: object) -> int:
    return int(database.execute(query, parameters).fetchone()[0] or 0)


def read_manifest(database: sqlite3.Connection) -> Manifest:
    checksum, text = database.execute("SELECT checksum, json FROM manifest").fetchone() or (-1, "")
    if checksum != row_checksum(text):
        raise DamageError("its manifest was altered")
    return Manifest.from_json(text)


def write_manifest(database: sqlite3.Connection, manifest: Manifest) -> None:
    manifest.generation += 1
    manifest.table_sums = _table_sums(database)
    text = manifest.to_json()
    database.execute("DELETE FROM manifest")
    database.execute("INSERT INTO manifest VALUES (?, ?)", (row_checksum(text), text))


def _table_sums(database: sqlite3.Connection) -> list[int]:
    terms = {"masked": "pair + 1", "unencoded": "pair + 1", "tail": "pair + entries + checksum"}
    return [scalar(database, f"SELECT sum({term}) FROM {table}") for table, term in terms.items()]


def checked_manifest(database: sqlite3.Connection, folder: Path) -> Manifest:
    """The manifest, if the small tables that it sums up agree with it."""
    require_known_format(database, folder)
    manifest = read_manifest(database)
    if manifest.table_sums != _table_sums(database):
        raise DamageError("its record of recent changes was altered")
    return manifest


@contextmanager
def reading(folder: Path) -> Iterator[tuple[sqlite3.Connection, Manifest]]:
    """One whole state. Commits wait for it to end, so long readers use `snapshot`."""
    with connect(folder) as database:
        database.execute("BEGIN")
        yield database, checked_manifest(database, folder)


@contextmanager
def snapshot(folder: Path) -> Iterator[tuple[sqlite3.Connection, Manifest]]:
    """A private copy of one whole state."""
    with closing(scratch()) as copy:
        with reading(folder) as (database, manifest):
            pages = scalar(database, "PRAGMA page_count") * scalar(database, "PRAGMA page_size")
            if (size := (folder / DATABASE).stat().st_size) != pages:
                raise DamageError(f"{DATABASE} has {size:,} bytes instead of {pages:,}")
            database.backup(copy)
        yield copy, manifest
