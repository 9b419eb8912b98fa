"""A store's shards held by actors, which a step asks all at once."""

import socket
import threading
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnmt.distributed.cluster import connect, losing, ray, working_nodes
from knnmt.errors import StoreError
from knnmt.memory import Memory, Shard
from knnmt.models.spec import Floats
from knnmt.rule import Rule
from knnmt.store.database import reporting
from knnmt.store.files import PARTS
from knnmt.store.generation import open_shard
from knnmt.store.manifest import Manifest, ShardRecord

Ids = NDArray[np.int32]
Neighbors = tuple[Floats, Ids, NDArray[np.int64]]
Actors = dict[tuple[str, ...], Any]  # by the names of their shard's parts

# Ray sends an argument of up to 100 KB with its call, and a larger one by a slower way.
_INLINE_BYTES = 96_000
_RETRIES = 20  # of a search. They take over a minute, by when Ray has noticed a lost node.
_NEIGHBOR = np.dtype([("distance", "<f4"), ("token", "<i4"), ("entry", "<i8")])
_UNUSED_RULE = Rule(1)


def require_shared(folder: Path) -> None:
    if not folder.is_dir():
        raise StoreError(
            f'The node {socket.gethostname()} cannot see "{folder}". '
            "Put the store on a file system that every node mounts at the same path."
        )


class _Holder:
    """An actor. All that changes comes with each call, so a restarted one answers the same."""

    def __init__(self, folder: Path, record: ShardRecord) -> None:
        self._folder, self._record = folder, record
        self._shard: Shard | None = None
        self._lock = threading.Lock()

    def load(self) -> None:
        with self._lock, reporting(self._folder):
            if self._shard is None:
                require_shared(self._folder / PARTS)
                self._shard = open_shard(self._folder, self._record)

    def search(
        self, k: int, nprobe: int | None, removed: bytes, excluded: bytes, *keys: bytes
    ) -> bytes:
        """Arrays travel as bytes, which Ray does not pickle."""
        if self._shard is None:
            self.load()
        assert self._shard
        hidden = np.frombuffer(removed, np.int32)
        if excluded:
            hidden = np.union1d(hidden, np.frombuffer(excluded, np.int32))
        memory = Memory([], _UNUSED_RULE)
        memory.parts = [(self._shard, hidden)]
        queries = np.frombuffer(b"".join(keys), np.float32).reshape(-1, self._shard.width)
        return np.rec.fromarrays(list(memory.search(queries, k, nprobe)), _NEIGHBOR).tobytes()


@dataclass(frozen=True, eq=False)
class HeldShards(Shard):
    """Stands for shards that actors hold. Its entries are numbered through theirs."""

    actors: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    key_width: int = 0

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def width(self) -> int:
        return self.key_width

    def native(self, removed: Ids, nprobe: int | None, emphasis: bool) -> tuple[Any, ...]:
        sent = removed.tobytes() if removed.nbytes < _INLINE_BYTES else ray.put(removed.tobytes())
        return partial(self._search, nprobe, sent), len(self)

    def _search(
        self, nprobe: int | None, removed: Any, keys: Floats, k: int, excluded: Ids
    ) -> Neighbors:
        data = keys.tobytes()
        pieces = [data[at : at + _INLINE_BYTES] for at in range(0, len(data), _INLINE_BYTES)]
        with losing("a shard of the store", StoreError):
            asked = k, nprobe, removed, excluded.tobytes(), *pieces
            answers = ray.get([actor.search.remote(*asked) for actor in self.actors])
        found = np.hstack([np.frombuffer(each, _NEIGHBOR).reshape(-1, k) for each in answers])
        starts = np.repeat(list(accumulate(self.sizes[:-1], initial=0)), k)
        found["entry"] += np.where(found["entry"] < 0, 0, starts)
        # Stable, so that ties go to the lower entry, as in a search of the whole.
        nearest = np.arange(len(keys))[:, None], found["distance"].argsort(kind="stable")[:, :k]
        return found["distance"][nearest], found["token"][nearest], found["entry"][nearest]


class Holders:
    """The actors of one store. An actor ends when nothing refers to it any more."""

    def __init__(self, address: str, folder: Path) -> None:
        connect(address)
        self.actors: Actors = {}
        self._folder = folder

    def adopt(self, actors: Actors) -> None:
        """Uses these from now on, in place of its own."""
        self.actors = dict(actors)

    def hold(self, manifest: Manifest) -> list[Shard]:
        """Starts an actor for each shard that has none, and waits until they have loaded."""
        actors: Actors = {}
        loading = []
        for place, record in enumerate(manifest.shards):
            name = tuple(part.name for part in record.parts)
            actors[name] = self.actors.get(name)
            if actors[name] is None:
                actors[name] = self._start(record, place)
                loading.append(actors[name].load.remote())
        with losing("a shard of the store", StoreError):
            ray.get(loading)
        self.actors = actors
        sizes, width = [record.entries for record in manifest.shards], manifest.identity.key_width
        return [HeldShards((), actors=list(actors.values()), sizes=sizes, key_width=width)]

    def _start(self, record: ShardRecord, place: int) -> Any:
        """On the same node each time while that lives, since its cache may have the shard."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = working_nodes() or [node for node in ray.nodes() if node["Alive"]]
        node = nodes[place % len(nodes)]
        holder = ray.remote(
            num_cpus=0,  # it works while the worker that asked waits
            memory=1 << 20,  # Ray places an actor that asks for nothing at random
            max_concurrency=max(int(node["Resources"].get("CPU", 0)), 1),
            enable_task_events=False,  # a record of every step's call would only slow it
            max_restarts=-1,
            max_task_retries=_RETRIES,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
        )(_Holder)
        return holder.remote(self._folder, record)
