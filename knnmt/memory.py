"""What the engine searches: one immutable state of one or more stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knnmt import _core
from knnmt.models.spec import Floats
from knnmt.rule import Rule

if TYPE_CHECKING:
    from knnmt.store.index import Index

# The fewest candidates that are re-ranked by their true distances.
FLAT_CANDIDATES = 32
INDEX_CANDIDATES = 48
# A larger shard is not worth reading whole for a short job; see csrc/retrieval/pager.h.
_MOST_BYTES_WHOLE = 1 << 33


def quantize_keys(keys: Floats) -> tuple[NDArray[np.int8], Floats]:
    """key = int8 row * scale"""
    scales = np.maximum(np.abs(keys).max(axis=1, initial=0), 1e-30) / np.float32(127)
    return np.rint(keys / scales[:, None]).astype(np.int8), scales


@dataclass(frozen=True, eq=False)
class Segment:
    keys: NDArray[Any] | None  # [entries, width], int8 or float32; None leaves the index's codes
    scales: Floats | None  # [entries], for int8 keys
    values: NDArray[np.int32]  # [entries], tokens
    pairs: NDArray[np.int32]  # [entries], -1 where unknown

    def __len__(self) -> int:
        return len(self.values)

    def float_keys(self, rows: slice | NDArray[np.int64] = slice(None)) -> Floats:
        assert self.keys is not None
        keys = np.array(self.keys[rows], np.float32)
        if self.scales is not None:
            keys *= self.scales[rows, None]
        return keys


@dataclass(frozen=True, eq=False)
class Shard:
    """Segments, and an index whose ids run through them. Without one, every key is compared."""

    segments: Sequence[Segment]
    index: Index | None = None
    # Only in a shard of corrected terms; see knnmt/store/emphasis.py.
    replaced_tokens: NDArray[np.int32] | None = None  # [entries]
    reach: float = 0.0

    def __len__(self) -> int:
        return sum(map(len, self.segments))

    @property
    def width(self) -> int:
        if self.index:
            return self.index.width
        assert self.segments[0].keys is not None
        return int(self.segments[0].keys.shape[1])

    def native(
        self, removed: NDArray[np.int32], nprobe: int | None, emphasis: bool
    ) -> tuple[Any, ...]:
        finder = self.index.finder(nprobe) if self.index else self._flat_finder
        candidates = INDEX_CANDIDATES if self.index else FLAT_CANDIDATES
        plain = tuple(self.segments), finder, removed, candidates, self._pager
        if self.replaced_tokens is None:
            return plain
        return *plain, self.replaced_tokens, self.reach if emphasis else 0.0

    @cached_property
    def _pager(self) -> Any:
        columns = (column for segment in self.segments for column in vars(segment).values())
        mapped = [column for column in columns if isinstance(column, np.memmap)]
        return _core.Pager(mapped, _MOST_BYTES_WHOLE) if mapped else None

    @cached_property
    def _flat_finder(self) -> Any:
        return _core.flat_finder(np.concatenate([each.float_keys() for each in self.segments]))


class Memory:
    """Entries are numbered through all shards' segments, in order."""

    def __init__(self, shards: Sequence[Shard], rule: Rule, removed: ArrayLike = ()) -> None:
        """`removed` lists the pairs whose entries must not be retrieved."""
        self.rule = rule
        hidden = np.unique(np.asarray(removed, np.int32))
        self.parts = [(shard, hidden) for shard in shards if len(shard)]
        self._native: dict[tuple[int | None, bool], Any] = {}

    @classmethod
    def union(cls, memories: Sequence[Memory]) -> Memory:
        """All of their entries, under the rule of the first."""
        united = cls([], memories[0].rule)
        united.parts = [part for memory in memories for part in memory.parts]
        return united

    @property
    def size(self) -> int:
        return sum(len(shard) for shard, _ in self.parts)

    def native(self, nprobe: int | None = None, emphasis: bool = True) -> Any:
        """Without `emphasis`, shards of corrected terms are left out."""
        if (nprobe, emphasis) not in self._native:
            shards = [shard.native(removed, nprobe, emphasis) for shard, removed in self.parts]
            width = self.parts[0][0].width if shards else 0
            self._native.setdefault((nprobe, emphasis), _core.Memory(shards, width))
        return self._native[nprobe, emphasis]

    def search(
        self, queries: ArrayLike, k: int, nprobe: int | None = None
    ) -> tuple[Floats, NDArray[np.int32], NDArray[np.int64]]:
        """Squared distances, tokens and entries, each [rows, k]; inf, -1 and -1 where missing."""
        return self.native(nprobe, emphasis=False).search(
            np.ascontiguousarray(queries, np.float32), k
        )
