"""Rebuilding a store from its pairs, however damaged the rest is."""

import logging
import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knnmt.engine import Engine
from knnmt.errors import StoreError
from knnmt.rule import Rule
from knnmt.store.build import Builder, Progress, building_site, new_manifest
from knnmt.store.database import (
    DamageError,
    connect,
    is_damage,
    read_manifest,
    require_known_format,
    scalar,
)
from knnmt.store.encoder import ModelLike, engine_for, warn_of_skipped
from knnmt.store.files import DAMAGED_DATABASE, DATABASE, PARTS, lock, make_folder, sync
from knnmt.store.manifest import Manifest
from knnmt.store.rows import Row, select, text_key


@contextmanager
def _tolerating_damage() -> Iterator[None]:
    try:
        yield
    except (DamageError, sqlite3.Error, UnicodeDecodeError) as error:
        if not is_damage(error):
            raise


@contextmanager
def _salvaging(folder: Path) -> Iterator[sqlite3.Connection]:
    with connect(folder) as database:
        with _tolerating_damage():
            # With this SQLite reads a file that is shorter than its header says.
            database.execute("PRAGMA writable_schema = ON")
        yield database


def _surviving_manifest(folder: Path) -> Manifest | None:
    with _salvaging(folder) as database:
        with _tolerating_damage():
            require_known_format(database, folder)
        with _tolerating_damage():
            return read_manifest(database)
    return None


def _surviving_rows(folder: Path, manifest: Manifest | None) -> Iterator[Row]:
    """Asks for each id on its own, so that one bad page costs only the rows on it."""
    with _salvaging(folder) as database:
        end = manifest.next_pair if manifest else (folder / DATABASE).stat().st_size // 16
        with _tolerating_damage():
            database.execute("BEGIN")
            if manifest is None:
                end = min(16 * end, scalar(database, "SELECT max(id) + 1 FROM pairs"))
        for id in range(end):
            rows = []
            with _tolerating_damage():
                rows = list(select(database, "id = ?", id))
            for row in rows:  # what counts as the same text may have changed
                yield row._replace(source_key=text_key(row.source), target_key=text_key(row.target))


@dataclass(frozen=True)
class Changes:
    """What to rebuild with. None leaves a setting as it was."""

    model: ModelLike | None
    source: str | None
    target: str | None
    index: str | None
    key_dtype: str | None


def _start(
    folder: Path, changes: Changes, old: Manifest | None, settings: dict[str, Any]
) -> AbstractContextManager[Engine]:
    if old is None:
        if changes.model is None:
            raise StoreError(
                f'The store "{folder}" no longer says which model it is for. '
                "Give --model, --from and --to."
            )
        return engine_for(changes.model, changes.source, changes.target, **settings)
    if old.imported:
        raise StoreError(
            f'The store "{folder}" was imported without its pairs, so it cannot be rebuilt. '
            "Import it again."
        )
    was = old.identity
    languages = changes.source or was.source, changes.target or was.target
    revision = None if changes.model else was.revision
    return engine_for(changes.model or was.model, *languages, revision, key=was.key, **settings)


def rebuild(folder: Path, changes: Changes, builder: Builder, progress: Progress) -> None:
    _surviving_manifest(folder)  # a newer format is refused before anything is touched
    make_folder(folder / PARTS)
    with lock(folder / PARTS), building_site(folder, replacing=True) as site:
        old = _surviving_manifest(folder)
        with _start(folder, changes, old, builder.settings) as engine:
            new = new_manifest(
                engine.model,
                engine.key,
                changes.key_dtype or (old.key_dtype if old else "int8"),
                changes.index or (old.index_factory if old else None),
                raw_text=bool(old and old.identity.text_version is None),
            )
            rule = None
            if old:
                new.next_pair, new.generation = old.next_pair, old.generation
                if (
                    old.rule_state == "saved"
                    and old.identity.fingerprint == engine.model.fingerprint
                ):
                    rule = Rule.from_json(old.rule)
                if old.identity == new.identity:  # positions and tokens mean what they did
                    new.emphasized = old.emphasized
            build = builder.start(site, new, engine, progress)
            digest = build.store_rows(_surviving_rows(folder, old))
            if old is None or new.pair_rows < old.pair_rows:
                _keep_remains(folder, new.pair_rows, old)
            counts: Counter[str] = Counter()
            build.run(digest, counts, rule)
    warn_of_skipped(counts)


def _keep_remains(folder: Path, found: int, old: Manifest | None) -> None:
    if not found:
        raise StoreError(
            f'No pair of the store "{folder}" can be read. Restore a backup, or build it again.'
        )
    sync(Path(shutil.copy(folder / DATABASE, folder / DAMAGED_DATABASE)))
    logging.getLogger("knnmt").warning(
        "%s pairs could be read. The damaged database stays as %s until the store is compacted.",
        f"Only {found:,} of {old.pair_rows:,}" if old else f"{found:,}",
        folder / DAMAGED_DATABASE,
    )
