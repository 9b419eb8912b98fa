"""The Transformer that BART, mBART, Marian, FSMT, M2M-100 and NLLB save under the same names."""

import math
from collections.abc import Callable

from knnmt.models.assembly import activation
from knnmt.models.model import SpecialTokens
from knnmt.models.repository import Repository
from knnmt.models.spec import (
    Attention,
    FeedForward,
    Floats,
    Layer,
    Linear,
    Norm,
    Stack,
    TransformerSpec,
)
from knnmt.models.weights import Weights

_POSITION_OFFSET = 2  # fairseq counts positions from one past its padding id


def read_spec(
    repository: Repository,
    *,
    pre_norm: bool,
    sinusoids: Callable[[int, int], Floats] | None = None,  # (length, width); None if learned
) -> TransformerSpec:
    config, weights = repository.config, Weights(repository)
    width = config["d_model"]
    fixed = sinusoids(config["max_position_embeddings"], width) if sinusoids else None

    def table(name: str) -> Floats:
        """Tied tables are saved once, under any one of their names."""
        outputs = ["lm_head.weight", "decoder.output_projection.weight"]
        inputs = ["decoder.embed_tokens.weight", "encoder.embed_tokens.weight"]
        own = outputs if name == "output" else [f"{name}.embed_tokens.weight"]
        return weights.get(*own, "shared.weight", inputs[0], *outputs, inputs[1])

    def norm(name: str) -> Norm:
        return Norm(weights.get(f"{name}.weight"), weights.get(f"{name}.bias"))

    def attention(name: str, heads: int) -> Attention:
        return Attention(
            norm(f"{name}_layer_norm"),
            weights.linear(f"{name}.q_proj", scale=(width // heads) ** -0.5),
            *(weights.linear(f"{name}.{part}_proj") for part in ("k", "v", "out")),
        )

    def layer(name: str, heads: int, decoder: bool) -> Layer:
        dense = weights.linear(f"{name}.fc1"), weights.linear(f"{name}.fc2")
        return Layer(
            attention(f"{name}.self_attn", heads),
            FeedForward(norm(f"{name}.final_layer_norm"), *dense),
            attention(f"{name}.encoder_attn", heads) if decoder else None,
        )

    def stack(side: str) -> Stack:
        heads, depth = config[f"{side}_attention_heads"], config[f"{side}_layers"]
        learned = f"{side}.embed_positions.weight"
        return Stack(
            embeddings=table(side),
            layers=[layer(f"{side}.layers.{i}", heads, side == "decoder") for i in range(depth)],
            heads=heads,
            activation=activation(repository, config["activation_function"]),
            pre_norm=pre_norm,
            embedding_scale=math.sqrt(width) if config.get("scale_embedding") else 1.0,
            positions=weights.get(learned)[_POSITION_OFFSET:] if fixed is None else fixed,
            # Those families that learn their positions also normalise their embeddings.
            embedding_norm=norm(f"{side}.layernorm_embedding") if fixed is None else None,
            final_norm=norm(f"{side}.layer_norm") if pre_norm else None,
        )

    bias = weights.get("final_logits_bias").ravel() if "final_logits_bias" in weights else None
    output = Linear(table("output"), bias if bias is not None and bias.any() else None)
    return TransformerSpec(stack("encoder"), stack("decoder"), output)


def special_tokens(
    repository: Repository, unk: int, forced: tuple[int, ...] = (), start: int | None = None
) -> SpecialTokens:
    eos = repository.config["eos_token_id"]
    return SpecialTokens(
        start=repository.generation.get("decoder_start_token_id", eos) if start is None else start,
        eos=eos,
        pad=repository.config["pad_token_id"],
        unk=unk,
        forced=forced,
    )
