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
from knnmt.models.languages import primary
from knnmt.models.model import Model
from knnmt.models.spec import Floats, Linear, TransformerSpec

_VERSION = 4  # of the fit, in the cached file's name
_SMALLEST_LAYER = 1 << 22  # weights; a smaller one is cheap as it is
_RANK_SHARE = 4
_SHRINKAGE = 0.05  # toward equal variance, for text unlike the probes
_MARGINS = np.arange(4, 16, 0.5)  # nats
_MOST_TOKENS = 768  # in a row, where the rest are counted
_COUNTS_REST = np.array([[False], [True]])  # the two ways to treat the tokens past the margin
# The next two are averages over probes that the fit has not seen.
_MOST_ERRORS = np.array([[0.005], [0.02]])  # of a log-probability, in each way
_KEPT_CONTENDERS = 0.999  # of their probability
_CONTENDER_NATS = 3  # behind the best token; the search prunes what is further behind
_REST_COST = 1 / 100  # counting the rest takes as long as scoring this share of the vocabulary
_MOST_SURVIVORS = 1 / 24  # of the vocabulary; past that, screening saves little
_TINY = 1e-6


def load_screen(model: Model, threads: int) -> Any:
    """None for a model that cannot be screened, or not to advantage."""
    spec = model.members[0]
    alone = len(model.members) == 1 and isinstance(spec, TransformerSpec)
    has_probes = primary(model.source) in probes.LANGUAGES
    if not (alone and has_probes) or spec.output.weight.size < _SMALLEST_LAYER:
        return None
    fitted = _cached_fit(model, threads)
    if not fitted:
        return None
    down, up = Linear(fitted["down"], fitted["shift"]), Linear(fitted["up"], fitted["bias"])
    margins, counts_rest = fitted["margins"].tolist(), bool(fitted["counts_rest"])
    return _core.screen(down, up, spec.output, margins, _MOST_TOKENS, counts_rest)


def fit_screen(output: Linear, states: Floats) -> dict[str, Any]:
    """The arrays of a screen for these decoder states, or nothing if none is good enough."""
    held_out, states = np.split(states, [len(states) // 5])
    fitted = _low_rank(output, states)
    blocks = np.array_split(held_out, len(held_out) // 64 + 1)
    trials = np.concatenate([_try_margins(output, fitted, block) for block in blocks], axis=1)

    # Label smoothing spreads a tenth of the probability over the whole vocabulary. No margin keeps
    # that, but the estimates tell how much it is, short by a steady factor. An unsure row's margin
    # reaches down to that floor, so it gets a narrower one.
    widest = np.maximum((trials[0] <= _MOST_TOKENS).sum(axis=1, keepdims=True) - 1, 0)
    narrowed = np.take_along_axis(trials, np.minimum(np.arange(len(_MARGINS)), widest)[None], 2)
    survivors, kept, rest, contenders = np.stack([trials, narrowed], axis=2)  # [state, way, margin]
    factor = np.median((1 - kept + _TINY) / (rest + _TINY), axis=0)
    errors = np.abs(np.log(kept + _COUNTS_REST * factor * rest + _TINY)).mean(axis=0)
    shares = survivors.mean(axis=0) / len(output.weight)
    good = (errors <= _MOST_ERRORS) & (contenders.mean(axis=0) >= _KEPT_CONTENDERS)
    good &= shares <= _MOST_SURVIVORS
    if not good.any():
        return {}
    costs = np.where(good, shares + _COUNTS_REST * _REST_COST, np.inf)
    counts_rest, best = np.unravel_index(costs.argmin(), costs.shape)
    fitted["bias"] += np.log(factor[counts_rest, best])
    margins = _MARGINS[best::-1] if counts_rest else _MARGINS[[best]]
    return fitted | {"margins": margins, "counts_rest": counts_rest}


def _low_rank(output: Linear, states: Floats) -> dict[str, Any]:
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
    bias = weight @ mean - common @ mean + (0 if output.bias is None else output.bias)
    return {"down": down, "shift": -down @ mean, "up": up, "bias": bias, "common": common}


def _try_margins(output: Linear, fitted: dict[str, Any], states: Floats) -> Floats:
    """For each state and margin: the tokens within it, their probability, the estimate of the
    others', and the share that they hold of the contenders' probability."""
    logits = states @ output.weight.T + (0 if output.bias is None else output.bias)
    estimates = (states @ fitted["down"].T + fitted["shift"]) @ fitted["up"].T + fitted["bias"]
    estimates += (states @ fitted["common"])[:, None]
    trials = []
    for own, estimated in zip(logits, estimates, strict=True):
        top = own.max()
        odds = np.exp(own - top)
        first_margin = np.searchsorted(_MARGINS, estimated.max() - estimated)
        guessed = np.exp(estimated.astype(np.float64) - top)
        count, mass, guess, contending = (
            np.bincount(first_margin, weights, len(_MARGINS) + 1).cumsum()
            for weights in (None, odds, guessed, odds * (own > top - _CONTENDER_NATS))
        )
        rest = guess[-1] - guess
        trials.append([count, mass / mass[-1], rest / mass[-1], contending / contending[-1]])
    return np.array(trials).swapaxes(0, 1)[..., :-1]


def _cached_fit(model: Model, threads: int) -> dict[str, Any]:
    from knnmt.engine import Engine

    name = f"{model.fingerprint}-{model.source}-{model.target}-{_VERSION}.npz"
    with (
        suppress(OSError, InputError, BadZipFile, ValueError, EOFError),
        np.load(cache_folder("screens") / name) as saved,
    ):
        return dict(saved)
    text = probes.with_marks(probes.sentences(primary(model.source)))
    with closing(Engine(model, device="cpu", threads=threads, key="final")) as engine:
        states = probes.probe_keys(engine, text)
    fitted = fit_screen(model.members[0].output, states)
    with suppress(OSError, InputError):  # without a cache, it is fitted each time
        folder = cache_folder("screens")
        with NamedTemporaryFile(dir=folder, delete=False) as file:
            np.savez(file, **fitted)
        Path(file.name).replace(folder / name)
    return fitted
