"""A fairseq Transformer's state dict as a `TransformerSpec`."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from knnmt.errors import ModelError
from knnmt.models.fairseq.settings import Settings, as_list
from knnmt.models.positions import fairseq_sinusoids
from knnmt.models.spec import (
    Activation,
    Attention,
    FeedForward,
    Floats,
    Layer,
    Linear,
    Norm,
    Stack,
    TransformerSpec,
)

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "swish": "silu",
}
_OLD_NORMS = {
    "encoder": ("self_attn_layer_norm", "final_layer_norm"),
    "decoder": ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"),
}
_NOT_WEIGHTS = re.compile(r".*\.(version|embed_positions\.(_float_tensor|weights))")
_FIRST_POSITION = 2  # the pad id + 1
_MOST_SINUSOIDS = 8192  # some checkpoints state a huge limit to mean none


def read_spec(state: Mapping[str, Any], settings: Settings) -> TransformerSpec:
    tensors = _Tensors(state)
    encoder, decoder = (_Side(tensors, side, settings).stack() for side in ("encoder", "decoder"))
    tied = settings.get("share_decoder_input_output_embed") or settings.get("share_all_embeddings")
    names = ["decoder.output_projection.weight", "decoder.embed_out"]
    if tied:
        names += ["decoder.embed_tokens.weight", "encoder.embed_tokens.weight"]
    output = tensors.get(*names, shape=(len(decoder.embeddings), None))
    if "decoder.project_out_dim.weight" in tensors:
        output = output @ tensors.get("decoder.project_out_dim.weight", shape=(len(output.T), None))
    if output.shape != decoder.embeddings.shape:
        raise ModelError(f"its output layer {output.shape} does not fit its decoder.")
    if unread := tensors.unread():
        raise ModelError(
            f"it holds {len(unread)} weights that fairseq's Transformer does not have, such as "
            f"{unread[0]}. They would change the result, so it is not supported."
        )
    return TransformerSpec(encoder, decoder, Linear(output))


class _Tensors:
    """A state dict under today's names, which knows what has been read of it."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._tensors: dict[str, Any] = {}
        for name, tensor in state.items():
            if not isinstance(tensor, np.ndarray):
                raise ModelError(f"{name} is not a plain tensor. Give an unquantised checkpoint.")
            if old := re.fullmatch(r"(.*)\.in_proj_(weight|bias)", name):
                for part, rows in zip("qkv", np.array_split(tensor, 3), strict=True):
                    self._tensors[f"{old[1]}.{part}_proj.{old[2]}"] = rows
                continue
            for number, norm in enumerate(_OLD_NORMS.get(name.partition(".")[0], ())):
                name = name.replace(f".layer_norms.{number}.", f".{norm}.")
            self._tensors[name] = tensor
        self._unread = {name for name in self._tensors if not _NOT_WEIGHTS.fullmatch(name)}
        self._widened: dict[int, Floats] = {}  # so that tied tensors stay one array

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, *names: str, shape: tuple[int | None, ...]) -> Floats:
        """The first of `names` that is present. None in `shape` stands for any size."""
        name = next((name for name in names if name in self), None)
        if name is None:
            raise ModelError(f"it lacks {names[0]}, so it is not a whole Transformer.")
        tensor = self._tensors[name]
        if tensor.ndim != len(shape) or any(
            wanted not in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        ):
            raise ModelError(f"expected {name} of shape {shape}, got {tensor.shape}.")
        self._unread.discard(name)
        if id(tensor) not in self._widened:
            self._widened[id(tensor)] = np.ascontiguousarray(tensor, np.float32)
        return self._widened[id(tensor)]

    def linear(self, name: str, outputs: int | None, inputs: int | None) -> Linear:
        weight = self.get(f"{name}.weight", shape=(outputs, inputs))
        return Linear(weight, self.get(f"{name}.bias", shape=(len(weight),)))

    def norm(self, name: str, width: int) -> Norm:
        gain, bias = (self.get(f"{name}.{part}", shape=(width,)) for part in ("weight", "bias"))
        return Norm(gain, bias)

    def discard(self, prefix: str) -> None:
        self._unread -= {name for name in self._unread if name.startswith(prefix)}

    def unread(self) -> list[str]:
        return sorted(self._unread)


