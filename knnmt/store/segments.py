"""Entries on disk: a segment is one .npy file for each column, and the tail is rows of SQLite.

Entries in transit are NumPy records (`entry_type`).
"""

import mmap
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray
from xxhash import xxh32_intdigest

from knnmt.memory import Segment, quantize_keys
from knnmt.store.database import DamageError
from knnmt.store.files import sync
from knnmt.store.manifest import Manifest

Entries = NDArray[Any]
Columns = Mapping[str, NDArray[Any]]

NO_PAIR = -1
KEYLESS = np.dtype([("values", "<i4"), ("pairs", "<i4"), ("positions", "<i4")])
_BLOCK_ENTRIES = 8192
# The system caches a file in pieces no larger than it was written in, and searches want huge pages.
_KEYS_BUFFER_BYTES = 1 << 25
_RESIDENT_BYTES = 1 << 29
_RELEASE_SECONDS = 0.02


def entry_type(manifest: Manifest) -> np.dtype[Any]:
    width = (manifest.identity.key_width,)
    keys: list[Any] = [("keys", "i1", width), ("scales", "<f4")]
    if manifest.key_dtype == "float32":
        keys = [("keys", "<f4", width)]
    return np.dtype([*keys, *KEYLESS.descr])


def make_entries(dtype: np.dtype[Any], keys: NDArray[np.float32], values: Any) -> Entries:
    """Entries that as yet have no pair and no position."""
    entries = np.empty(len(keys), dtype)
    if "scales" in (dtype.names or ()):
        entries["keys"], entries["scales"] = quantize_keys(keys)
    else:
        entries["keys"] = keys
    entries["values"] = values
    entries["pairs"] = entries["positions"] = NO_PAIR
    return entries


def split_columns(entries: Entries) -> Columns:
    return {name: np.ascontiguousarray(entries[name]) for name in entries.dtype.names or ()}


def as_segment(columns: Columns) -> Segment:
    return Segment(columns.get("keys"), columns.get("scales"), columns["values"], columns["pairs"])


class SegmentWriter(ExitStack):
    """Appends to a segment's files, after the first `size` entries that they already hold."""

    def __init__(self, folder: Path, dtype: np.dtype[Any], size: int = 0) -> None:
        super().__init__()
        self.size = size
        self._folder = folder
        self._dtype = dtype
        self._files = {}
        for name in dtype.names or ():
            path = folder / f"{name}.npy"
            file = path.open("r+b" if size else "wb", _KEYS_BUFFER_BYTES if name == "keys" else -1)
            self._files[name] = self.enter_context(file)
        self._write_headers()

    def append(self, entries: Entries) -> None:
        for name, column in split_columns(entries).items():
            self._files[name].write(column.data)
        self.size += len(entries)

    def flush(self) -> None:
        """Leaves complete .npy files on the disk; appending may go on."""
        self._write_headers()
        for name in self._files:
            sync(self._folder / f"{name}.npy")

    def _write_headers(self) -> None:
        for name, file in self._files.items():
            column = self._dtype[name]
            shape = (self.size, *column.shape)
            file.seek(0)  # NumPy pads a header so that its length does not depend on the size
            write_array_header_1_0(
                file, {"descr": column.base.str, "fortran_order": False, "shape": shape}
            )
            file.truncate(file.seek(self.size * column.itemsize, 1))


def write_segment(folder: Path, dtype: np.dtype[Any], blocks: Iterable[Entries]) -> int:
    with SegmentWriter(folder, dtype) as writer:
        for entries in blocks:
            writer.append(entries)
        writer.flush()
        return writer.size


def map_segment(folder: Path, files: Iterable[str] | None = None) -> Columns:
    paths = folder.iterdir() if files is None else (folder / name for name in files)
    return {path.stem: np.load(path, mmap_mode="r") for path in paths}


@contextmanager
def unresident(*segments: Columns) -> Iterator[None]:
    """Keeps large mapped keys from piling up in the process while they are read all over.

    The pages stay in the system's cache, so touching one again is cheap.
    """
    keys: list[Any] = [columns["keys"] for columns in segments if "keys" in columns]
    if sum(each.nbytes for each in keys) < _RESIDENT_BYTES:
        yield
        return
    finished = threading.Event()

    def release() -> None:
        while not finished.wait(_RELEASE_SECONDS):
            for each in keys:
                each.base.madvise(mmap.MADV_DONTNEED)

    threading.Thread(target=release, name="knnmt-release", daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def read_blocks(folder: Path, dtype: np.dtype[Any]) -> Iterator[Entries]:
    """A segment's entries, read rather than mapped so that they do not stay resident."""
    columns: Mapping[str, Any] = map_segment(folder, (f"{name}.npy" for name in dtype.names or ()))
    size = len(columns["values"])
    for start in range(0, size, _BLOCK_ENTRIES):
        entries = np.empty(min(_BLOCK_ENTRIES, size - start), dtype)
        for name, column in columns.items():
            offset = column.offset + start * dtype[name].itemsize
            entries[name] = np.fromfile(column.filename, dtype[name], len(entries), offset=offset)
        yield entries


def append_to_tail(database: sqlite3.Connection, entries: Entries) -> None:
    """Stores the entries of one pair."""
    data = entries.tobytes()
    row = int(entries["pairs"][0]), len(entries), xxh32_intdigest(data), data
    database.execute("INSERT INTO tail VALUES (?, ?, ?, ?)", row)


def read_tail(database: sqlite3.Connection, manifest: Manifest) -> Entries:
    """The tail's entries, those of replaced pairs too."""
    blobs = []
    for checksum, data in database.execute("SELECT checksum, data FROM tail ORDER BY pair"):
        if not isinstance(data, bytes) or checksum != xxh32_intdigest(data):
            raise DamageError("the keys of a recent addition were altered")
        blobs.append(data)
    return np.frombuffer(b"".join(blobs), entry_type(manifest))
