"""Where each toolkit keeps its keys, values and index, and as what types.

Their .npy files have no header: each is a bare dump of rows.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnmt.errors import InputError
from knnmt.models import Model

_PAPER = "urvashik/knnmt"
_BLOCK_ROWS = 8192
_PAIRED_FILE = re.compile(r"(.*)_(?:keys|vals)\.npy")
_TRANSFORMERS_STORE = re.compile(r"dstore_(.+_(\d+)_(\d+))")  # model type, rows, width
_TRANSFORMERS_INDEX = re.compile(r"index_(.+_\d+_\d+)\.indexed")


@dataclass(frozen=True)
class Dump:
    path: Path
    dtype: str
    rows: int
    width: int = 1

    def __post_init__(self) -> None:
        size = self.path.stat().st_size
        if self.rows < 1:
            raise InputError(f'"{self.path}" holds no entries.')
        if size < self.rows * self.width * np.dtype(self.dtype).itemsize:
            raise InputError(
                f'"{self.path}" has {size:,} bytes, too few for {self.rows:,} rows of '
                f"{self.width} {np.dtype(self.dtype).name}. Copy it again."
            )

    def blocks(self) -> Iterator[NDArray[Any]]:
        """[rows, width] at a time, read rather than mapped so that they do not stay resident."""
        with self.path.open("rb") as file:
            for start in range(0, self.rows, _BLOCK_ROWS):
                rows = min(_BLOCK_ROWS, self.rows - start)
                yield np.fromfile(file, self.dtype, rows * self.width).reshape(rows, self.width)


@dataclass(frozen=True)
class Layout:
    toolkit: str
    usual_key: str
    keys: Dump | None
    values: Dump | None  # None: the index's ids are the tokens
    index: Path | None


def find_layout(origin: Path, model: Model) -> Layout:
    """`origin` is a store's folder, any one of its files, or the prefix that they share."""
    if origin.is_dir():
        return _knn_box(origin) if _is_knn_box(origin) else _paired(_only_prefix(origin), model)
    if origin.name in ("config.json", "keys.npy", "vals.npy", "keys.faiss_index"):
        return find_layout(origin.parent, model)
    if match := _TRANSFORMERS_INDEX.fullmatch(origin.name):
        return _paired(origin.with_name(f"dstore_{match[1]}"), model)
    if match := _PAIRED_FILE.fullmatch(str(origin)):
        return _paired(Path(match[1]), model)
    if Path(f"{origin}_vals.npy").exists():
        return _paired(origin, model)
    if origin.is_file():
        return Layout(_PAPER, "ffn_input", None, None, origin)
    raise InputError(f'There is no folder, file or {origin.name}_vals.npy at "{origin}".')


def _only_prefix(folder: Path) -> Path:
    names = sorted(path.name for path in folder.glob("*_vals.npy"))
    if len(names) > 1:
        raise InputError(f'"{folder}" holds several stores: {", ".join(names)}. Give one file.')
    if not names:
        raise InputError(
            f"\"{folder}\" has neither knn-box's config.json nor a *_vals.npy. For the paper's "
            "--use-faiss-only, give the index file itself."
        )
    return folder / names[0].removesuffix("_vals.npy")


def _paired(prefix: Path, model: Model) -> Layout:
    keys, values = Path(f"{prefix}_keys.npy"), Path(f"{prefix}_vals.npy")
    if match := _TRANSFORMERS_STORE.fullmatch(prefix.name):
        rows, width = int(match[2]), int(match[3])
        if values.stat().st_size != 4 * rows:
            raise InputError(f'"{values}" does not hold the {rows:,} int32 that its name states.')
        return Layout(
            "knn-transformers",
            "ffn_input",
            Dump(keys, "<f2", rows, width) if keys.exists() else None,
            Dump(values, "<i4", rows),
            _existing(prefix.with_name(f"index_{match[1]}.indexed")),
        )
    tokens = _paper_values(values, model)
    states = _paper_keys(keys, tokens, model.key_width) if keys.exists() else None
    return Layout(_PAPER, "ffn_input", states, tokens, None)


def _paper_values(path: Path, model: Model) -> Dump:
    """int64, or int16 with --dstore-fp16. Nothing says which, but no token id fills 64 bits."""
    size = path.stat().st_size
    if size % 8 == 0:
        wide = Dump(path, "<u8", size // 8)
        if all(block.max() < 2**31 for block in wide.blocks()):
            return Dump(path, "<i8", size // 8)
    if model.vocabulary_size > 2**16:
        raise InputError(
            f'"{path}" holds 16-bit token ids (--dstore-fp16), and the model has '
            f"{model.vocabulary_size:,} tokens, so ids above 65,535 were lost when it was written. "
            "Build a store from the text with `knnmt build`."
        )
    return Dump(path, "<u2", size // 2)  # unsigned, as ids above 32,767 were written negative


def _paper_keys(path: Path, values: Dump, width: int) -> Dump:
    size = path.stat().st_size
    for dtype in ["<f2"] if values.dtype == "<u2" else ["<f4", "<f2"]:
        if size == values.rows * width * np.dtype(dtype).itemsize:
            return Dump(path, dtype, values.rows, width)
    raise InputError(
        f'"{path}" has {size:,} bytes, which is not {values.rows:,} keys of width {width} (this '
        "model's decoder). Import whole files, with the model that they were built with."
    )


def _is_knn_box(folder: Path) -> bool:
    return (folder / "config.json").exists() and not any(folder.glob("*_vals.npy"))


def _knn_box(folder: Path) -> Layout:
    config = folder / "config.json"
    try:
        arrays = json.loads(config.read_bytes())["data_infos"]
        rows, width = map(int, arrays["keys"]["shape"])
        value_rows = int(arrays["vals"]["shape"][0])
        key_type = "<f2" if "float16" in arrays["keys"]["dtype"] else "<f4"
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f'"{config}" does not describe the keys and vals of knn-box.') from error
    if value_rows != rows:
        raise InputError(f'"{config}" lists {rows:,} keys but {value_rows:,} values.')
    if "merge_weights" in arrays:
        raise InputError(
            f'"{folder}" is a greedy-merge store, and knnmt has no use for its weights. '
            "Import the store that it was made from."
        )
    keys = folder / "keys.npy"
    return Layout(
        "knn-box",
        "final",
        Dump(keys, key_type, rows, width) if keys.exists() else None,
        Dump(folder / "vals.npy", "<i8", rows),  # it widens every integer type
        _existing(folder / "keys.faiss_index"),
    )


def _existing(path: Path) -> Path | None:
    return path if path.exists() else None
