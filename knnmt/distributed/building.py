"""A build whose encoding and indexing are Ray tasks.

Tasks encode pieces of the pairs, then join runs of pieces into shards and index them. Each attempt
writes folders of new names, and only the one that returns is recorded, so any may be repeated.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from knnmt.distributed.cluster import RETRIES, Workers, connect, losing, node_cores, ray
from knnmt.distributed.shards import require_shared
from knnmt.engine import Engine
from knnmt.errors import InputError
from knnmt.memory import Shard
from knnmt.models import load_model
from knnmt.rule import Rule
from knnmt.store import database
from knnmt.store.build import Build, Builder, clear_site
from knnmt.store.encoder import Encoder, require_compatible
from knnmt.store.files import make_part, sync
from knnmt.store.index import Index
from knnmt.store.manifest import Identity, Manifest, ShardRecord
from knnmt.store.rows import Row, select
from knnmt.store.segments import as_segment, entry_type, map_segment, read_blocks, write_segment
from knnmt.store.shards import built_shard, train_index

SHARD_ENTRIES = 50_000_000  # the most, unless told otherwise: every shard adds to a search's cost
_MOST_SHARDS = 4096
# Pieces do not depend on the cluster, so a build resumes on any other.
_FEWEST_PIECES, _PIECES_PER_SHARD, _MOST_PIECE_PAIRS = 32, 8, 10_000


def cluster_builder(address: str, shards: int | None, settings: dict[str, Any]) -> Builder:
    if shards is not None and (not isinstance(shards, int) or not 1 <= shards <= _MOST_SHARDS):
        raise InputError(f"shards: expected 1 to {_MOST_SHARDS}, got {shards!r}.")
    connect(address)
    given: dict[str, Any] = {"device": "auto", "precision": "auto", "threads": None} | settings
    workers = Workers.choose(**given)
    if workers.on_gpus:  # this process only calibrates, and may have none
        given |= {"device": "auto", "precision": workers.precision.replace("bfloat16", "auto")}
    return Builder(partial(ClusterBuild, workers=workers, shards=shards), given)


@lru_cache(maxsize=1)
def _engine(site: Path, identity: Identity, workers: Workers) -> Engine:
    model = load_model(identity.model, identity.source, identity.target, identity.revision)
    require_compatible(site.parent, identity, model)
    return Engine(model, key=identity.key, **workers._asdict())


def encode_piece(site: Path, manifest: Manifest, workers: Workers, rows: list[Row]) -> Any:
    require_shared(site)
    encoder = Encoder(_engine(site, manifest.identity, workers), manifest)
    counts: Counter[str] = Counter()
    segment = make_part(site, "segment")
    size = write_segment(segment, entry_type(manifest), encoder.encode(rows, counts))
    sync(segment)
    return {"segment": segment.name, "entries": size, "too_long": counts["too_long"]}


def index_shard(site: Path, manifest: Manifest, threads: int, pieces: list[str]) -> Any:
    require_shared(site)
    segment, dtype = make_part(site, "segment"), entry_type(manifest)
    write_segment(segment, dtype, (each for p in pieces for each in read_blocks(site / p, dtype)))
    index = train_index(segment, manifest, threads)
    (record,) = built_shard(segment, index, manifest.key_dtype, partial(make_part, site))
    return asdict(record)


def _as_finished(
    calls: Iterable[tuple[str, Any]], window: Callable[[], int]
) -> Generator[tuple[str, Any]]:
    """Each named task's result. `calls` submits a task when it is asked for one."""
    remaining = iter(calls)
    running: dict[Any, str] = {}
    try:
        while True:
            wanted = max(window() - len(running), 0)
            running |= {task: name for name, task in islice(remaining, wanted)}
            if not running:
                return
            with losing("part of the build. Run the same command to resume. The cause"):
                (task,), _ = ray.wait(list(running))
                result = ray.get(task)
            yield running.pop(task), result
    finally:
        for task in running:
            ray.cancel(task, force=True)


