"""What the native Transformer needs to know of a checkpoint, whatever its family.

Arrays are float32. Anything that is linear and fixed is folded in here, so that the native code
has no case for it: the query scale, the embedding scale, position offsets, input and output
projections.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True)
class Linear:
    weight: Floats  # [out, in]
    bias: Floats | None = None  # [out]


@dataclass(frozen=True)
class Norm:
    gain: Floats  # [width]
    bias: Floats | None = None  # [width]
    epsilon: float = 1e-5
    centered: bool = True  # False is RMS norm


@dataclass(frozen=True)
class Attention:
    norm: Norm
    query: Linear  # already scaled: scores are plain dot products
    key: Linear
    value: Linear
    output: Linear


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    inner: Linear  # the activation is applied to this
    outer: Linear
    gate: Linear | None = None  # gated variants multiply the activation by this


@dataclass(frozen=True)
class Layer:
    self_attention: Attention
    feed_forward: FeedForward
    cross_attention: Attention | None = None  # decoder only


@dataclass(frozen=True)
class Stack:
    """An encoder or a decoder."""

    embeddings: Floats  # [vocabulary, width]
    layers: list[Layer]
    heads: int
    activation: Activation
    pre_norm: bool
    embedding_scale: float = 1.0
    positions: Floats | None = None  # [longest sequence, width]; row 0 is for the first token
    # [heads, 2 * reach + 1], added to self-attention scores. Column reach + d is for a key d
    # places after the query; farther keys take the outermost column.
    relative_bias: Floats | None = None
    embedding_norm: Norm | None = None
    final_norm: Norm | None = None


@dataclass(frozen=True)
class TransformerSpec:
    encoder: Stack
    decoder: Stack
    output: Linear  # [target vocabulary, decoder width]
