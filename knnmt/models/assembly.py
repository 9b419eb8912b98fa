"""What every transformers family does alike, once it has its spec and tokenizer."""

from collections.abc import Mapping
from typing import Any, Protocol

from knnmt.errors import ModelError
from knnmt.models.fingerprint import fingerprint
from knnmt.models.model import Model, SpecialTokens, Tokenizer
from knnmt.models.repository import Repository
from knnmt.models.spec import Activation, TransformerSpec

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class ListedTokenizer(Tokenizer, Protocol):
    @property
    def vocabulary(self) -> str:
        """Every piece that text can yield, in the order of their ids."""


def activation(repository: Repository, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(
            f'"{repository.name}" uses the activation {name!r}; '
            f"knnmt runs {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def assemble(
    repository: Repository,
    languages: tuple[str, str],
    spec: TransformerSpec,
    tokenizer: ListedTokenizer,
    tokens: SpecialTokens,
    max_length: int | None = None,  # by default, as far as the position table goes
) -> Model:
    max_length = max_length or repository.config["max_position_embeddings"]
    task = str([tokenizer.encode_sources([""]), tokenizer.encode_targets([""]), tokens.start])
    return Model(
        name=repository.name,
        revision=repository.revision,
        source=languages[0],
        target=languages[1],
        members=[spec],
        tokenizer=tokenizer,
        tokens=tokens,
        fingerprint=fingerprint([spec], tokenizer.vocabulary, task),
        max_source_length=max_length,
        max_target_length=max_length,
        defaults=search_defaults(repository.generation),
    )


def search_defaults(generation: Mapping[str, Any]) -> dict[str, object]:
    names = {
        "num_beams": "beam",
        "length_penalty": "length_penalty",
        "no_repeat_ngram_size": "no_repeat_ngram",
    }
    defaults = {ours: generation[theirs] for theirs, ours in names.items() if theirs in generation}
    # A translation model's max_length only guards against runaways, as our own cap does better.
    # A summariser states both ends. transformers counts the start token, and eos in the maximum.
    if generation.get("min_length", 0) > 1:
        defaults["min_length"] = generation["min_length"] - 1
        if "max_length" in generation:
            defaults["max_length"] = max(generation["max_length"] - 2, defaults["min_length"])
    return defaults