@dataclass(kw_only=True)
class ClusterBuild(Build):
    """Its checkpoint has the finished pieces, and each finished shard by its first piece."""

    workers: Workers
    shards: int | None

    def run(self, digest: str, counts: Counter[str], rule: Rule | None = None) -> None:
        pieces = max(_FEWEST_PIECES, _PIECES_PER_SHARD * (self.shards or 1))
        piece_pairs = min(-(-self.manifest.pair_rows // pieces), _MOST_PIECE_PAIRS) or 1
        state = self._resumed(f"{digest} in pieces of {piece_pairs}")
        self._encode(state, piece_pairs)
        counts["too_long"] = sum(piece["too_long"] for piece in state["pieces"].values())
        records = self._index(state)
        self.manifest.shards = [replace(each, apart=len(records) > 1) for each in records]
        self.conclude([self._open(record) for record in records], rule)

    def _resumed(self, digest: str) -> dict[str, Any]:
        """The checkpoint, less whatever is for other work or is no longer there."""
        state = self.read_checkpoint()
        plan = [self.shards, self.manifest.index_factory, self.manifest.key_dtype]
        if state.get("digest") != digest:
            clear_site(self.site)
            return {"digest": digest, "plan": plan, "pieces": {}, "shards": {}}
        shards = {
            first: shard
            for first, shard in state["shards"].items()
            if state["plan"] == plan and self._is_whole(ShardRecord.from_dict(shard["record"]))
        }
        joined = {number for shard in shards.values() for number in shard["pieces"]}
        pieces = {
            number: piece
            for number, piece in state["pieces"].items()
            if number in joined or self.holds(piece["segment"], piece["entries"])
        }
        return {"digest": digest, "plan": plan, "pieces": pieces, "shards": shards}

    def _is_whole(self, record: ShardRecord) -> bool:
        return all(
            (path := self.site / part.name / name).exists() and path.stat().st_size == size
            for part in record.parts
            for name, (size, _) in part.files.items()
        )

    def _encode(self, state: dict[str, Any], piece_pairs: int) -> None:
        task, total = self.workers.tasks(encode_piece), self.manifest.pair_rows

        def calls(rows: Iterator[Row]) -> Iterator[tuple[str, Any]]:
            for number, piece in enumerate(iter(lambda: list(islice(rows, piece_pairs)), [])):
                if str(number) not in state["pieces"]:
                    yield str(number), task.remote(self.site, self.manifest, self.workers, piece)

        def report() -> None:
            self.progress("Encoding", min(len(state["pieces"]) * piece_pairs, total), total)

        report()
        with database.connect(self.site) as pairs:
            rows = select(pairs, "true ORDER BY id")
            with closing(_as_finished(calls(rows), self.workers.window)) as results:
                for number, piece in results:
                    state["pieces"][number] = piece
                    self.write_checkpoint(state)
                    report()

    def _runs(self, pieces: dict[str, Any]) -> dict[str, list[str]]:
        """The pieces of each shard: consecutive, and about as many entries as the others'."""
        numbers = [number for number in sorted(pieces, key=int) if pieces[number]["entries"]]
        sizes = np.array([pieces[number]["entries"] for number in numbers], np.int64)
        count = self.shards or -(-sizes.sum() // SHARD_ENTRIES)
        runs: dict[int, list[str]] = {}
        for number, middle in zip(numbers, sizes.cumsum() - sizes / 2, strict=True):
            runs.setdefault(int(middle * count / sizes.sum()), []).append(number)
        return {run[0]: run for run in runs.values()}

    def _index(self, state: dict[str, Any]) -> list[ShardRecord]:
        self.progress("Indexing", 0, None)
        runs, cores = self._runs(state["pieces"]), node_cores() or [1]
        threads = max(min(min(cores), sum(cores) // max(len(runs), 1)), 1)
        task = ray.remote(num_cpus=threads, max_retries=RETRIES)(index_shard)

        def folders(first: str) -> list[str]:
            return [state["pieces"][number]["segment"] for number in runs[first]]

        calls = (
            (first, task.remote(self.site, self.manifest, threads, folders(first)))
            for first in runs
            if first not in state["shards"]
        )
        with closing(_as_finished(calls, lambda: len(runs))) as results:
            for first, record in results:
                state["shards"][first] = {"pieces": runs[first], "record": record}
                self.write_checkpoint(state)
                for name in folders(first):
                    shutil.rmtree(self.site / name)
        return [ShardRecord.from_dict(state["shards"][first]["record"]) for first in runs]

    def _open(self, record: ShardRecord) -> Shard:
        segments = [as_segment(map_segment(self.site / part.name)) for part in record.segments]
        return Shard(segments, Index.load(self.site / record.index.name) if record.index else None)
