"""A memory's form on the GPU: its entries, and a Faiss GPU index derived from each CPU index.

Nothing of it is saved, so a store is the same whichever device built it.
"""

import logging
import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from knnmt.devices import cuda_module, load_cublas
from knnmt.errors import DeviceError
from knnmt.memory import FLAT_CANDIDATES, INDEX_CANDIDATES, Memory, Shard
from knnmt.models.spec import Floats
from knnmt.rule import Rule
from knnmt.store import faiss_gpu
from knnmt.store.index import Index, checked_handle, first_line, native_handle, sample_keys

# Faiss's GPU scan is slow for each code, so lists are short; but each probe has a cost too.
_ENTRIES_PER_LIST = 120
_MOST_LISTS = 16384  # more would make filling them slow
_SAMPLES_PER_LIST, _ROUNDS = 32, 6
_MOST_PROBES = 2048  # Faiss's limit on the GPU
_CHECKED_QUERIES = 16
_NOTHING = np.empty(0, np.int32)

_lock = threading.Lock()
# Generations share their shards, so an edit moves only the store's small tail to the GPU again.
_copies: WeakKeyDictionary[Shard, _Copy | None] = WeakKeyDictionary()
_memories: WeakKeyDictionary[Memory, dict[tuple[int | None, bool], Any]] = WeakKeyDictionary()


@dataclass
class _Copy:
    """A shard on the GPU. Without an index, `matrix` scores every entry; with one, it projects."""

    entries: Any
    matrix: Any
    candidates: int = FLAT_CANDIDATES
    index: Any = None
    centroids: Any = None  # scores the lists of a derived index
    lists: int = 0
    # The CPU index's, in which `nprobe` is counted.
    saved_lists: int = 0
    usual_nprobe: int = 0
    handles: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    def probes(self, nprobe: int | None) -> int:
        """With lists n times shorter, √n times as many probes find as much."""
        nprobe = nprobe or self.usual_nprobe
        if self.centroids:
            nprobe += nprobe // 4  # lists on a sphere find a little less
        share = (self.lists / max(self.saved_lists, 1)) ** 0.5
        wanted = round(nprobe * share) if nprobe < self.saved_lists else self.lists
        return min(wanted, _MOST_PROBES)

    def handle(self, probes: int) -> Any:
        if self.index is None:
            return None
        if probes not in self.handles:
            import faiss

            parameters = faiss.SearchParametersIVF(nprobe=probes) if probes else None
            # Only the first is checked: later, a worker may be searching, and Faiss allows one.
            attach = native_handle if self.handles else checked_handle
            self.handles[probes] = attach(self.index, parameters), parameters
        return self.handles[probes][0]


class _Placed:
    """A shard as the core reads it: a `copy` and its `index`, or else a `host` memory."""

    def __init__(
        self, shard: Shard, copy: _Copy | None, removed: Any, nprobe: int | None, emphasis: bool
    ) -> None:
        self.size, self.removed, self.copy = len(shard), removed, copy
        self.replaced_tokens, self.reach = shard.replaced_tokens, shard.reach if emphasis else 0
        self.probes = copy.probes(nprobe) if copy else 0
        self.index = copy and copy.handle(self.probes)
        plain = shard if shard.replaced_tokens is None else Shard(shard.segments, shard.index)
        self.plain = Memory([plain], Rule(1), removed)
        self.host = None if copy else self.plain.native(nprobe)


def on_gpu(memory: Memory, nprobe: int | None, threads: int, emphasis: bool = True) -> Any:
    """The core's handle on a memory. `threads` search whatever has to stay on the host."""
    with _lock:
        views = _memories.setdefault(memory, {})
        if (nprobe, emphasis) not in views:
            load_cublas()
            shards = [
                _Placed(shard, _copy_of(shard), removed, nprobe, emphasis)
                for shard, removed in memory.parts
            ]
            width = memory.parts[0][0].width if shards else 0
            views[nprobe, emphasis] = cuda_module().memory(shards, width, threads)
        return views[nprobe, emphasis]


def _copy_of(shard: Shard) -> _Copy | None:
    if not shard.segments:  # a cluster holds them
        return None
    if shard not in _copies:
        try:
            _copies[shard] = _copy_indexed(shard, shard.index) if shard.index else _copy_flat(shard)
        except RuntimeError as error:  # ours and Faiss's
            _copies[shard] = None
            logging.getLogger("knnmt").warning(
                "%s of the store's entries are searched on the CPU, which is slower: %s",
                f"{len(shard):,}",
                first_line(error),
            )
    return _copies[shard]


def _upload(shard: Shard, more_bytes: int) -> Any:
    """Refuses unless the entries and `more_bytes` leave the model room to work."""
    arrays = [a for own in shard.segments for a in (own.keys, own.scales, own.values, own.pairs)]
    faiss_gpu.require_room(more_bytes + sum(array.nbytes for array in arrays if array is not None))
    return cuda_module().Entries(tuple(shard.segments), shard.width)


def _matrix(weight: Floats, bias: Floats) -> Any:
    return cuda_module().Matrix(*(np.ascontiguousarray(a, np.float32) for a in (weight, bias)))


