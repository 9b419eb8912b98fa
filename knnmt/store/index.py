"""The Faiss index over a store's keys: choosing, training, saving, and attaching it to the core."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from knnmt import _core
from knnmt.devices import count_threads
from knnmt.errors import InputError, StoreError
from knnmt.memory import Segment
from knnmt.models.spec import Floats
from knnmt.store import faiss_gpu
from knnmt.store.mapped_lists import copied, emptied, map_lists, write_lists

# Up to this many entries, comparing a query with every key is as fast as an index, and exact.
FLAT_LIMIT = 4096

_MAPPED_ENTRIES = 1 << 22  # from which the lists are mapped instead of loaded
_FEWEST_AXES, _FEWEST_AXES_KEYLESS = 128, 192  # four to a byte of code
_PROBES = 8
_EXPERT_PROBES = 32  # the paper's
_BLOCK = 1 << 15  # keys converted at a time
_SAMPLES_PER_LIST = 40  # Faiss asks for at least 39
_LARGEST_SAMPLE_BYTES = 1 << 29


@dataclass(frozen=True, eq=False)
class Index:
    """Our own kind has a projection, which the core applies; any other is searched as it is."""

    faiss_index: Any
    description: str
    trained_size: int
    projection: Floats | None = None  # [dimensions, width + 1]; the last column is a bias
    _finders: dict[int | None, tuple[Any, Any]] = field(default_factory=dict, init=False)

    @property
    def size(self) -> int:
        return self.faiss_index.ntotal

    @property
    def width(self) -> int:
        return self.faiss_index.d if self.projection is None else self.projection.shape[1] - 1

    @classmethod
    def build(
        cls,
        segments: Sequence[Segment],
        factory: str | None = None,
        threads: int | None = None,
        device: str = "cpu",
        keyless: bool = False,
    ) -> Index:
        """`factory` is an expert's Faiss factory string. Without one, `device` finds the lists.

        A `keyless` index is to outlive the keys, so its codes must give the distances.
        """
        with _faiss_threads(threads):
            if factory:
                index = _train_given(segments, factory)
            else:
                index = train_own(segments, device, keyless)
            with _lists_found_on("cpu" if factory else device, index.faiss_index, "quantizer"):
                index._add(segments)
        return index

    @classmethod
    def from_faiss(cls, faiss_index: Any) -> Index:
        import faiss

        if faiss_index.metric_type != faiss.METRIC_L2:
            raise StoreError("The Faiss index must use squared L2 distances; this one does not.")
        if (lists := faiss.try_extract_index_ivf(faiss_index)) and lists.nprobe == 1:
            lists.nprobe = _EXPERT_PROBES
        return cls(faiss_index, type(faiss_index).__name__, faiss_index.ntotal)

    def extended(self, segments: Sequence[Segment]) -> Index:
        """A copy with more entries, under the same training."""
        import faiss

        if self.projection is None:
            copy = faiss.deserialize_index(faiss.serialize_index(self.faiss_index))
        else:
            copy = copied(self.faiss_index)
        index = replace(self, faiss_index=copy)
        with _faiss_threads(1):
            index._add(segments)
        return index

    def save(self, folder: Path) -> None:
        import faiss

        saved = self.faiss_index
        if self.projection is not None and self.size >= _MAPPED_ENTRIES:
            write_lists(saved, folder)
            saved = emptied(saved)
        # Through Python's file, so that a full disk is an OSError.
        with (folder / "index.faiss").open("wb") as file:
            faiss.write_index(saved, faiss.PyCallbackIOWriter(file.write))
        if self.projection is not None:
            np.save(folder / "projection.npy", self.projection)
        facts = {"description": self.description, "trained_size": self.trained_size}
        (folder / "index.json").write_text(json.dumps(facts))

    @classmethod
    def load(cls, folder: Path) -> Index:
        import faiss

        path = folder / "projection.npy"
        projection = np.load(path) if path.exists() else None
        faiss_index = faiss.read_index(str(folder / "index.faiss"))
        map_lists(faiss_index, folder)
        facts = json.loads((folder / "index.json").read_text())
        return cls(faiss_index, facts["description"], facts["trained_size"], projection)

    def project(self, keys: Floats) -> Floats:
        if self.projection is None:
            return keys
        return keys @ self.projection[:, :-1].T + self.projection[:, -1]

    def finder(self, nprobe: int | None) -> Any:
        """The core's handle on this index, valid for as long as the index is."""
        if nprobe not in self._finders:
            self._finders.setdefault(nprobe, self._attach(nprobe))
        return self._finders[nprobe][0]

    def _add(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            for start in range(0, len(segment), _BLOCK):
                self.faiss_index.add(self.project(segment.float_keys(slice(start, start + _BLOCK))))

    def _attach(self, nprobe: int | None) -> tuple[Any, Any]:
        import faiss

        index = self.faiss_index
        lists = faiss.try_extract_index_ivf(index)
        parameters = None
        if lists and (nprobe or self.projection is not None):
            parameters = faiss.SearchParametersIVF(nprobe=min(nprobe or lists.nprobe, lists.nlist))
        try:
            native = checked_handle(index, parameters)
            if self.projection is None:
                return _core.faiss_finder(native), parameters
            assert parameters is not None
            weight, bias = self.projection[:, :-1].copy(), self.projection[:, -1].copy()
            centroids = np.asarray(index.quantizer.reconstruct_n(0, index.nlist))
            return _core.list_finder(native, weight, bias, centroids, parameters.nprobe), parameters
        except RuntimeError as error:
            raise StoreError(
                f"Cannot search the {type(index).__name__} of Faiss {faiss.__version__} from C++: "
                f"{first_line(error)}. Install a Faiss release that the README lists."
            ) from error


def native_handle(index: Any, parameters: Any) -> Any:
    library = next(m for name, m in list(sys.modules.items()) if name.startswith("faiss._swig"))
    address = int(parameters.this) if parameters else 0
    return _core.FaissIndex(library.__file__, int(index.this), address)


def checked_handle(index: Any, parameters: Any) -> Any:
    """Faiss promises no ABI, so the core's call must first reproduce Python's."""
    import faiss

    if not isinstance(index, faiss.Index):
        raise RuntimeError("it is not a faiss.Index")
    native = native_handle(index, parameters)
    queries = np.sin(np.arange(2 * index.d, dtype=np.float32)).reshape(2, -1)
    expected: Any = np.empty((2, 4), np.float32), np.empty((2, 4), np.int64)
    # Not `search`, which loses its parameters once anyone imports faiss.contrib.torch_utils.
    with _faiss_threads(1):
        index.search_c(2, faiss.swig_ptr(queries), 4, *map(faiss.swig_ptr, expected), parameters)
    if not all(map(np.array_equal, native.search(queries, 4), expected, strict=True)):
        raise RuntimeError("its results differ from Python's")
    return native


def count_lists(size: int) -> int:
    return max(1, min(2 ** round(math.log2(2 * math.sqrt(size))), size // _SAMPLES_PER_LIST))


def train_own(segments: Sequence[Segment], device: str, keyless: bool = False) -> Index:
    """Empty inverted lists of 4-bit codes, over the keys' principal components."""
    import faiss

    size = sum(map(len, segments))
    lists = count_lists(size)
    fewest = _FEWEST_AXES_KEYLESS if keyless else _FEWEST_AXES
    projection = _principal_axes(np.concatenate(list(sample_keys(segments, _BLOCK))), fewest)
    dimensions = len(projection)
    factory = f"IVF{lists},PQ{dimensions // 2}x4fs"
    faiss_index = faiss.index_factory(dimensions, factory)
    faiss_index.nprobe = _PROBES
    index = Index(faiss_index, f"PCAR{dimensions},{factory}", size, projection)
    blocks = sample_keys(segments, max(lists * _SAMPLES_PER_LIST, _BLOCK))
    with _lists_found_on(device, faiss_index, "clustering_index"):
        faiss_index.train(np.concatenate([index.project(block) for block in blocks]))
    return index


@contextmanager
def _lists_found_on(device: str, faiss_index: Any, member: str) -> Iterator[None]:
    """Nearest centroids are most of a large index's cost. On a GPU, `member` is a copy there."""
    if device == "cpu":
        yield
        return
    import faiss

    try:
        copy = faiss_gpu.clone(faiss.downcast_index(faiss_index.quantizer))
    except RuntimeError:  # a full card or a Faiss without CUDA, of which searching will tell
        yield
        return
    before = getattr(faiss_index, member)
    setattr(faiss_index, member, copy)
    try:
        yield
    finally:
        setattr(faiss_index, member, before)
        copy.this.own(True)  # assigning it had told Python never to free it


def _train_given(segments: Sequence[Segment], factory: str) -> Index:
    import faiss

    width = segments[0].float_keys(slice(0, 1)).shape[1]
    size = sum(map(len, segments))
    try:
        faiss_index = faiss.index_factory(width, factory)
        if not faiss_index.is_trained:
            blocks = sample_keys(segments, _LARGEST_SAMPLE_BYTES // (8 * width))
            faiss_index.train(np.concatenate(list(blocks)))
    except RuntimeError as error:
        raise InputError(
            f"index: Faiss cannot train {factory!r} on {size:,} keys ({first_line(error)}). "
            "Leave it out, and the index is chosen from the store's size."
        ) from error
    return replace(Index.from_faiss(faiss_index), description=factory, trained_size=size)


def _principal_axes(keys: Floats, fewest: int) -> Floats:
    """The strongest directions, turned at random so that every code gets an equal share."""
    width = keys.shape[1]
    dimensions = max(2, min(width, max(fewest, width // 4)) // 2 * 2)
    mean = keys.mean(axis=0)
    keys -= mean
    axes = np.linalg.eigh((keys.T @ keys).astype(np.float64))[1][:, -dimensions:]
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((dimensions, dimensions)))[0]
    weight = rotation @ axes.T
    return np.column_stack([weight, -weight @ mean]).astype(np.float32)


def sample_keys(segments: Sequence[Segment], count: int) -> Iterator[Floats]:
    """About `count` random keys, in blocks."""
    share = min(1, count / sum(map(len, segments)))
    random = np.random.default_rng(0)
    for segment in segments:
        rows = np.sort(random.choice(len(segment), math.ceil(share * len(segment)), replace=False))
        for start in range(0, len(rows), _BLOCK):
            yield segment.float_keys(rows[start : start + _BLOCK])


@contextmanager
def _faiss_threads(threads: int | None) -> Iterator[None]:
    import faiss

    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(count_threads(threads))
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


def first_line(error: Exception) -> str:
    return str(error).splitlines()[0].rpartition(" failed: ")[2]
