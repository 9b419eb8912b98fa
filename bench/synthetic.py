"""Stores of many millions of synthetic entries, made from a real store in minutes.

Each real key is copied many times, and each copy is moved by a random mix of the steps to the
key's 16 nearest neighbours. So the copies lie where real keys do, and a key's copies are as far
apart in the files as they can be. Smaller stores are the first rows of the largest.

The indexes are of the kind and size that a build makes, with these shortcuts: the projection and
the code books are the real store's, k-means runs 3 rounds instead of 10, and a copy's list is the
nearest of those around its key. `prepare` reports how often that is the nearest of all.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.lib.format import open_memmap

from bench.workspace import log
from knnmt.memory import Memory, Segment, Shard
from knnmt.rule import Rule
from knnmt.store.index import Index, count_lists
from knnmt.store.segments import as_segment, map_segment

NEIGHBORS = 16
SPREAD = 0.18  # of each step's weight: a copy moves about 0.7 of the way to a neighbour
HEADROOM = 1.25  # of a copy's int8 range over its key's
OWN_LISTS = 8  # a copy may join its key's nearest lists, or the nearest of each neighbour
SHORTLIST = 64  # nearest by exact sums before rounding to int8, then measured on the stored keys
_PARENTS = 256  # at a time
_BLOCK = 1 << 15


def first_rows(folder: Path, size: int) -> Segment:
    return as_segment({name: each[:size] for name, each in map_segment(folder / "keys").items()})


def open_shard(folder: Path, size: int) -> Shard:
    return Shard([first_rows(folder, size)], Index.load(folder / f"index-{size}"))


class Nearest:
    """The exact nearest rows to each query, among all the rows that it is shown."""

    def __init__(self, queries: Any) -> None:
        self.queries = queries
        self.distances = np.full((len(queries), SHORTLIST), np.inf, np.float32)
        self.rows = np.zeros((len(queries), SHORTLIST), np.int64)

    def show(self, distances: Any, rows: Any) -> None:
        """`distances` is [queries, rows], and may lack each query's own squared length."""
        for query in np.flatnonzero(distances.min(axis=1, initial=np.inf) < self.distances[:, -1]):
            near = distances[query] < self.distances[query, -1]
            found = np.concatenate([self.distances[query], distances[query, near]])
            best = found.argsort()[:SHORTLIST]
            self.rows[query] = np.concatenate([self.rows[query], rows[near]])[best]
            self.distances[query] = found[best]

    def measured(self, segment: Segment) -> dict[str, Any]:
        keys = segment.float_keys(self.rows.ravel()).reshape(*self.rows.shape, -1)
        distances = ((keys - self.queries[:, None]) ** 2).sum(axis=2)
        best = np.arange(len(keys))[:, None], distances.argsort(axis=1)[:, :NEIGHBORS]
        return {"distances": distances[best], "tokens": segment.values[self.rows[best]]}


def exact_neighbors(segment: Segment, queries: Any) -> dict[str, Any]:
    nearest = Nearest(queries)
    for start in range(0, len(segment), _BLOCK):
        keys = segment.float_keys(slice(start, start + _BLOCK))
        distances = np.einsum("ij,ij->i", keys, keys) - 2 * queries @ keys.T
        nearest.show(distances, np.arange(start, start + len(keys)))
    return nearest.measured(segment)


class _Lists:
    """One size's inverted lists."""

    def __init__(self, size: int, points: Any, books: Any) -> None:
        self.size, count, width = size, count_lists(size), points.shape[1]
        means = faiss.Kmeans(width, count, niter=3, max_points_per_centroid=40)
        means.cp.min_points_per_centroid = 1
        means.train(points)
        self.centroids = means.centroids
        self.near = means.index.search(points, min(OWN_LISTS, count))[1]
        self.index = faiss.IndexIVFPQ(means.index, width, count, books.M, books.nbits)
        self.index.pq, self.index.by_residual, self.index.is_trained = books, False, True
        self.agreeing: list[Any] = []

    def add(self, parents: slice, neighbors: Any, points: Any, codes: Any, rows: Any) -> None:
        """`points`, `codes` and `rows` are [parents, copies, ...]."""
        options = np.hstack([self.near[parents], self.near[neighbors, 0]])
        centroids = self.centroids[options]
        scores = points @ centroids.transpose(0, 2, 1) - (centroids**2).sum(axis=2)[:, None] / 2
        lists = np.take_along_axis(options, scores.argmax(axis=2), axis=1)
        self.agreeing += [self.index.quantizer.search(points[:2, 0], 1)[1][:, 0] == lists[:2, 0]]
        wanted = rows < self.size
        numbers = lists[wanted].astype("<u8")[:, None].view(np.uint8)
        labelled = np.hstack([numbers[:, : self.index.coarse_code_size()], codes[wanted]])
        self.index.add_sa_codes(labelled, rows[wanted])

    def save(self, real: Index, folder: Path) -> None:
        packed = faiss.IndexIVFPQFastScan(self.index)
        packed.nprobe = real.faiss_index.nprobe
        description = f"PCAR{packed.d},IVF{packed.nlist},PQ{packed.pq.M}x4fs"
        folder.mkdir()
        Index(packed, description, self.size, real.projection).save(folder)


