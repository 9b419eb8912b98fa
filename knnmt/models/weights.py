"""A transformers checkpoint's tensors, by name, as float32."""

import json
import mmap
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnmt.errors import ModelError
from knnmt.models.repository import Config, Repository, damaged
from knnmt.models.spec import Floats, Linear

_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# NumPy has no bfloat16, so its bits are held as uint16 until they are widened.
_SAFETENSORS_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def release_pages() -> None:
    """Takes mapped weights out of this process's memory; they come back if they are read again."""
    for data in list(_mapped):
        data.madvise(mmap.MADV_DONTNEED)


class Weights:
    """float32 tensors are read-only views of the mapped file; other types are widened once."""

    def __init__(self, repository: Repository) -> None:
        self._model = repository.name
        self._tensors: dict[str, NDArray[Any]] = {}
        paths = [repository.require(*_FILES)]
        if paths[0].suffix == ".json":
            shards = sorted(set(Config(paths[0])["weight_map"].values()))
            paths = [repository.require(Path(shard).name) for shard in shards]
        for path in paths:
            if path.suffix == ".safetensors":
                tensors = _map_safetensors(path)
            else:
                tensors = _read_pickled(path)
            # A checkpoint saved without its output layer has no "model." before its names.
            self._tensors |= {name.removeprefix("model."): each for name, each in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, *names: str) -> Floats:
        """The first of `names` that is present: tied tensors are saved under any one of theirs."""
        name = next((name for name in names if name in self), None)
        if name is None:
            raise ModelError(
                f'The weights of "{self._model}" lack "{names[0]}". '
                "Give an unquantised encoder-decoder checkpoint that matches its config.json."
            )
        saved = tensor = self._tensors[name]
        if tensor.dtype == np.uint16:
            tensor = np.left_shift(tensor, 16, dtype=np.uint32).view(np.float32)
        tensor = np.require(tensor, np.float32, ["C_CONTIGUOUS", "ALIGNED"])
        if tensor is not saved:  # tied tensors stay one array
            self._tensors |= {key: tensor for key, each in self._tensors.items() if each is saved}
        return tensor

    def linear(self, name: str, scale: float = 1.0) -> Linear:
        weight = self.get(f"{name}.weight")
        bias = self.get(f"{name}.bias") if f"{name}.bias" in self else None
        if scale == 1:
            return Linear(weight, bias)
        factor = np.float32(scale)
        return Linear(weight * factor, None if bias is None else bias * factor)


def _read_pickled(path: Path) -> dict[str, NDArray[Any]]:
    from knnmt.models.pickled import read_checkpoint

    saved = read_checkpoint(path)
    if not isinstance(saved, dict):
        raise damaged(path, "it holds no table of weights")
    arrays = {name: each for name, each in saved.items() if isinstance(each, np.ndarray)}
    return {name: each for name, each in arrays.items() if each.dtype.kind == "f"}


def _map_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    """The safetensors package would copy every tensor, and cannot give bfloat16 to NumPy."""
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        _mapped.add(data)
        start = 8 + int.from_bytes(data[:8], "little")
        if start > len(data):
            raise ValueError("it is not a whole safetensors file")
        tensors = {}
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__" and entry["dtype"] in _SAFETENSORS_TYPES:
                begin, end = entry["data_offsets"]
                raw = np.frombuffer(data, np.uint8, end - begin, start + begin)
                tensors[name] = raw.view(_SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, error) from error
    return tensors
