"""Reads `torch.save` files as plain data, without torch and without running anything they name.

Unpickling yields only inert records of the calls that the file asks for. A second pass reads the
few records that are known (tensors, namespaces, configurations) and leaves the rest as `Foreign`.
"""

import math
import os
import pickle
import struct
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from knnmt.errors import ModelError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_BFLOAT16 = "torch.BFloat16Storage"
_STORAGE_TYPES = {
    "torch.FloatStorage": "<f4",
    "torch.HalfStorage": "<f2",
    "torch.DoubleStorage": "<f8",
    _BFLOAT16: "<u2",
    "torch.LongStorage": "<i8",
    "torch.IntStorage": "<i4",
    "torch.ShortStorage": "<i2",
    "torch.CharStorage": "i1",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
}
Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Foreign:
    """Stands where the file holds an object of a class that is not read."""

    name: str


def read_checkpoint(path: str | os.PathLike[str], keys: Collection[str] | None = None) -> Any:
    """The saved object, or only these `keys` of a saved dict.

    Tensors become read-only numpy arrays, mapped from the file where possible; bfloat16 widens to
    float32, and tied tensors are one array. Namespaces and OmegaConf nodes become dicts.
    """
    try:
        with Path(path).open("rb") as file:
            read = _read_zip if file.read(4) == b"PK\x03\x04" else _read_legacy
            file.seek(0)
            saved, storages = read(file, np.asarray(np.memmap(path, np.uint8, "r")))
        if keys is not None:
            entries = saved.entries if isinstance(saved, _Call) else saved
            saved = {key: entries[key] for key in keys if key in entries}
        return _Interpreter(storages).plain(saved)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # pickle documents no limit to what bad bytes may raise
        raise ModelError(
            f"{path} is not a whole PyTorch checkpoint ({error!r:.100}). Copy or download it again."
        ) from None


class _Call:
    """A record of `name(*arguments)` and of what the file then put into the result."""

    name = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> _Call:
        call = super().__new__(cls)
        call.arguments, call.entries, call.state = arguments, {}, None
        return call

    def __call__(self, *arguments: Any) -> _Call:
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storage_types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> type[_Call]:
        return type("Call", (_Call,), {"name": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> tuple[str, str, int]:
        """A storage as its key, its type and its first element."""
        _, kind, key, _, _, *view = saved
        self.storage_types[key] = kind.name.replace("torch.cuda.", "torch.")
        return key, self.storage_types[key], view[0][1] if view and view[0] else 0


def _read_zip(file: IO[bytes], mapped: Bytes) -> tuple[Any, dict[str, Bytes]]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        unpickler = _Unpickler(archive.open(members["data.pkl"]))
        saved = unpickler.load()
        storages = {}
        for key in unpickler.storage_types:
            member = members[f"data/{key}"]
            if member.compress_type == zipfile.ZIP_STORED:
                # The data follows a 30-byte header, which ends in the lengths of two more fields.
                start = member.header_offset + 30
                start += sum(struct.unpack("<HH", mapped[start - 4 : start].tobytes()))
                storages[key] = mapped[start : start + member.file_size]
            else:
                storages[key] = np.frombuffer(archive.read(member), np.uint8)
    return saved, storages


def _read_legacy(file: IO[bytes], mapped: Bytes) -> tuple[Any, dict[str, Bytes]]:
    """Five pickles (magic, version, platform, object, storage keys), then the storages."""
    if _Unpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _Unpickler(file).load()
    _Unpickler(file).load()
    unpickler = _Unpickler(file)
    saved = unpickler.load()
    storages = {}
    for key in _Unpickler(file).load():
        (count,) = struct.unpack("<Q", file.read(8))
        size = count * np.dtype(_STORAGE_TYPES[unpickler.storage_types[key]]).itemsize
        if file.tell() + size > len(mapped):
            raise EOFError("it ends early")
        storages[key] = mapped[file.tell() : file.tell() + size]
        file.seek(size, os.SEEK_CUR)
    return saved, storages


class _Interpreter:
    def __init__(self, storages: dict[str, Bytes]) -> None:
        self._storages = storages
        self._tensors: dict[tuple[Any, ...], NDArray[Any]] = {}
        self._seen: dict[int, tuple[Any, Any]] = {}  # holds the object, so that its id stays its

    def plain(self, value: Any) -> Any:
        if isinstance(value, type):
            return Foreign(getattr(value, "name", ""))
        if not isinstance(value, _Call | dict | list | tuple):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, Foreign("a reference to itself")
            self._seen[id(value)] = value, self._convert(value)
        return self._seen[id(value)][1]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.plain(item) for item in value)
        name, arguments, state = value.name, value.arguments, value.state
        if name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            storage, offset, shape, strides = arguments[:4]
            layout: tuple[Any, ...] = (*storage, offset, tuple(shape), tuple(strides))
            if layout not in self._tensors:
                self._tensors[layout] = self._tensor(*layout)
            return self._tensors[layout]
        if name.startswith("torch._utils._rebuild_parameter"):
            return self.plain(arguments[0])
        if name == "collections.OrderedDict":
            return self.plain(dict(*arguments) | value.entries)
        if name == "collections.defaultdict":
            return self.plain(value.entries)
        if name == "argparse.Namespace":
            return self.plain(state or {})
        if name.startswith("omegaconf.") and isinstance(state, dict):
            return self.plain(state.get("_content", state.get("_val")))
        if name == "_codecs.encode":  # how protocol 2 spells bytes
            return arguments[0].encode("latin-1")
        if name in ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"):
            dtype = np.dtype(str(arguments[0].arguments[0]))
            if dtype.kind in "biuf":
                return np.frombuffer(self.plain(arguments[1]), dtype).item()
        if name.startswith("fairseq.dataclass.") and len(arguments) == 1:  # an enum's member
            return self.plain(arguments[0])
        return Foreign(name)

    def _tensor(
        self,
        key: str,
        kind: str,
        first: int,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> NDArray[Any]:
        dtype, storage = np.dtype(_STORAGE_TYPES[kind]), self._storages[key]
        if math.prod(shape) == 0:
            return np.empty(shape, dtype)
        # This constructor refuses a layout that reaches outside the storage.
        byte_strides = [stride * dtype.itemsize for stride in strides]
        array = np.ndarray(shape, dtype, storage, (first + offset) * dtype.itemsize, byte_strides)
        if kind == _BFLOAT16:
            return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
        return np.require(array, requirements=["ALIGNED"])
