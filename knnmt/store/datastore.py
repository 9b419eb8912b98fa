"""`Datastore`: the public face of a store."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from knnmt.engine import Engine
from knnmt.errors import StoreError
from knnmt.memory import Memory
from knnmt.models import Model, load_model
from knnmt.pair import Pair
from knnmt.rule import Rule
from knnmt.store import edits, housekeeping, inspection, repair
from knnmt.store.background import Background
from knnmt.store.build import (
    Builder,
    Progress,
    build_from_pairs,
    building_site,
    new_manifest,
    no_progress,
)
from knnmt.store.commit import require_identity, writing
from knnmt.store.database import connect, reporting, require_store, snapshot
from knnmt.store.encoder import Encoder, ModelLike, engine_for, require_compatible
from knnmt.store.files import DATABASE, PARTS, lock
from knnmt.store.generation import Generation, load_generation
from knnmt.store.matching import stored_translations
from knnmt.store.rows import LIVE, PairLike, select
from knnmt.store.upkeep import Selection, Upkeep

if TYPE_CHECKING:
    from knnmt.distributed.shards import Holders

StorePath = str | os.PathLike[str]

# A file written longer ago than any file system's clock tick cannot change and keep its time.
_SETTLED_NANOSECONDS = 3 * 10**9


class Datastore:
    """A store on disk. Any number of threads and processes may read and edit it at once.

    `device`, `precision` and `threads` apply to the model that `add` loads when it first needs it.
    Given `ray`, the address of a Ray cluster, actors there hold and search the store's shards.
    """

    def __init__(
        self,
        path: StorePath,
        *,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        ray: str | None = None,
    ) -> None:
        self.path = Path(path).resolve()
        self.holders: Holders | None = None
        with reporting(self.path):
            require_store(self.path)
            self._opened = inspection.open_checked(self.path, parts=ray is None)
        if ray is not None:
            from knnmt.distributed.shards import Holders

            self.holders = Holders(ray, self.path)
        identity = self._opened.identity
        self.model_name, self.key = identity.model, identity.key
        self.source, self.target = identity.source, identity.target
        self.raw_text = identity.text_version is None
        self._settings: dict[str, Any] = {"device": device, "precision": precision, "key": self.key}
        self._upkeep = Upkeep(self.path, identity, self._get_encoder, threads)
        self._background = Background(self._upkeep)
        self._model: Model | None = None
        self._encoder: Encoder | None = None
        self._closer = ExitStack()
        self._encoder_lock = threading.Lock()
        self._latest: tuple[object, Generation | None] = None, None
        self._latest_lock = threading.Lock()

    @classmethod
    def build(
        cls,
        path: StorePath,
        pairs: Iterable[PairLike],
        *,
        model: ModelLike,
        source: str | None = None,
        target: str | None = None,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        index: str | None = None,
        key: str = "ffn_input",
        key_dtype: str = "int8",
        raw_text: bool = False,
        ray: str | None = None,
        shards: int | None = None,
        progress: Progress | None = None,
    ) -> Datastore:
        """Makes a store in a new or empty folder, or resumes an interrupted build of the same.

        `index` is a Faiss factory string. `raw_text` gives the model each pair as it is, with no
        sentence splitting or placeholder handling, as the paper does. `ray` is the address of a
        cluster that does the work, and makes so many `shards`.
        """
        folder = Path(path).resolve()
        settings: dict[str, Any] = {"device": device, "precision": precision, "threads": threads}
        builder = Builder.choose(ray, shards, settings)
        with (
            reporting(folder),
            building_site(folder) as site,
            engine_for(model, source, target, key=key, **builder.settings) as engine,
        ):
            manifest = new_manifest(engine.model, engine.key, key_dtype, index, raw_text=raw_text)
            build_from_pairs(builder.start(site, manifest, engine, progress or no_progress), pairs)
        store = cls(folder, **builder.settings)
        store._model = engine.model
        return store

    @classmethod
    def rebuild(
        cls,
        path: StorePath,
        *,
        model: ModelLike | None = None,
        source: str | None = None,
        target: str | None = None,
        index: str | None = None,
        key_dtype: str | None = None,
        ray: str | None = None,
        shards: int | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> Datastore:
        """Encodes a store's pairs anew: to repair it, or to move it to another model.

        What is not given stays as it was. `settings` are those of `Datastore`.
        """
        folder = Path(path).resolve()
        changes = repair.Changes(model, source, target, index, key_dtype)
        builder = Builder.choose(ray, shards, settings)
        with reporting(folder):
            require_store(folder)
            repair.rebuild(folder, changes, builder, progress or no_progress)
        return cls(folder, **builder.settings)

    def load_model(self, moved_to: StorePath | None = None) -> Model:
        """The model that the store was built with, from where it was then or has moved to."""
        if self._model is None:
            revision = None if moved_to else self._opened.identity.revision
            model = load_model(moved_to or self.model_name, self.source, self.target, revision)
            self.check(model)
            self._model = model
        return self._model

    def check(self, model: Model) -> None:
        """Raises `StoreError` unless this model would compute the store's keys."""
        require_compatible(self.path, self._opened.identity, model)

    def use_engine(self, engine: Engine) -> None:
        """Encodes additions with this engine, instead of starting one."""
        self.check(engine.model)
        if engine.key != self.key:
            raise StoreError(f'"{self.path}" has keys of type {self.key}, not {engine.key}.')
        self._encoder = Encoder(engine, self._opened)
        self._upkeep.threads = self._upkeep.threads or engine.threads

    def _get_encoder(self) -> Encoder:
        with self._encoder_lock:
            if self._encoder is None or self._encoder.engine.closed:
                settings = {**self._settings, "threads": self._upkeep.threads}
                engine = self._closer.enter_context(engine_for(self.load_model(), **settings))
                self._encoder = Encoder(engine, self._opened)
            return self._encoder

    def generation(self) -> Generation:
        """The latest state. It stays whole and usable, whatever happens to the store later."""
        with reporting(self.path), self._latest_lock:
            now, status = time.time_ns(), (self.path / DATABASE).stat()
            signature = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            seen, latest = self._latest
            if latest is None or seen != signature:
                latest = load_generation(self.path, latest, self.holders)
                require_identity(self.path, latest.manifest, self._opened.identity)
                is_settled = now - status.st_ctime_ns > _SETTLED_NANOSECONDS
                self._latest = signature if is_settled else None, latest
            return latest

    def memory(self) -> Memory:
        """What the engine searches: the latest state's entries and mixing rule."""
        return self.generation().memory

    def lookup(
        self, sources: Sequence[str], contexts: Sequence[str | None] | None = None
    ) -> list[str | None]:
        """The stored translation of each source, or None."""
        with reporting(self.path), connect(self.path) as database:
            return stored_translations(database, sources, contexts or [None] * len(sources))

    def add(
        self,
        pairs: Iterable[PairLike],
        *,
        correction: bool = True,
        progress: Progress | None = None,
        maintain: bool = True,
    ) -> edits.AddReport:
        """Adds all of the pairs or none. On return they are on the disk and in use.

        A correction replaces the other translations of its source in its context, unless it is
        dated before them. With `maintain=False`, any re-indexing waits for `maintain()`.
        """
        with reporting(self.path):
            report, is_large = edits.add(
                self.path,
                self._opened,
                self._get_encoder,
                self.generation,
                pairs,
                correction=correction,
                threads=self._upkeep.threads,
                progress=progress or no_progress,
            )
        if maintain:
            self._background.request(at_once=is_large)
        return report

    def remove(
        self,
        items: Iterable[str | PairLike] = (),
        *,
        origin: str | None = None,
        dry_run: bool = False,
        maintain: bool = True,
    ) -> list[Pair]:
        """Removes sources (strings), pairs, and all that came from `origin`; returns what went.

        A pair without a context matches in every context. Removing a correction brings back the
        translation that it replaced.
        """
        items = [items] if isinstance(items, str | Pair) else items
        with reporting(self.path):
            removed = edits.remove(self.path, self._opened, items, origin, dry_run=dry_run)
        if maintain and not dry_run:
            self._background.request()
        return removed

    def maintain(self, *, wait: bool = True) -> None:
        """Does any re-indexing and recalibration that is due.

        Without `wait` it leaves them to whoever is already at it, and only warns of a failure.
        """
        if not wait:
            self._background.request(at_once=True)
            return
        self._background.wait()
        with reporting(self.path):
            self._upkeep.run(wait=True)

    def compact(self, entries: int | str | None = None, progress: Progress | None = None) -> None:
        """Frees the space of removed and replaced pairs, and erases their text for good.

        Given a number of `entries`, or a share such as "50%", it keeps only so many of them.
        """
        if entries is not None:
            from knnmt.store.thinning import thin

            thin(self, entries, progress)
        with reporting(self.path):
            needs_encoding = housekeeping.compact(self._upkeep)
        if needs_encoding:
            self.rebuild(self.path, model=self._get_encoder().engine)
            self.compact()
        self.maintain(wait=False)

    def thin(self, keep: Selection) -> None:
        """Keeps only the entries that `keep` marks. All pairs stay, so `rebuild` undoes it."""
        with reporting(self.path), lock(self.path / PARTS):
            # The whole store's rule translates better than one fitted to what is left.
            self._upkeep.retrain(keep=keep, recalibrate=False)
        self.maintain()

    def save_rule(self, rule: Rule | None) -> None:
        """Fixes the mixing rule. None has the store calibrate its own again."""
        with reporting(self.path), writing(self.path, self._opened.identity) as (_, manifest):
            manifest.rule = rule.to_json() if rule else manifest.rule
            manifest.rule_state = "saved" if rule else "stale"
        self.maintain()

    def pairs(self) -> Iterator[Pair]:
        """The pairs in use at one moment, oldest first."""
        with reporting(self.path), snapshot(self.path) as (database, _):
            for row in select(database, f"{LIVE} ORDER BY id"):
                yield row.pair

    def search(self, text: str) -> Iterator[Pair]:
        """The pairs in use that hold `text` on either side, in any letter case, newest first."""
        with reporting(self.path):
            yield from inspection.search_pairs(self.path, text)

    def provenance(
        self, entries: ArrayLike, generation: Generation
    ) -> list[inspection.Provenance | None]:
        """Where each of a generation's entries came from; None if it has no pair (any more)."""
        numbers = np.asarray(entries, np.int64).ravel()
        with reporting(self.path):
            return inspection.trace_entries(self.path, generation, self._get_encoder(), numbers)

    def info(self) -> dict[str, Any]:
        with reporting(self.path):
            return inspection.summarize(self.path)

    def verify(self) -> None:
        """Reads every file, and raises `StoreError` if one is not as it was written."""
        with reporting(self.path):
            inspection.verify(self.path)

    def backup(self, destination: StorePath) -> None:
        """Copies one whole state to a new folder, which is then a store of its own."""
        with reporting(self.path):
            housekeeping.backup(self.path, Path(destination).resolve())

    def close(self) -> None:
        """Waits for re-indexing in the background, and stops the store's own engine."""
        self._background.wait()
        self._closer.close()
        if self.holders:  # their actors end with the last reference to them
            self.holders.adopt({})
            self._latest = None, None

    def __enter__(self) -> Datastore:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Datastore({str(self.path)!r})"
