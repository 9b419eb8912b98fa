"""The mixing of kNN-MT as one fused operation on NumPy, torch or CuPy arrays; see docs/ops.md."""

import numbers
import sys
from typing import Any

from knnmt import _core
from knnmt.devices import cuda_module
from knnmt.errors import InputError

__all__ = ["mix"]


_LIBRARIES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray"}
# DLPack's device types. Pinned host memory (3) and managed memory (13) count as their kin.
_PLACES = {1: "cpu", 3: "cpu", 2: "cuda", 13: "cuda"}


def mix[Array](
    logits: Array,  # [rows, vocabulary]; log-probabilities are logits too
    distances: Any,  # [rows, k], squared L2, in any order
    tokens: Any,  # [rows, k], -1 where a neighbour is missing
    temperature: float,
    weight: Any,  # lambda: a number, or an array [rows]
    *,
    normalized: bool = False,
    out: Any = None,
    check: bool = True,
) -> Array:
    """log(weight * p_knn + (1 - weight) * softmax(logits)), as float32 [rows, vocabulary].

    p_knn(y) ∝ Σ [token = y] exp(-distance / temperature). A row with no neighbour keeps the
    model's distribution. `normalized` takes the logits as log-probabilities, which saves a pass.
    `out` receives the result and may be the logits. `check=False` skips the range checks of tokens
    and weights, which on a GPU wait for it; values out of range are then ignored or clamped.
    """
    arrays = {"logits": logits, "distances": distances, "tokens": tokens}
    per_row = not isinstance(weight, numbers.Real)
    arrays |= {"weight": weight} if per_row else {}
    arrays |= {} if out is None else {"out": out}
    place, gpu = _common_place(arrays)
    _check_shapes(arrays)
    if not isinstance(temperature, numbers.Real) or not 1e-30 < float(temperature) < 1e30:
        raise InputError(f"mix: expected a positive temperature, got {temperature!r}.")
    if not per_row and not 0 <= weight <= 1:
        raise InputError(f"mix: expected a weight from 0 to 1, got {weight!r}.")

    if out is None:
        out = arrays["out"] = _empty_like(logits)
    # The capsules keep the arrays' descriptions alive until the operation has been launched.
    capsules = {name: _export(name, array, place) for name, array in arrays.items()}
    ordered = map(capsules.get, ("logits", "distances", "tokens", "weight", "out"))
    try:
        op = _core.DenseOp(*ordered, temperature, 0 if per_row else weight, bool(normalized))
    except ValueError as error:
        types = ", ".join(f"{name} {array.dtype}" for name, array in arrays.items())
        raise InputError(f"mix: {error} (got {types}).") from error
    if check:
        _check_range("tokens", tokens, -1, out.shape[1] - 1)
        if per_row:
            _check_range("weights", weight, 0, 1)
    if place == "cpu":
        op.run_on_host()
    else:
        cuda_module().mix(op, gpu, _current_stream(logits, gpu))
    return out


def _library(array: Any) -> str | None:
    for name, kind in _LIBRARIES.items():
        if name in sys.modules and isinstance(array, getattr(sys.modules[name], kind)):
            return name
    return None


def _common_place(arrays: dict[str, Any]) -> tuple[str, int]:
    places = {}
    for name, array in arrays.items():
        if _library(array) is None:
            got = type(array).__name__
            raise InputError(f"mix: expected {name} as a NumPy, torch or CuPy array, got {got}.")
        try:
            kind, number = array.__dlpack_device__()
            places[name] = _PLACES[kind], number
        except (KeyError, ValueError) as error:
            raise InputError(
                f"mix: expected {name} on the CPU or a CUDA GPU, got {array.device}."
            ) from error
    if len(set(places.values())) > 1:
        got = ", ".join(f"{name} on {kind}:{number}" for name, (kind, number) in places.items())
        raise InputError(f"mix: expected all arrays on one device, got {got}.")
    return places["logits"]


def _check_shapes(arrays: dict[str, Any]) -> None:
    logits, distances = tuple(arrays["logits"].shape), tuple(arrays["distances"].shape)
    if len(logits) != 2 or not logits[1]:
        raise InputError(f"mix: expected logits of shape (rows, vocabulary), got {logits}.")
    most = _core.MAX_NEIGHBORS
    if len(distances) != 2 or distances[0] != logits[0] or not 1 <= distances[1] <= most:
        raise InputError(
            f"mix: expected distances of shape ({logits[0]}, 1 to {most}), got {distances}."
        )
    for name, shape in {"tokens": distances, "weight": logits[:1], "out": logits}.items():
        if name in arrays and (got := tuple(arrays[name].shape)) != shape:
            raise InputError(f"mix: expected {name} of shape {shape}, got {got}.")


def _check_range(name: str, values: Any, low: int, high: int) -> None:
    inside = (values >= low) & (values <= high)
    if not inside.all():
        raise InputError(f"mix: expected {name} from {low} to {high}, got {values[~inside][0]}.")


def _empty_like(logits: Any) -> Any:
    library = sys.modules[str(_library(logits))]
    if library.__name__ != "cupy":
        return library.empty(logits.shape, dtype=library.float32, device=logits.device)
    with logits.device:
        return library.empty(logits.shape, dtype=library.float32)


def _export(name: str, array: Any, place: str) -> Any:
    # -1 asks for no synchronisation: the kernel runs on the stream that the caller is using.
    stream = -1 if place == "cuda" else None
    try:
        if place == "cuda" and _library(array) == "torch":
            with sys.modules["torch"].cuda.device(array.device):
                return array.__dlpack__(stream=stream)
        if _library(array) == "numpy":  # only the versioned form can say "read-only"
            return array.__dlpack__(max_version=(1, 0))
        return array.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"mix: cannot use {name} in place: {error}.") from error


def _current_stream(logits: Any, gpu: int) -> int:
    if _library(logits) == "torch":
        return sys.modules["torch"].cuda.current_stream(gpu).cuda_stream
    return sys.modules["cupy"].cuda.get_current_stream(gpu).ptr
