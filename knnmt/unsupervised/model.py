"""A trained folder as a `Model`, in either direction."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor

from knnmt.models.languages import choose_pair
from knnmt.models.model import SpecialTokens, Tokenizer
from knnmt.models.repository import Repository, open_repository
from knnmt.torch_adapter.adapter import Adapter, Ids, Step, padded
from knnmt.torch_adapter.model import AdaptedModel, adapt
from knnmt.unsupervised import folder
from knnmt.unsupervised.network import Network, Source, State
from knnmt.unsupervised.tokenizer import WordTokenizer
from knnmt.unsupervised.vocabulary import EOS, PAD, START, UNK, Vocabulary


class _Direction(Adapter):
    """A store's key is the decoder's output, from which the logits are one affine map away."""

    has_attention = True

    def __init__(self, network: Network, side: int) -> None:
        super().__init__()
        self.network, self._side, self.decoder = network, side, network.decoders[1 - side]
        self.source_vocabulary_size, self.vocabulary_size = (
            network.sizes[side],
            network.sizes[1 - side],
        )
        self.key_width = self.decoder.output_width

    def start(self, sources: list[Ids]) -> tuple[Source, State]:
        return self.network.encode(self._side, padded(sources, PAD))

    def step(self, state: tuple[Source, State], parents: Tensor, tokens: Tensor) -> Step:
        source, before = (part.rows(parents) for part in state)
        after, outputs, attention = self.decoder(source, before, tokens[:, None])
        return Step(
            (source, after), outputs[:, 0], self.decoder.logits(outputs[:, 0]), attention[:, 0]
        )

    def force(self, sources: list[Ids], inputs: list[Ids], logits: bool, attention: bool) -> Step:
        _, outputs, weights = self.decoder(*self.start(sources), padded(inputs, PAD))
        return Step(None, outputs, self.decoder.logits(outputs) if logits else None, weights)


@dataclass(frozen=True)
class _TrainedModel(AdaptedModel):
    tokenizer: WordTokenizer

    def tokenizer_for(self, sentence: str) -> Tokenizer:
        return self.tokenizer.translating(sentence)


def load(repository: Repository, source: str | None, target: str | None) -> AdaptedModel:
    vocabularies = folder.read_vocabularies(repository)
    side, tokenizer = _direction(repository, vocabularies, source, target)
    adapted = adapt(
        _Direction(folder.read_network(repository, vocabularies), side),
        tokenizer,
        SpecialTokens(START, EOS, PAD, UNK),
        source=tokenizer.source.language,
        target=tokenizer.target.language,
        defaults=repository.config["search"],
    )
    parts: dict[str, Any] = {field.name: getattr(adapted, field.name) for field in fields(adapted)}
    return replace(_TrainedModel(**parts), name=repository.name, revision=repository.revision)


def word_by_word(
    model: str | os.PathLike[str],
    lines: Iterable[str],
    source: str | None = None,
    target: str | None = None,
) -> Iterator[str]:
    """The baseline: each word's best match in a trained model's lexicon."""
    repository = open_repository(os.fspath(model), None)
    side, tokenizer = _direction(repository, folder.read_vocabularies(repository), source, target)
    best = folder.read_lexicons(repository)[0][side].candidates[:, 0].tolist()
    for line in lines:
        yield tokenizer.translating(line).decode([best[i] for i in tokenizer.source.encode(line)])


def _direction(
    repository: Repository, sides: Sequence[Vocabulary], source: str | None, target: str | None
) -> tuple[int, WordTokenizer]:
    first, second = (each.language for each in sides)
    pairs = [(first, second), (second, first)]
    side = pairs.index(choose_pair(repository.name, source, target, pairs))
    return side, WordTokenizer(sides[side], sides[1 - side])
