"""Publishing a new state of a store, and collecting the parts that no state needs."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from knnmt.errors import StoreError
from knnmt.store.database import (
    checked_manifest,
    connect,
    prepare_to_write,
    reading,
    write_manifest,
)
from knnmt.store.files import BUILDING, DATABASE, PARTS, NewParts, is_in_use, lock
from knnmt.store.integrity import stamp, stamp_part, vouch_for_database
from knnmt.store.manifest import Identity, Manifest


def require_identity(folder: Path, manifest: Manifest, expected: Identity) -> None:
    found = manifest.identity
    if any(
        getattr(found, name) != getattr(expected, name)
        for name in ("fingerprint", "text_version", "key")
    ):
        raise StoreError(
            f'The store "{folder}" was rebuilt for another model while it was open. Open it again.'
        )


@contextmanager
def exclusive(folder: Path) -> Iterator[sqlite3.Connection]:
    """The write lock, and a connection to a database that is known to be sound."""
    with lock(folder):
        if is_in_use(folder / BUILDING):
            raise StoreError(f'The store "{folder}" is being rebuilt. Try again when that is done.')
        vouch_for_database(folder)
        with connect(folder) as database:
            prepare_to_write(database)
            yield database
        with suppress(OSError):
            stamp(folder / DATABASE)


@contextmanager
def writing(folder: Path, identity: Identity) -> Iterator[tuple[sqlite3.Connection, Manifest]]:
    """One transaction, changes to the manifest included. At its end all is on the disk."""
    with exclusive(folder) as database:
        database.execute("BEGIN IMMEDIATE")
        manifest = checked_manifest(database, folder)
        require_identity(folder, manifest, identity)
        known = manifest.parts
        yield database, manifest
        for part in manifest.parts:
            if part not in known:
                stamp_part(folder, part)
        write_manifest(database, manifest)
        database.execute("COMMIT")


@contextmanager
def new_parts(folder: Path) -> Iterator[NewParts]:
    """Room for parts. Whether or not they get published, what is left over goes at the end."""
    try:
        with NewParts(folder) as parts:
            yield parts
    finally:
        with suppress(OSError, sqlite3.Error):  # the next collection tries again
            collect(folder)


def collect(folder: Path) -> None:
    """Deletes the parts that the manifest does not name and that nobody is still writing.

    A reader that has mapped one keeps its data; one that comes too late reads the manifest again.
    """
    with ExitStack() as held:
        with lock(folder), reading(folder) as (_, manifest):
            named = {part.name for part in manifest.parts}
            unused = []
            for path in (folder / PARTS).iterdir():
                with suppress(FileNotFoundError):  # another collection has just taken it
                    is_spare = path.name not in named and path.is_dir()
                    if is_spare and held.enter_context(lock(path, wait=False)):
                        unused.append(path)
        for path in unused:
            with suppress(FileNotFoundError):
                shutil.rmtree(path)
