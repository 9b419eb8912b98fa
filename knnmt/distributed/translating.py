"""Many lines, translated a chunk at a time by Ray tasks."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from knnmt.arrivals import Arrivals
from knnmt.distributed.cluster import Workers, connect, losing, ray
from knnmt.distributed.shards import Actors, require_shared
from knnmt.errors import ModelError
from knnmt.lines import LineTranslator, not_text
from knnmt.models import load_model
from knnmt.pending import Translation
from knnmt.store import Datastore
from knnmt.store.cross_source import serving
from knnmt.store.database import reading, reporting, require_store
from knnmt.translator import PathLike, Translator, choose_model, choose_options, many

# Fewer would leave a worker's batch part empty for much of the time.
_LINES_PER_THREAD, _LINES_PER_GPU = 128, 512
_log = logging.getLogger("knnmt")


class _Recipe(NamedTuple):
    """All that a worker needs to make the same translator as the others."""

    owner: bytes  # tells one ClusterTranslator's workers from the next one's
    model: tuple[str, str, str, str | None]  # name, languages and revision
    fingerprint: str
    stores: tuple[Path, ...]
    workers: Workers


def _open_store(path: PathLike, address: str) -> Datastore:
    """Held by actors if it was built as shards. Any other is searched by each worker itself."""
    folder = Path(path).resolve()
    with reporting(folder):
        require_store(folder)
        with reading(folder) as (_, manifest):
            is_sharded = any(shard.apart for shard in manifest.shards)
    return Datastore(folder, ray=address if is_sharded else None)


@lru_cache(maxsize=1)
def _translator(recipe: _Recipe) -> Translator:
    model = load_model(*recipe.model)
    if model.fingerprint != recipe.fingerprint:
        raise ModelError(f'"{model.name}" differs between the nodes. Give each the same files.')
    for folder in recipe.stores:
        require_shared(folder)
    stores = [_open_store(folder, "auto") for folder in recipe.stores]
    return Translator(model, store=stores, **recipe.workers._asdict())


def translate_chunk(
    recipe: _Recipe,
    actors: list[Actors],
    lines: list[str],
    contexts: list[str | None],
    first_number: int,
    options: dict[str, Any],
) -> tuple[list[Translation], list[str]]:
    """Also gives the warnings, which nobody would see in a worker's log."""
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    _log.addHandler(handler := QueueHandler(records))
    try:
        translator = _translator(recipe)
        for store, own in zip(translator.stores, actors, strict=True):
            if store.holders:
                store.holders.adopt(own)
        settings = translator.options(**options)
        pending = translator.submit(lines, settings, contexts, first_number=first_number)
        found = [translator.collect(each) for each in pending]
    finally:
        _log.removeHandler(handler)
    warnings = [records.get().getMessage() for _ in range(records.qsize())]
    return [Translation(each.texts, each.scores, reused=each.reused) for each in found], warnings


class ClusterTranslator(LineTranslator):
    """Translates as `Translator` does, on all the workers of the Ray cluster at `ray`.

    `device`, `precision` and `threads` are each worker's; it has one thread unless told otherwise.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        ray: str,
        store: PathLike | Sequence[PathLike] | None = None,
        source: str | None = None,
        target: str | None = None,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        connect(ray)
        workers = Workers.choose(device, precision, threads)
        paths = [each.path if isinstance(each, Datastore) else each for each in many(store)]
        stores = [_open_store(path, ray) for path in paths]
        self.model = loaded = choose_model(model, source, target, stores[0] if stores else None)
        self.source, self.target = loaded.source, loaded.target
        self.stores = [serving(each, loaded) for each in stores]
        names = loaded.name, loaded.source, loaded.target, loaded.revision
        folders = tuple(each.path for each in stores)
        self._recipe = _Recipe(os.urandom(8), names, loaded.fingerprint, folders, workers)
        self._task = workers.tasks(translate_chunk)

    def results(
        self, lines: Iterable[str], *, contexts: Iterable[str | None] | None = None, **options: Any
    ) -> Iterator[Translation]:
        """Each line's n-best list with its scores, in order. `options` are those of `Options`."""
        choose_options(self.model, options)  # a mistake is reported before any work is sent
        return self._results(not_text(lines), iter(contexts or ()), options)

    def close(self) -> None:
        for store in self.stores:
            if store.holders and ray.is_initialized():
                for actor in store.holders.actors.values():
                    ray.kill(actor)  # an idle worker may still refer to it
            store.close()

    def _results(
        self, lines: Iterable[str], contexts: Iterator[str | None], options: dict[str, Any]
    ) -> Iterator[Translation]:
        workers, remaining, submitted = self._recipe.workers, iter(lines), 0
        size = _LINES_PER_GPU if workers.on_gpus else _LINES_PER_THREAD * workers.threads
        running: deque[Any] = deque()

        def take() -> list[str] | None:
            if isinstance(lines, Arrivals):
                return lines.take(size, wait=not running)
            return list(islice(remaining, size)) or None

        def oldest() -> list[Translation]:
            with losing("part of the translation"):
                translations, warnings = ray.get(running[0])
            running.popleft()
            for warning in warnings:
                _log.warning("%s", warning)
            return translations

        try:
            while (chunk := take()) is not None:
                if chunk:
                    own = [next(contexts, None) for _ in chunk]
                    asked = self._recipe, self._actors(), chunk, own, submitted, options
                    running.append(self._task.remote(*asked))
                    submitted += len(chunk)
                if not chunk or len(running) >= workers.window():
                    yield from oldest()
            while running:
                yield from oldest()
        finally:
            for task in running if ray.is_initialized() else ():
                ray.cancel(task)

    def _actors(self) -> list[Actors]:
        """Of each store's latest shards. They are started here so that all workers share them."""
        for store in self.stores:
            if store.holders:
                store.generation()
        return [store.holders.actors if store.holders else {} for store in self.stores]