def prepare(real: Shard, sizes: Sequence[int], queries: Any, folder: Path) -> None:
    """Writes the keys, and for each size an index and the queries' exact neighbours."""
    (segment,), index, largest = real.segments, real.index, max(sizes)
    assert index and index.projection is not None and segment.scales is not None
    count, width, books = len(segment), real.width, index.faiss_index.pq
    blocks = [slice(start, start + _BLOCK) for start in range(0, count, _BLOCK)]
    log("finding the real keys' neighbours")
    memory = Memory([real], Rule(1))
    neighbors = np.vstack([memory.search(segment.float_keys(b), NEIGHBORS)[2] for b in blocks])
    neighbors = np.where(neighbors < 0, np.arange(count)[:, None], neighbors)
    points = np.vstack([index.project(segment.float_keys(block)) for block in blocks])
    log("training the lists")
    lists = [_Lists(size, points, books) for size in sizes]
    nearest = [Nearest(queries) for _ in sizes]

    log("writing the entries")
    (folder / "keys").mkdir(parents=True)
    small = {"scales": segment.scales * np.float32(HEADROOM), "values": segment.values}
    for name, column in (small | {"pairs": segment.pairs, "positions": segment.pairs}).items():
        np.save(folder / f"keys/{name}.npy", np.resize(column, largest))
    header = open_memmap(folder / "keys/keys.npy", "w+", np.int8, (largest, width)).offset
    random, copies = np.random.default_rng(0), -(-largest // count)
    with (folder / "keys/keys.npy").open("r+b") as file:
        os.posix_fallocate(file.fileno(), header, largest * width)
        for start in range(0, count, _PARENTS):
            parents = slice(start, start + _PARENTS)
            mixed = np.column_stack([np.arange(count)[parents], neighbors[parents]])
            basis = segment.float_keys(mixed.ravel()).reshape(*mixed.shape, width)
            weights = SPREAD * random.standard_normal((len(mixed), copies, NEIGHBORS), np.float32)
            weights = np.concatenate([1 - weights.sum(axis=2, keepdims=True), weights], axis=2)
            rows = mixed[:, :1] + count * np.arange(copies)  # [parents, copies]
            keys = weights @ (basis / small["scales"][parents, None, None])
            keys = np.clip(np.rint(keys, out=keys), -127, 127, out=keys).astype(np.int8)
            for copy, first in enumerate(rows[0].tolist()):
                own = keys[: max(largest - first, 0), copy].tobytes()
                os.pwrite(file.fileno(), own, header + first * width)

            # Projections and distances are linear in the weights, so they need not read the keys.
            moved = weights @ points[mixed]
            codes = books.compute_codes(moved.reshape(rows.size, -1)).reshape(*rows.shape, -1)
            lengths = (weights @ (basis @ basis.transpose(0, 2, 1)) * weights).sum(axis=2)
            products = (basis.reshape(-1, width) @ (-2 * queries.T)).reshape(*mixed.shape, -1)
            distances = weights @ products + lengths[..., None]
            for own_lists, own_nearest in zip(lists, nearest, strict=True):
                used = np.s_[:, : -(-own_lists.size // count)]
                own_lists.add(parents, neighbors[parents], moved[used], codes[used], rows[used])
                wanted = rows < own_lists.size
                own_nearest.show(distances[wanted].T, rows[wanted])

    log("saving the indexes")
    facts = {}
    for own_lists, own_nearest in zip(lists, nearest, strict=True):
        size = own_lists.size
        own_lists.save(index, folder / f"index-{size}")
        np.savez(folder / f"exact-{size}.npz", **own_nearest.measured(first_rows(folder, size)))
        facts[size] = np.concatenate(own_lists.agreeing).mean()
    (folder / "nearest_list_share.json").write_text(json.dumps(facts))
