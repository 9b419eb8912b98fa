"""Building a store in its own `building` folder, from which one rename publishes it."""

import json
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128

from knnmt.engine import Engine
from knnmt.errors import InputError, StoreError
from knnmt.memory import Shard
from knnmt.models.model import Model
from knnmt.rule import Rule
from knnmt.store.commit import collect
from knnmt.store.database import connect, create_tables, scalar, write_manifest
from knnmt.store.encoder import Encoder, identify, warn_of_skipped
from knnmt.store.files import (
    BUILDING,
    DATABASE,
    JOURNAL,
    PARTS,
    lock,
    make_folder,
    make_part,
    sync,
)
from knnmt.store.generation import read_ids
from knnmt.store.index import Index
from knnmt.store.integrity import drop_old_stamps, stamp, stamp_part
from knnmt.store.manifest import KEY_DTYPES, Manifest
from knnmt.store.matching import settle
from knnmt.store.rows import PairLike, Row, insert, new_rows, select
from knnmt.store.segments import SegmentWriter, as_segment, entry_type, map_segment, unresident
from knnmt.store.shards import built_shard, require_factory, train_index

# Called with a stage, and with the pairs done and their total where the stage has them.
Progress = Callable[[str, int, int | None], None]

CHECKPOINT_SECONDS = 10.0
_CHECKPOINT = "checkpoint.json"


def no_progress(stage: str, done: int, total: int | None) -> None:
    pass


def new_manifest(
    model: Model, key: str, key_dtype: str, index: str | None, *, raw_text: bool
) -> Manifest:
    if key_dtype not in KEY_DTYPES:
        raise InputError(f"key_dtype: expected one of {', '.join(KEY_DTYPES)}, got {key_dtype!r}.")
    require_factory(index, model.key_width)
    return Manifest(identify(model, key, raw_text=raw_text), key_dtype, index)


def require_vacant(folder: Path) -> None:
    """Only an empty folder will do, or one that an unfinished build has left."""
    if (folder / DATABASE).exists():
        raise StoreError(
            f'"{folder}" already holds a store. Add to it with `knnmt add`, or choose another name.'
        )
    if folder.exists() and not folder.is_dir():
        raise StoreError(f'"{folder}" is a file, and a store is a folder. Choose another name.')
    ours = {BUILDING, PARTS} if _is_site(folder / BUILDING) else set()
    if folder.exists() and {path.name for path in folder.iterdir()} - ours - {"lost+found"}:
        raise StoreError(f'"{folder}" holds other files. Build into a new or empty folder.')


def _is_site(folder: Path) -> bool:
    ours = DATABASE, "checkpoint.", "segment-", "index-"
    return folder.is_dir() and all(path.name.startswith(ours) for path in folder.iterdir())


def clear_site(site: Path) -> None:
    """Drops the work of an earlier attempt."""
    (site / _CHECKPOINT).unlink(missing_ok=True)
    for part in site.glob("*-*/"):
        shutil.rmtree(part)


@contextmanager
def building_site(store: Path, *, replacing: bool = False) -> Iterator[Path]:
    """The locked `building` folder. After a failure it stays only if it holds work to resume."""
    site, is_new = store / BUILDING, not store.exists()
    if not replacing:
        require_vacant(store)
    make_folder(store)
    with ExitStack() as held:
        with lock(store):
            if not replacing:
                require_vacant(store)
            site.mkdir(exist_ok=True)
            if not held.enter_context(lock(site, wait=False)):
                raise StoreError(f'Another process is building "{store}". Wait for it to finish.')
        try:
            yield site
        except BaseException:
            if not (site / _CHECKPOINT).exists():
                if not replacing and not (store / DATABASE).exists():
                    shutil.rmtree(store / PARTS, ignore_errors=True)
                shutil.rmtree(site, ignore_errors=True)
                if is_new:
                    with suppress(OSError):
                        store.rmdir()
            raise
        with lock(store):
            shutil.rmtree(site)


