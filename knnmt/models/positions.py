"""Sinusoidal position tables, [length, width]: the sines first, then the cosines."""

import numpy as np
from numpy.typing import NDArray

from knnmt.models.spec import Floats


def fairseq_sinusoids(length: int, width: int, first: int = 2) -> Floats:
    """fairseq counts from one past its padding id, and its slowest wave has the rate 1 / 10000."""
    half = width // 2
    rates = 10000.0 ** -(np.arange(half) / (half - 1))
    angles = np.outer(np.arange(first, first + length), rates)
    return _table(angles, angles, np.zeros((length, width % 2)))


def marian_sinusoids(length: int, width: int) -> Floats:
    angles = np.outer(np.arange(length), 10000.0 ** -(np.arange(0, width, 2) / width))
    return _table(angles, angles[:, : width // 2])


def _table(sines: NDArray[np.float64], cosines: NDArray[np.float64], *rest: NDArray) -> Floats:
    return np.hstack([np.sin(sines), np.cos(cosines), *rest]).astype(np.float32)