class _Side:
    """Reads the encoder or the decoder."""

    def __init__(self, tensors: _Tensors, side: str, settings: Settings) -> None:
        self._tensors, self._side, self._settings = tensors, side, settings
        self._width = self._width_of(side)
        self._heads = int(settings[f"{side}_attention_heads"])
        if self._heads < 1 or self._width % self._heads:
            raise ModelError(f"{self._heads} heads do not divide its {side}'s width {self._width}.")

    def stack(self) -> Stack:
        tensors, side, settings, width = self._tensors, self._side, self._settings, self._width
        activation = str(settings["activation_fn"])
        if activation not in _ACTIVATIONS:
            raise ModelError(
                f"it uses the activation_fn {activation!r}; knnmt runs {', '.join(_ACTIVATIONS)}."
            )
        embedding_norm = None
        if f"{side}.layernorm_embedding.weight" in tensors:
            embedding_norm = tensors.norm(f"{side}.layernorm_embedding", width)
        embeddings, positions = self._embeddings(), self._positions()
        # The encoder applies this after adding positions, so it cannot be folded past a norm.
        if "encoder.quant_noise.weight" in tensors and side == "encoder" and not embedding_norm:
            noise = tensors.get("encoder.quant_noise.weight", shape=(width, width)).T
            embeddings = embeddings @ noise
            positions = None if positions is None else positions @ noise
        pre_norm = bool(settings.get(f"{side}_normalize_before"))
        return Stack(
            embeddings=embeddings,
            layers=[self._layer(f"{side}.layers.{number}") for number in self._layer_numbers()],
            heads=self._heads,
            activation=_ACTIVATIONS[activation],
            pre_norm=pre_norm,
            embedding_scale=1.0 if settings.get("no_scale_embedding") else math.sqrt(width),
            positions=positions,
            embedding_norm=embedding_norm,
            final_norm=self._final_norm() if pre_norm else None,
        )

    def _width_of(self, side: str) -> int:
        return len(self._tensors.get(f"{side}.layers.0.fc2.bias", shape=(None,)))

    def _embeddings(self) -> Floats:
        names = [f"{self._side}.embed_tokens.weight"]
        if self._settings.get("share_all_embeddings"):
            names += ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
        table = self._tensors.get(*names, shape=(None, None))
        for name in ("decoder.quant_noise.weight", "decoder.project_in_dim.weight"):
            if self._side == "decoder" and name in self._tensors:
                table = table @ self._tensors.get(name, shape=(None, table.shape[1])).T
        if table.shape[1] != self._width:
            raise ModelError(f"its {self._side}'s embeddings do not fit its layers.")
        return table

    def _positions(self) -> Floats | None:
        if self._settings.get("no_token_positional_embeddings"):
            return None
        name = f"{self._side}.embed_positions.weight"
        if name in self._tensors:
            return self._tensors.get(name, shape=(None, self._width))[_FIRST_POSITION:]
        limit = self._settings[f"max_{'source' if self._side == 'encoder' else 'target'}_positions"]
        return fairseq_sinusoids(min(int(limit), _MOST_SINUSOIDS), self._width)

    def _final_norm(self) -> Norm | None:
        name, version = f"{self._side}.layer_norm", f"{self._side}.version"
        number = self._tensors.get(version, shape=(1,))[0] if version in self._tensors else 1
        if number < (2 if self._side == "encoder" else 3):
            self._tensors.discard(f"{name}.")  # fairseq drops it from older checkpoints
            return None
        if self._side == "decoder" and self._settings.get("no_decoder_final_norm"):
            return None
        return self._tensors.norm(name, self._width)

    def _layer_numbers(self) -> list[int]:
        count = 0
        while f"{self._side}.layers.{count}.fc1.weight" in self._tensors:
            count += 1
        kept = self._settings.get(f"{self._side}_layers_to_keep")
        if kept in (None, ""):
            return list(range(count))
        numbers = sorted(map(int, as_list(str(kept).strip("[]"))))
        for number in set(range(count)).difference(numbers):
            self._tensors.discard(f"{self._side}.layers.{number}.")
        return numbers

    def _layer(self, name: str) -> Layer:
        inner = self._tensors.linear(f"{name}.fc1", None, self._width)
        feed_forward = FeedForward(
            self._tensors.norm(f"{name}.final_layer_norm", self._width),
            inner,
            self._tensors.linear(f"{name}.fc2", self._width, len(inner.weight)),
        )
        own = self._attention(f"{name}.self_attn", self._width, head_gains=f"{name}.c_attn")
        if self._side == "encoder":
            return Layer(own, feed_forward)
        cross = self._attention(f"{name}.encoder_attn", self._width_of("encoder"))
        return Layer(own, feed_forward, cross)

    def _attention(self, name: str, context_width: int, head_gains: str = "") -> Attention:
        tensors, width = self._tensors, self._width
        head_width = width // self._heads
        output = tensors.linear(f"{name}.out_proj", width, width)
        if head_gains in tensors:  # scale_heads, which acts after the output projection
            output = _scaled(
                output, tensors.get(head_gains, shape=(self._heads,)).repeat(head_width)
            )
        query = tensors.linear(f"{name}.q_proj", width, width)
        return Attention(
            norm=tensors.norm(f"{name}_layer_norm", width),
            query=_scaled(query, np.full(width, head_width**-0.5, np.float32)),
            key=tensors.linear(f"{name}.k_proj", width, context_width),
            value=tensors.linear(f"{name}.v_proj", width, context_width),
            output=output,
        )


def _scaled(linear: Linear, gains: Floats) -> Linear:
    bias = None if linear.bias is None else linear.bias * gains
    return Linear(linear.weight * gains[:, None], bias)
