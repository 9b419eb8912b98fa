"""Which decoder state a store's keys are. No toolkit records it, but the keys show it.

Two of the three states come straight out of a norm. Undo that norm's gain and bias, and every key
has a mean square of exactly 1; with another norm's, or another model's, it has not.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnmt.engine import require_key_type
from knnmt.errors import InputError
from knnmt.models import Model
from knnmt.models.spec import Norm

_TOLERANCE = 0.01  # well above the rounding of a model run in 16 bits


def choose_key(model: Model, sample: NDArray[Any] | None, given: str | None, usual: str) -> str:
    """`sample` is None where the keys are gone: only `given` or the toolkit's habit can tell."""
    if given is not None:
        require_key_type(given)
    # A torch module's norms are not known, and a wrong width is named later.
    if sample is None or not model.members or sample.shape[1] != model.key_width:
        return given or usual
    errors = {key: _misfit(sample, norm) for key, norm in _norms(model).items()}
    limit = min(2 * min(errors.values(), default=0), _TOLERANCE)
    fitting = [key for key, error in errors.items() if error <= limit]
    if given and fitting and given not in fitting:
        raise InputError(f"These keys are this model's {fitting[0]}, not {given}. Leave out --key.")
    if not given and not fitting:
        raise InputError(
            f'These keys are neither the ffn_input nor the final state of "{model.name}". Import '
            "with the model that the store was built with; if this is it, name the state with "
            "--key (layer_output for knn-transformers' last_ffn_output)."
        )
    return given or (usual if usual in fitting else fitting[0])


def _norms(model: Model) -> dict[str, Norm]:
    """The norm that each state comes out of."""
    decoder = model.members[0].decoder
    layer = decoder.layers[-1]
    last = None if decoder.pre_norm else layer.feed_forward.norm
    before = layer.feed_forward if decoder.pre_norm else layer.cross_attention
    norms = {
        "ffn_input": before and before.norm,
        "final": decoder.final_norm or last,
        "layer_output": last,
    }
    return {key: norm for key, norm in norms.items() if norm}


def _misfit(keys: NDArray[Any], norm: Norm) -> float:
    with np.errstate(all="ignore"):  # keys read as the wrong type hold anything
        centered = keys[:512].astype(np.float64) - (0 if norm.bias is None else norm.bias)
        plain = centered / np.where(norm.gain == 0, np.inf, norm.gain)
        error = np.abs(np.sqrt(np.mean(plain**2, axis=1)) - 1)
        error += np.abs(plain.mean(axis=1)) * norm.centered
    return float(np.median(np.nan_to_num(error, nan=np.inf)))
