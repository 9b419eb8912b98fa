"""T5, Flan-T5 and mT5: RMS norm, a relative position bias, and the task as a prefix."""

import math
import re

import numpy as np

from knnmt.errors import ModelError
from knnmt.models.assembly import activation, assemble
from knnmt.models.languages import NAMES, choose_pair, primary, require_both
from knnmt.models.model import Model, SpecialTokens
from knnmt.models.repository import Config, Repository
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
from knnmt.text.tokenizers.subwords import Subwords, SubwordTokenizer


def load(repository: Repository, source: str | None, target: str | None) -> Model:
    subwords = _subwords(repository)
    languages, prefix = _task(repository, subwords, source, target)
    spec = _spec(repository, Weights(repository))
    pad = repository.generation.get("pad_token_id", 0)
    tokens = SpecialTokens(
        start=repository.generation.get("decoder_start_token_id", pad),
        eos=repository.config.get("eos_token_id", 1),
        pad=pad,
        unk=subwords.unk,
    )
    tokenizer = SubwordTokenizer(subwords, subwords, tokens, spec, prefix=subwords.encode(prefix))
    max_length = repository.config.get("n_positions", 512)
    return assemble(repository, languages, spec, tokenizer, tokens, max_length)


def _subwords(repository: Repository) -> Subwords:
    """Imports only the library that this checkpoint needs: start-up time counts."""
    path = repository.require("tokenizer.json", "spiece.model")
    if path.suffix == ".json":
        from knnmt.text.tokenizers.tokenizer_json import JsonSubwords

        return JsonSubwords(path)
    from knnmt.text.tokenizers.sentence_piece import SentencePieceSubwords

    return SentencePieceSubwords(path, added=repository.added_tokens())


def _is_original(config: Config) -> bool:
    """The first T5 models scale their output; T5 1.1 and its heirs, Flan-T5 and mT5, do not."""
    tied = config.get("tie_word_embeddings") is not False
    return config["model_type"] == "t5" and config.get("scale_decoder_outputs", tied)


def _task(
    repository: Repository, subwords: Subwords, source: str | None, target: str | None
) -> tuple[tuple[str, str], str]:
    """The languages, and the prefix that asks for them."""
    declared = {
        (match[1], match[2]): task.get("prefix") or ""
        for name, task in (repository.config.get("task_specific_params") or {}).items()
        if (match := re.fullmatch(r"translation_(.+)_to_(.+)", name))
    }
    asked = primary(source or ""), primary(target or "")
    # Flan-T5's configuration repeats T5's three pairs, though it was trained on many more.
    if declared and (_is_original(repository.config) or asked in declared or not all(asked)):
        advice = "Choose another model, or add the pair to task_specific_params in config.json."
        pair = choose_pair(repository.name, source, target, declared, advice)
        return pair, declared[pair]

    require_both(repository.name, source, target)
    if f"<2{asked[1]}>" in subwords.pieces:  # MADLAD-400
        return asked, f"<2{asked[1]}>"
    for code in asked:
        if code not in NAMES:
            raise ModelError(
                f'knnmt has no prompt in "{repository.name}" for the language "{code}". Use one of '
                f"{', '.join(NAMES)}, or add the pair to task_specific_params in config.json."
            )
        name, sample = NAMES[code]
        if 2 * sum(subwords.unk in subwords.encode(letter) for letter in sample) > len(sample):
            raise ModelError(
                f'"{repository.name}" does not translate from {source} to {target}: its '
                f"vocabulary lacks the script of {name}. Choose another model."
            )
    return asked, f"translate {NAMES[asked[0]][0]} to {NAMES[asked[1]][0]}:"


def _spec(repository: Repository, weights: Weights) -> TransformerSpec:
    config = repository.config
    projection = config.get("feed_forward_proj", "relu")
    gated = projection.startswith("gated-")
    function = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    tables = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    embeddings = weights.get(*tables, "lm_head.weight")

    def norm(name: str, scale: float = 1.0) -> Norm:
        gain = weights.get(f"{name}.weight") * np.float32(scale)
        return Norm(gain, epsilon=config.get("layer_norm_epsilon", 1e-6), centered=False)

    def attention(block: str, name: str) -> Attention:
        projections = [weights.linear(f"{block}.{name}.{part}") for part in "qkvo"]
        return Attention(norm(f"{block}.layer_norm"), *projections)

    def feed_forward(block: str) -> FeedForward:
        dense = f"{block}.DenseReluDense"
        return FeedForward(
            norm(f"{block}.layer_norm"),
            inner=weights.linear(f"{dense}.wi_0" if gated else f"{dense}.wi"),
            outer=weights.linear(f"{dense}.wo"),
            gate=weights.linear(f"{dense}.wi_1") if gated else None,
        )

    def stack(side: str, depth: int, output_scale: float = 1.0) -> Stack:
        decoder = side == "decoder"
        blocks = [f"{side}.block.{index}.layer" for index in range(depth)]
        buckets = weights.get(f"{blocks[0]}.0.SelfAttention.relative_attention_bias.weight")
        reach = config.get("relative_attention_max_distance", 128)
        return Stack(
            embeddings=embeddings,
            layers=[
                Layer(
                    attention(f"{block}.0", "SelfAttention"),
                    feed_forward(f"{block}.{2 if decoder else 1}"),
                    attention(f"{block}.1", "EncDecAttention") if decoder else None,
                )
                for block in blocks
            ],
            heads=config["num_heads"],
            activation=activation(repository, config.get("dense_act_fn", function)),
            pre_norm=True,
            relative_bias=_bias_by_distance(buckets, reach, bidirectional=not decoder),
            final_norm=norm(f"{side}.final_layer_norm", output_scale),
        )

    # The scale goes into the last norm, so that a tied output layer stays the embedding table.
    output_scale = config["d_model"] ** -0.5 if _is_original(config) else 1.0
    depth = config["num_layers"]
    return TransformerSpec(
        encoder=stack("encoder", depth),
        decoder=stack("decoder", config.get("num_decoder_layers") or depth, output_scale),
        output=Linear(weights.get("lm_head.weight", *tables)),
    )


def _bias_by_distance(buckets: Floats, reach: int, bidirectional: bool) -> Floats:
    """[buckets, heads] -> [heads, 2 * reach + 1] (Raffel et al., 2020, section 2.1).

    Half of a direction's buckets hold one distance each; the rest widen geometrically to `reach`.
    """
    per_direction = len(buckets) // 2 if bidirectional else len(buckets)
    exact = per_direction // 2

    def bucket(offset: int) -> int:
        first = per_direction if bidirectional and offset > 0 else 0
        distance = abs(offset) if bidirectional else max(-offset, 0)
        if distance < exact:
            return first + distance
        # In float32, as in training: some distances fall on a bucket's very edge.
        share = np.float32(math.log(distance / exact)) / np.float32(math.log(reach / exact))
        return first + min(exact + int(share * (per_direction - exact)), per_direction - 1)

    return np.ascontiguousarray(buckets[[bucket(offset) for offset in range(-reach, reach + 1)]].T)
