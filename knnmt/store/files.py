"""A store's folder: its names, its locks, and the life of its immutable parts.

Locks are `flock`s on folders, so they need no files and die with their process.
"""

import fcntl
import hashlib
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from knnmt.store.manifest import Part

DATABASE = "store.sqlite"
JOURNAL = f"{DATABASE}-journal"
DAMAGED_DATABASE = "damaged.sqlite"  # kept by a rebuild that could not read every pair
PARTS = "parts"
BUILDING = "building"
_SYNCED_AT_ONCE = 1 << 22  # bytes


@contextmanager
def lock(folder: Path, *, wait: bool = True, shared: bool = False) -> Iterator[bool]:
    """Locks a folder against other threads and processes; yields whether it got the lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(descriptor, kind if wait else kind | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            locked = False
        yield locked
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may hold the descriptor too
        os.close(descriptor)


def sync(path: Path) -> None:
    """Puts a file's data, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync stops at the drive's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_in_pieces(path: Path) -> None:
    """An edit's commit queues behind whatever the disk has been given, so that is kept small."""
    # A backup may link to a file that is read-only.
    if (size := path.stat().st_size) > _SYNCED_AT_ONCE and os.access(path, os.W_OK):
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
            for start in range(0, size, _SYNCED_AT_ONCE):
                mapped.flush(start, min(_SYNCED_AT_ONCE, size - start))
    sync(path)


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """`mkdir -p`, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync(folder.parent)


def file_checksum(path: Path) -> str:
    factory: Any = xxh3_128
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, factory).hexdigest())


def make_part(parent: Path, kind: str) -> Path:
    folder = parent / f"{kind}-{os.urandom(8).hex()}"
    folder.mkdir()
    return folder


def seal(folder: Path) -> Part:
    """Syncs and checksums a finished part, after which a manifest may name it."""
    files = {}
    for path in sorted(folder.iterdir()):
        _sync_in_pieces(path)
        files[path.name] = [path.stat().st_size, file_checksum(path)]
    sync(folder)
    sync(folder.parent)
    return Part(folder.name, files)


class NewParts(ExitStack):
    """Makes folders for parts, and keeps them from being collected until it is closed."""

    def __init__(self, store: Path) -> None:
        super().__init__()
        self._store = store

    def make(self, kind: str) -> Path:
        with lock(self._store):
            folder = make_part(self._store / PARTS, kind)
            self.enter_context(lock(folder))
        return folder


def is_in_use(folder: Path) -> bool:
    try:
        with lock(folder, wait=False) as locked:
            return not locked
    except FileNotFoundError:
        return False


def size_on_disk(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        try:
            total += path.stat().st_size if path.is_file() else 0
        except FileNotFoundError:  # collected meanwhile
            continue
    return total