@dataclass
class Build:
    """The steps that building, rebuilding and importing share."""

    site: Path
    manifest: Manifest
    engine: Engine
    progress: Progress = no_progress

    def store_rows(self, rows: Iterable[Row]) -> str:
        """Writes the database, and returns a hash of all that the entries will depend on."""
        digest = xxh3_128(repr((self.manifest.identity, entry_type(self.manifest))).encode())

        def noted() -> Iterator[Row]:
            for count, row in enumerate(rows):
                digest.update(repr((row.id, row.source, row.target, row.synthetic)).encode())
                self.manifest.next_pair = max(self.manifest.next_pair, row.id + 1)
                self.progress("Reading", count, None)
                yield row

        (self.site / DATABASE).unlink(missing_ok=True)
        with connect(self.site, "rwc") as database:
            create_tables(database)
            database.execute("BEGIN")
            self.manifest.pair_rows = insert(database, noted())
            for (key,) in database.execute(
                "SELECT DISTINCT source_key FROM pairs WHERE correction"
            ):
                settle(database, key)
            database.execute("COMMIT")
        return digest.hexdigest()

    def make(self, kind: str) -> Path:
        return make_part(self.site, kind)

    def read_checkpoint(self) -> dict[str, Any]:
        checkpoint = self.site / _CHECKPOINT
        return json.loads(checkpoint.read_text()) if checkpoint.exists() else {}

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        draft = (self.site / _CHECKPOINT).with_suffix(".new")
        draft.write_text(json.dumps(state))
        sync(draft)
        draft.replace(self.site / _CHECKPOINT)

    def encode(self, digest: str, counts: Counter[str]) -> Path:
        """Writes the segment, going on from the checkpoint if that is for the same work."""
        state = self.read_checkpoint()
        if state.get("digest") != digest or not self.holds(state["segment"], state["entries"]):
            clear_site(self.site)
            segment = self.make("segment")
            state = {"digest": digest, "segment": segment.name, "pair": -1, "entries": 0}
        segment = self.site / state["segment"]
        counts["too_long"] = state.get("too_long", 0)

        def save(pair: int) -> None:
            writer.flush()
            sync(segment)
            state.update(pair=pair, entries=writer.size, too_long=counts["too_long"])
            self.write_checkpoint(state)

        with (
            connect(self.site) as database,
            SegmentWriter(segment, entry_type(self.manifest), state["entries"]) as writer,
        ):
            done = scalar(database, "SELECT count(*) FROM pairs WHERE id <= ?", state["pair"])
            self.progress("Encoding", done, self.manifest.pair_rows)
            rows = select(database, "id > ? ORDER BY id", state["pair"])
            saved_at = time.monotonic()
            for entries in Encoder(self.engine, self.manifest).encode(rows, counts):
                writer.append(entries)
                if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    save(int(entries["pairs"][0]))
                    saved_at = time.monotonic()
                done += 1
                self.progress("Encoding", done, self.manifest.pair_rows)
            save(self.manifest.next_pair)
        return segment

    def holds(self, segment: str, entries: int) -> bool:
        try:
            columns = map_segment(self.site / segment)
        except OSError, ValueError, EOFError:
            return False
        names = entry_type(self.manifest).names or ()
        return all(len(columns.get(name, ())) >= entries for name in names)

    def finish(self, segment: Path, index: Index | None = None, rule: Rule | None = None) -> None:
        """Indexes the segment unless given an index, calibrates unless given a rule, publishes."""
        manifest, engine = self.manifest, self.engine
        self.progress("Indexing", 0, None)
        index = index or train_index(segment, manifest, engine.threads, engine.device)
        manifest.shards = built_shard(segment, index, manifest.key_dtype, self.make)
        columns = map_segment(segment)
        with unresident(columns):
            self.conclude([Shard([as_segment(columns)], index)] if manifest.shards else [], rule)

    def conclude(self, shards: list[Shard], rule: Rule | None) -> None:
        """Calibrates on the manifest's shards unless given a rule, and publishes."""
        manifest = self.manifest
        with connect(self.site) as database:
            manifest.masked_when_indexed = scalar(database, "SELECT count(*) FROM masked")
            manifest.rule_state = "saved" if rule else "calibrated"
            if rule is None:
                self.progress("Calibrating", 0, None)
                rule = self._calibrate(database, shards)
            manifest.rule = rule.to_json()
            write_manifest(database, manifest)
        publish(self.site, manifest)

    def run(self, digest: str, counts: Counter[str], rule: Rule | None = None) -> None:
        """All that follows `store_rows`."""
        self.finish(self.encode(digest, counts), rule=rule)

    def _calibrate(self, database: sqlite3.Connection, shards: list[Shard]) -> Rule:
        from knnmt.store.calibration import calibrate

        held_out = Encoder(self.engine, self.manifest).held_out(database)
        removed = read_ids(database, "SELECT pair FROM masked")
        return calibrate(self.engine, shards, removed, held_out)


class Builder(NamedTuple):
    """Where a build runs."""

    start: Callable[[Path, Manifest, Engine, Progress], Build]
    settings: dict[str, Any]  # for the engine in this process

    @classmethod
    def choose(cls, ray: str | None, shards: int | None, settings: dict[str, Any]) -> Builder:
        if ray is not None:
            from knnmt.distributed.building import cluster_builder

            return cluster_builder(ray, shards, settings)
        if shards is not None:
            raise InputError("shards: only a build on a cluster makes them. Give `ray` too.")
        return cls(Build, settings)


def publish(site: Path, manifest: Manifest) -> None:
    """Moves sealed parts into the store, and then the database that names them."""
    store = site.parent
    sync(site / DATABASE)
    with lock(store):
        make_folder(store / PARTS)
        for part in manifest.parts:
            (site / part.name).rename(store / PARTS / part.name)
            stamp_part(store, part)
        sync(store / PARTS)
        if (store / DATABASE).exists():
            shutil.copymode(store / DATABASE, site / DATABASE)
        (store / JOURNAL).unlink(missing_ok=True)  # it belongs to the database being replaced
        sync(store)
        (site / DATABASE).replace(store / DATABASE)
        sync(store)
        stamp(store / DATABASE)
    collect(store)
    drop_old_stamps()


def build_from_pairs(build: Build, pairs: Iterable[PairLike]) -> None:
    counts: Counter[str] = Counter()
    digest = build.store_rows(new_rows(pairs, counts))
    build.run(digest, counts)
    warn_of_skipped(counts)