def _copy_flat(shard: Shard) -> _Copy:
    entries = _upload(shard, 2 * len(shard) * (shard.width + 64))
    keys = np.concatenate([segment.float_keys() for segment in shard.segments])
    # The nearest key has the highest query . key - |key|^2 / 2.
    return _Copy(entries, _matrix(keys, -np.einsum("ij,ij->i", keys, keys) / 2))


def _copy_indexed(shard: Shard, index: Index) -> _Copy:
    import faiss

    has_keys = all(segment.keys is not None for segment in shard.segments)
    derived = index.projection is not None and has_keys
    host, projection = (None, index.projection) if derived else _without_transforms(index)
    code_bytes = index.faiss_index.d if host is None else host.code_size
    # Each code has an id beside it, and lists grow with some slack.
    index_bytes = len(shard) * (code_bytes + 8) * 3 // 2
    entries = _upload(shard, index_bytes + faiss_gpu.SCRATCH_BYTES)
    if host is None:  # trained only once it is known to fit
        host = _derived_index(shard, index)
    matrix = None if projection is None else _matrix(projection[:, :-1], projection[:, -1])
    copy = _Copy(entries, matrix, INDEX_CANDIDATES, faiss_gpu.clone(host))
    if saved := faiss.try_extract_index_ivf(index.faiss_index):
        copy.lists, copy.saved_lists, copy.usual_nprobe = host.nlist, saved.nlist, saved.nprobe
    if derived:
        copy.centroids = _matrix(
            host.quantizer.reconstruct_n(0, host.nlist), np.zeros(host.nlist, np.float32)
        )
        add = copy.index.add_c  # the form that takes an address on the device
        entries.project(matrix, lambda rows, at: add(rows, faiss.cast_integer_to_float_ptr(at)))
    _check(shard, copy, has_keys)
    return copy


def _derived_index(shard: Shard, index: Index) -> Any:
    """FastScan has no GPU form. This empty index has a byte for each of the same dimensions."""
    import faiss

    own = index.faiss_index
    lists = max(own.nlist, min(len(shard) // _ENTRIES_PER_LIST // 8 * 8, _MOST_LISTS))
    blocks = sample_keys(shard.segments, lists * _SAMPLES_PER_LIST)
    sample = np.concatenate([index.project(block) for block in blocks])
    # A centroid near the mean gathers a huge list that most queries probe. On a sphere none is.
    means = faiss.Clustering(own.d, lists)
    means.spherical, means.niter, means.min_points_per_centroid = True, _ROUNDS, 1
    means.train(sample, faiss_gpu.clone(faiss.IndexFlatL2(own.d)))
    derived = faiss.index_factory(own.d, f"IVF{lists},SQ8")
    # The projection spreads all dimensions alike, and one range for all is the quickest to decode.
    derived.by_residual, derived.sq.qtype = False, faiss.ScalarQuantizer.QT_8bit_uniform
    derived.quantizer.add(faiss.vector_to_array(means.centroids).reshape(lists, -1))
    derived.train(sample)
    return derived


def _without_transforms(index: Index) -> tuple[Any, Floats | None]:
    """Faiss applies OPQ and PCA on the host, so they become one projection that we apply."""
    import faiss

    inner, projection = index.faiss_index, index.projection
    if isinstance(inner, faiss.IndexPreTransform) and projection is None:
        # An affine map is known from what it makes of zero and of the unit vectors.
        images = np.eye(inner.d + 1, inner.d, dtype=np.float32)
        for place in range(inner.chain.size()):
            transform = faiss.downcast_VectorTransform(inner.chain.at(place))
            if not isinstance(transform, faiss.LinearTransform):
                raise DeviceError(f"the index's {type(transform).__name__} has no GPU form.")
            images = transform.apply(images)
        projection = np.vstack([images[:-1] - images[-1], images[-1]]).T
        inner = faiss.downcast_index(inner.index)
    kinds = "Flat", "FlatL2", "IVFFlat", "IVFPQ", "IVFScalarQuantizer"
    if type(inner).__name__.removeprefix("Index") not in kinds:
        raise DeviceError(f"Faiss has no GPU form of {type(inner).__name__}.")
    if getattr(inner, "nprobe", 0) > _MOST_PROBES:
        raise DeviceError(f"Faiss probes at most {_MOST_PROBES} lists on the GPU.")
    return inner, projection


def _check(shard: Shard, copy: _Copy, has_keys: bool) -> None:
    """The whole GPU search must find about as near a neighbour as the CPU's does."""
    if has_keys:
        queries = np.concatenate(list(sample_keys(shard.segments, _CHECKED_QUERIES)))
    else:
        shape = _CHECKED_QUERIES, shard.width
        queries = np.random.default_rng(0).standard_normal(shape, np.float32)
    placed = _Placed(Shard(shard.segments, shard.index), copy, _NOTHING, None, False)
    found = cuda_module().memory([placed], shard.width, 1).search(queries, 1)[0]
    expected = placed.plain.search(queries, 1)[0]
    if np.mean(found <= 1.1 * expected + 1e-3) < 0.5:
        raise DeviceError("the GPU index misses neighbours that the CPU's finds.")
