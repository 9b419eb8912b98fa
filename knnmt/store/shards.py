"""Making a shard: its segment, and the index over it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from knnmt.errors import InputError
from knnmt.store.files import NewParts, seal
from knnmt.store.index import FLAT_LIMIT, Index
from knnmt.store.manifest import Manifest, Part, ShardRecord
from knnmt.store.segments import (
    Entries,
    as_segment,
    entry_type,
    map_segment,
    unresident,
    write_segment,
)


def require_factory(factory: str | None, width: int) -> None:
    """Refuses a bad Faiss factory string now, rather than after an hour of encoding."""
    if factory is not None:
        import faiss

        try:
            faiss.index_factory(width, factory)
        except RuntimeError as error:
            raise InputError(
                f"index: {factory!r} is not a Faiss factory string for keys of width {width}. "
                "Leave it out, and the index is chosen from the store's size."
            ) from error


def train_index(
    segment: Path, manifest: Manifest, threads: int | None, device: str = "cpu"
) -> Index | None:
    """None for a segment that is small enough to scan."""
    columns = map_segment(segment)
    if len(columns["values"]) <= FLAT_LIMIT:
        return None
    keyless = manifest.key_dtype == "none"
    with unresident(columns):
        return Index.build([as_segment(columns)], manifest.index_factory, threads, device, keyless)


def indexed_shard(segments: Sequence[Part], index: Index, folder: Path) -> ShardRecord:
    """Saves the index in `folder`."""
    index.save(folder)
    return ShardRecord(
        list(segments), seal(folder), index.description, index.size, index.trained_size
    )


def seal_shard(
    segment: Path, index: Index | None, make: Callable[[str], Path]
) -> list[ShardRecord]:
    """The shard of one finished segment, or no shard if that is empty."""
    if index:
        return [indexed_shard([seal(segment)], index, make("index"))]
    size = len(map_segment(segment)["values"])
    return [ShardRecord([seal(segment)], None, "flat", size, size)] if size else []


def built_shard(
    segment: Path, index: Index | None, key_dtype: str, make: Callable[[str], Path]
) -> list[ShardRecord]:
    """Like `seal_shard`, but first drops the keys that a store of short codes does without."""
    if index and key_dtype == "none":
        for name in ("keys.npy", "scales.npy"):
            (segment / name).unlink(missing_ok=True)
    frozen = not (segment / "keys.npy").exists()
    return [replace(shard, frozen=frozen) for shard in seal_shard(segment, index, make)]


def write_shard(
    parts: NewParts, manifest: Manifest, blocks: Iterable[Entries], threads: int | None
) -> list[ShardRecord]:
    segment = parts.make("segment")
    write_segment(segment, entry_type(manifest), blocks)
    try:
        index = train_index(segment, manifest, threads)
    except InputError:  # as yet too few entries for the expert's index, or too few are left
        index = train_index(segment, replace(manifest, index_factory=None), threads)
    return seal_shard(segment, index, parts.make)
