"""A researcher's own mixing rule, as a Python function; see docs/research.md."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from knnmt import _core
from knnmt.errors import InputError
from knnmt.memory import Memory
from knnmt.models.spec import Floats
from knnmt.options import Options

# (distances [rows, k], tokens [rows, k], the model's log-probabilities [rows, vocabulary]) ->
# log-probabilities [rows, vocabulary], which need not be normalised.
Mixer = Callable[[Floats, NDArray[np.int32], Floats], ArrayLike]


def within_vocabulary(
    distances: Floats, tokens: NDArray[np.int32], vocabulary: int
) -> tuple[Floats, NDArray[np.int32]]:
    """A dense row has no place for tokens that only a store can write, so they count as missing."""
    beyond = tokens >= vocabulary
    order = np.argsort(beyond, axis=1, kind="stable")  # missing neighbours come last
    return (
        np.take_along_axis(np.where(beyond, np.float32(np.inf), distances), order, axis=1),
        np.take_along_axis(np.where(beyond, np.int32(-1), tokens), order, axis=1),
    )


def are_logits(rows: Floats) -> bool:
    """Whether each row has a softmax: no NaN, no +inf, and something above -inf."""
    return bool(np.isfinite(rows.max(axis=1)).all())


def native_mixer(mixer: Mixer, options: Options, memory: Memory | None, vocabulary: int) -> Any:
    if not callable(mixer):
        raise InputError(f"mixer: expected a function, got {type(mixer).__name__}.")
    if memory is None:
        raise InputError("A mixer mixes a store's neighbours in. Give a store too.")
    if options.knn_weight is not None or options.knn_temperature is not None:
        raise InputError("A mixer replaces knn_weight and knn_temperature. Give it or them.")
    k, temperature = options.k or memory.rule.k, np.float32(options.temperature)

    def edit(distances: Floats, tokens: NDArray[np.int32], logits: Floats) -> None:
        log_probs = (logits - logits.max(axis=1, keepdims=True)) / temperature
        log_probs -= np.log(np.exp(log_probs).sum(axis=1, keepdims=True))
        # Past k, the rows are room for other requests that ask for more.
        neighbors = within_vocabulary(distances[:, :k], tokens[:, :k], vocabulary)
        mixed = np.asarray(mixer(*neighbors, log_probs), np.float32)
        if mixed.shape != logits.shape:
            raise InputError(f"mixer: expected it to return {logits.shape}, got {mixed.shape}.")
        if not are_logits(mixed):
            raise InputError(
                "mixer: it returned NaN, +inf or a row of -inf. Note that a neighbour may be "
                "missing, with distance inf and token -1."
            )
        np.multiply(mixed, temperature, out=logits)  # the search divides by it again

    return _core.Mixer(edit, vocabulary)
