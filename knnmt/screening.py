"""Fits the screen that spares the CPU most of a model's output layer; see csrc/cpu/screen.h.

Decoder states vary in few directions, so a low-rank product ranks the vocabulary nearly as the
real layer does. The fit takes a few seconds, once for each model, and is kept in the user's cache.
"""

from contextlib import closing, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from zipfile import BadZipFile

import numpy as np

from knnmt import _core, probes
from knnmt.cache import cache_folder
from knnmt.errors import InputError
from knnmt.models.model import Model
from knnmt.models.spec import Floats, Linear, TransformerSpec

_VERSION = 2  # of the fit, in the cached file's name
_SMALLEST_LAYER = 1 << 22  # weights; a smaller one is cheap as it is
_RANK_SHARE = 4
_SHRINKAGE = 0.05  # toward equal variance, for text unlike the probes
_MARGINS = np.arange(4, 16, 0.5)  # nats
_KEPT_PROBABILITY = 0.995  # on average, over probes that the fit has not seen
_MOST_SURVIVORS = 1 / 24  # of the vocabulary; past that, screening saves little


def load_screen(model: Model, threads: int) -> Any:
    """None for a model that cannot be screened, or not to advantage."""
    spec = model.members[0]
    alone = len(model.members) == 1 and isinstance(spec, TransformerSpec)
    # States on other languages' text are not like those on the probes.
    reads_probes = model.source.replace("_", "-").split("-")[0] in (probes.LANGUAGE, "eng")
    if not (alone and reads_probes) or spec.output.weight.size < _SMALLEST_LAYER:
        return None
    fitted = _cached_fit(model, threads)
    if not fitted:
        return None
    down, up = Linear(fitted["down"], fitted["shift"]), Linear(fitted["up"], fitted["bias"])
    return _core.screen(down, up, float(fitted["margin"]), spec.output)


def fit_screen(output: Linear, states: Floats) -> dict[str, Any]:
    """The arrays of a screen for these decoder states, or nothing if none is good enough."""
    held_out, states = np.split(states, [len(states) // 5])
    weight, mean = output.weight, states.mean(axis=0)
    width = weight.shape[1]
    covariance = np.cov(states.T)
    variances, axes = np.linalg.eigh(covariance)
    deviations = np.sqrt(variances + _SHRINKAGE * variances.mean() + 1e-12)

    # What all logits share does not change their softmax.
    common = weight.mean(axis=0)
    gram = (weight.T @ weight) / len(weight) - np.outer(common, common)
    colour = axes * deviations
    strengths, directions = np.linalg.eigh(colour.T @ gram @ colour)
    rank = width // _RANK_SHARE
    # Both factors get half of each direction's strength, and are turned at random, so that
    # neither has outliers for int8 to lose precision on.
    balance = np.maximum(strengths[-rank:], 1e-12) ** 0.25
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((rank, rank)))[0]
    down = ((axes / deviations) @ (directions[:, -rank:] * balance) @ turn).T.astype(np.float32)
    basis = (colour @ (directions[:, -rank:] / balance) @ turn).astype(np.float32)
    up = weight @ basis - common @ basis
    own_bias = 0 if output.bias is None else output.bias
    fitted = {"down": down, "shift": -down @ mean, "up": up, "bias": weight @ mean + own_bias}

    kept, survivors = np.zeros((2, len(_MARGINS)))
    for block in np.array_split(held_out, len(held_out) // 64 + 1):
        logits = block @ weight.T + own_bias
        probs = np.exp(logits - logits.max(axis=1, keepdims=True))
        probs /= probs.sum(axis=1, keepdims=True)
        estimates = (block - mean) @ down.T @ up.T + fitted["bias"]
        behind = estimates.max(axis=1, keepdims=True) - estimates
        near = behind <= _MARGINS[-1]
        first_margin = np.searchsorted(_MARGINS, behind[near])
        kept += np.bincount(first_margin, probs[near], len(_MARGINS)).cumsum() / len(held_out)
        survivors += np.bincount(first_margin, None, len(_MARGINS)).cumsum() / len(held_out)
    good = (kept >= _KEPT_PROBABILITY) & (survivors <= _MOST_SURVIVORS * len(weight))
    return fitted | {"margin": _MARGINS[good.argmax()]} if good.any() else {}


def _cached_fit(model: Model, threads: int) -> dict[str, Any]:
    from knnmt.engine import Engine

    name = f"{model.fingerprint}-{model.source}-{model.target}-{_VERSION}.npz"
    with (
        suppress(OSError, InputError, BadZipFile, ValueError, EOFError),
        np.load(cache_folder("screens") / name) as saved,
    ):
        return dict(saved)
    with closing(Engine(model, device="cpu", threads=threads, key="final")) as engine:
        fitted = fit_screen(model.members[0].output, probes.probe_keys(engine))
    with suppress(OSError, InputError):  # without a cache, it is fitted each time
        folder = cache_folder("screens")
        with NamedTemporaryFile(dir=folder, delete=False) as file:
            np.savez(file, **fitted)
        Path(file.name).replace(folder / name)
    return fitted
