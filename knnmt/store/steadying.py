"""Takes some of a reverse model's mistakes out of the keys of back-translated pairs.

Where a made-up source is wrong, the key lies far from any that a real source would give. With the
target itself as its source, the model has the right meaning, but it is copying, and its keys are
unlike those of translating. A linear map from these keys to the others learns that difference and
cannot learn the mistakes, so it gives a second estimate of each key. The store gets their mean.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from knnmt.models.spec import Floats

BLOCK_ENTRIES = 16_384  # each block has its own map, so that nothing need be kept for additions
FEWEST_ENTRIES = 2048  # a map from fewer would only learn the keys by heart
_RIDGE = 100  # times the variance of a key's component


class Keyed(NamedTuple):
    """A stored sentence, encoded."""

    pair: int
    position: int  # of its first token, in the pair
    target: list[int]
    keys: Floats  # [tokens, width]
    copying_keys: Floats | None  # with the target as the source; only for a synthetic pair


def steadied(sentences: Iterable[Keyed]) -> Iterator[Keyed]:
    """The same sentences in order. Those of real pairs keep their keys."""
    block: list[Keyed] = []
    size = 0
    for sentence in sentences:
        block.append(sentence)
        size += len(sentence.keys)
        if size >= BLOCK_ENTRIES or block[0].copying_keys is None:
            yield from _steadied_block(block)
            block, size = [], 0
    yield from _steadied_block(block)


def _steadied_block(block: list[Keyed]) -> Iterator[Keyed]:
    copying = [each.copying_keys for each in block if each.copying_keys is not None]
    if sum(map(len, copying)) < FEWEST_ENTRIES:
        yield from block
        return
    keys = np.concatenate([each.keys for each in block if each.copying_keys is not None])
    keys += _regressed(keys, np.concatenate(copying))
    keys /= 2
    parts = iter(np.split(keys, np.cumsum([len(each) for each in copying])))
    for each in block:
        yield each if each.copying_keys is None else each._replace(keys=next(parts))


def _regressed(keys: Floats, inputs: Floats) -> Floats:
    """What ridge regression on the inputs predicts for each key."""
    mean, inputs = keys.mean(axis=0), inputs - inputs.mean(axis=0)
    ridge = (_RIDGE * inputs.var() + 1e-12) * np.eye(inputs.shape[1])
    weights = np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ (keys - mean))
    return inputs @ weights.astype(np.float32) + mean
