"""Finding damage without reading the whole store at every start.

A file that passes its check gets a stamp in the user's cache: its inode, size and times. Whatever
writes to a file changes those, so only files without a matching stamp are read again.
"""

import sqlite3
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from knnmt.cache import cache_folder
from knnmt.errors import InputError
from knnmt.store.database import DamageError, scalar, snapshot
from knnmt.store.files import DATABASE, PARTS, file_checksum
from knnmt.store.manifest import Manifest, Part
from knnmt.store.rows import select
from knnmt.store.segments import read_tail

_STAMP_LIFETIME = 30 * 24 * 3600  # seconds; after that a file is read once more
_stamps: dict[str, str] = {}  # serves a process that cannot write to the cache


def _signature(path: Path, checksum: str) -> tuple[str, str]:
    status = path.stat()
    state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {checksum}"
    return f"{status.st_dev}-{status.st_ino}", state


def has_stamp(path: Path, checksum: str = "") -> bool:
    name, state = _signature(path, checksum)
    with suppress(OSError, InputError):
        if (cache_folder("verified") / name).read_bytes() == state.encode():
            return True
    return _stamps.get(name) == state


def stamp(path: Path, checksum: str = "") -> None:
    name, state = _signature(path, checksum)
    try:
        (cache_folder("verified") / name).write_text(state)
    except OSError, InputError:
        _stamps[name] = state


def stamp_part(folder: Path, part: Part) -> None:
    """Vouches for a part that was just checksummed."""
    for name, (_, checksum) in part.files.items():
        stamp(folder / PARTS / part.name / name, checksum)


def drop_old_stamps() -> None:
    with suppress(OSError, InputError):
        for path in cache_folder("verified").iterdir():
            if time.time() - path.stat().st_mtime > _STAMP_LIFETIME:
                path.unlink()


def check_part(folder: Path, part: Part, *, trust_stamps: bool = True) -> None:
    for name, (size, checksum) in part.files.items():
        path = folder / PARTS / part.name / name
        shown = path.relative_to(folder)
        try:
            if (found := path.stat().st_size) != size:
                raise DamageError(f"{shown} has {found:,} bytes instead of {size:,}")
            if trust_stamps and has_stamp(path, checksum):
                continue
            if file_checksum(path) != checksum:
                stamp(path, "damaged")  # rot leaves the times alone
                raise DamageError(f"{shown} was altered")
            stamp(path, checksum)
        except FileNotFoundError:
            raise DamageError(f"{shown} is missing") from None


def check_database(database: sqlite3.Connection, manifest: Manifest) -> None:
    if database.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
        raise DamageError(f"{DATABASE} is malformed")
    if scalar(database, "SELECT count(*) FROM pairs") != manifest.pair_rows:
        raise DamageError("some of its pairs are missing")
    deque(select(database, "true"), maxlen=0)
    read_tail(database, manifest)


def vouch_for_database(folder: Path) -> None:
    """Checks the database if anything but knnmt has written to it. Needs the write lock."""
    if not has_stamp(folder / DATABASE):
        with snapshot(folder) as (database, manifest):
            check_database(database, manifest)
        stamp(folder / DATABASE)
