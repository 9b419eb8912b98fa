"""The folders that fairseq-preprocess writes."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnmt.corpus import read_lines
from knnmt.errors import InputError
from knnmt.models.fairseq.task import Task
from knnmt.models.fairseq.text import ALREADY_SPLIT, FairseqTokenizer
from knnmt.models.model import Model
from knnmt.pair import Pair
from knnmt.text.dictionary import UNK, Dictionary

_ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


@dataclass(frozen=True)
class Sentences:
    """One language's side of a split. Each sentence ends in eos."""

    path: Path
    ids: NDArray[Any]
    starts: NDArray[Any]
    lengths: NDArray[Any]
    vocabulary_size: int
    added: int = 0  # the older layout stores each id plus one
    lines: list[str] | None = None  # raw text only

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> list[int]:
        start = self.starts[number]
        ids = self.ids[start : start + self.lengths[number]].astype(np.int64) - self.added
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.vocabulary_size:
            raise InputError(
                f"{self.path}: sentence {number} has ids outside the model's dictionary. "
                "Run fairseq-preprocess with the model's --srcdict and --tgtdict."
            )
        return ids.tolist()


def is_data_bin(path: str | os.PathLike[str]) -> bool:
    return any(Path(path).glob("*.*-*.*.idx"))


def read_split(
    folder: Path, split: str, task: Task, raw: bool | None = None
) -> tuple[Sentences, Sentences | None]:
    """The sources, and the targets if there are any. `raw` chooses where both forms exist."""
    prefix = _find_prefix(folder, split, task)
    if prefix is None:
        raise InputError(f"{folder} has no {split}.{task.source}-{task.target}.{task.source} data.")
    sources = _read_side(Path(f"{prefix}.{task.source}"), task.source_dictionary, raw)
    if sources is None:
        raise InputError(f"{prefix}.{task.source} is not in the form that --dataset-impl names.")
    targets = _read_side(Path(f"{prefix}.{task.target}"), task.target_dictionary, raw)
    if targets is not None and len(targets) != len(sources):
        raise InputError(f"{prefix} has {len(sources)} sources but {len(targets)} targets.")
    return sources, targets


def read_data_bin(
    folder: str | os.PathLike[str], model: Model, split: str = "train"
) -> Iterator[Pair]:
    """A split and its numbered parts (train, train1, ...) as pairs that encode to the same ids.

    A pair is ordinary text wherever that is possible. The others stay split into the model's
    symbols, and count as synthetic so that they are never given out as a stored translation.
    """
    folder, tokenizer = Path(folder), model.tokenizer
    if not isinstance(tokenizer, FairseqTokenizer):
        raise InputError(f"{folder} is binarised for a fairseq model. Give this model text files.")
    task = tokenizer.task
    _check_dictionaries(folder, task)
    for part in count():
        name = f"{split}{part or ''}"
        if part and _find_prefix(folder, name, task) is None:
            return
        sources, targets = read_split(folder, name, task)
        if targets is None:
            raise InputError(f"{folder}: {name} has no {task.target} side to store.")
        for number in range(len(sources)):
            yield _pair(tokenizer, sources[number], targets[number])._replace(origin=str(folder))


def _pair(tokenizer: FairseqTokenizer, source_ids: list[int], target_ids: list[int]) -> Pair:
    source_symbols = tokenizer.task.source_dictionary.string(source_ids)
    target_symbols = tokenizer.task.target_dictionary.string(target_ids)
    if UNK not in source_ids and UNK not in target_ids:
        source = tokenizer.source.decode(source_symbols)
        target = tokenizer.target.decode(target_symbols)
        if (tokenizer.source_ids(source), tokenizer.target_ids(target)) == (source_ids, target_ids):
            return Pair(source, target)
    return Pair(ALREADY_SPLIT + source_symbols, ALREADY_SPLIT + target_symbols, synthetic=True)


def _check_dictionaries(folder: Path, task: Task) -> None:
    sides = {task.source: task.source_dictionary, task.target: task.target_dictionary}
    for language, dictionary in sides.items():
        path = folder / f"dict.{language}.txt"
        symbols = Dictionary.load(path).symbols if path.is_file() else []
        if symbols != dictionary.symbols[: len(symbols)]:  # the model may add language tokens
            raise InputError(
                f"{path} is not the model's dictionary. "
                "Run fairseq-preprocess with the model's --srcdict and --tgtdict."
            )


def _find_prefix(folder: Path, split: str, task: Task) -> Path | None:
    for pair in (f"{task.source}-{task.target}", f"{task.target}-{task.source}"):
        prefix = folder / f"{split}.{pair}"
        if any(Path(f"{prefix}.{task.source}{suffix}").is_file() for suffix in ("", ".idx")):
            return prefix
    return None


def _read_side(path: Path, dictionary: Dictionary, raw: bool | None) -> Sentences | None:
    if raw is not False and path.is_file():
        lines = list(read_lines(path))
        rows = [dictionary.ids(line) for line in lines]
        lengths = np.array([len(row) for row in rows], np.int64)
        ids = np.fromiter((token for row in rows for token in row), np.int64)
        return Sentences(path, ids, lengths.cumsum() - lengths, lengths, len(dictionary), 0, lines)
    if raw or not Path(f"{path}.idx").is_file():
        return None
    try:
        return _read_binarised(path, len(dictionary))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except ValueError, KeyError, OverflowError, struct.error:
        raise InputError(
            f"{path}.idx and .bin are damaged, or are not mmap, lazy or cached data. "
            "Run fairseq-preprocess again."
        ) from None


def _read_binarised(path: Path, vocabulary_size: int) -> Sentences:
    index, data = Path(f"{path}.idx").read_bytes(), Path(f"{path}.bin")
    older = index.startswith(b"TNTIDX\0\0")
    if older:
        version, code, _, size, _ = struct.unpack_from("<5Q", index, 8)
        dtype = np.dtype(_ID_TYPES[code])
        offsets = np.frombuffer(index, "<i8", size + 1, 48 + 8 * (size + 1))
        starts, lengths = offsets[:-1], np.diff(offsets)
    else:
        magic, version, code, size = struct.unpack_from("<9sQBQ", index)
        if magic != b"MMIDIDX\0\0":
            raise ValueError(magic)
        dtype = np.dtype(_ID_TYPES[code])
        lengths = np.frombuffer(index, "<i4", size, 26)
        starts = np.frombuffer(index, "<i8", size, 26 + 4 * size) // dtype.itemsize
    ids = np.asarray(np.memmap(data, dtype, "r")) if data.stat().st_size else np.empty(0, dtype)
    if version != 1 or ((starts < 0) | (lengths < 0) | (starts + lengths > len(ids))).any():
        raise ValueError("the index does not fit the data")
    return Sentences(path, ids, starts, lengths, vocabulary_size, added=int(older))
