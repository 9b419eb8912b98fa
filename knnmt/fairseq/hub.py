"""fairseq's `TransformerModel.from_pretrained` and the object that it returns."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from knnmt.errors import InputError, ModelError
from knnmt.fairseq.batches import Batching
from knnmt.fairseq.decoder import Decoder, Output, Sentence
from knnmt.fairseq.generation import NAMES, UNSUPPORTED, Generation
from knnmt.fairseq.loading import Ensemble, load_ensemble
from knnmt.fairseq.tensors import freshly_seeded, hypothesis_dict, prefix_rows
from knnmt.models.fairseq.checkpoints import Member
from knnmt.models.fairseq.text import FairseqTokenizer

if TYPE_CHECKING:
    from knnmt.fairseq.decoder import Store

logger = logging.getLogger(__name__)

_FOLDER_FILES = {
    "code": "bpe_codes",
    "bpecodes": "bpe_codes",
    "sentencepiece.bpe.model": "sentencepiece_model",
}
# A checkpoint's own values for these belong to its training, or to another toolkit.
_NOT_FROM_CHECKPOINTS = ("seed", "exact", "k", "knn_temperature", "knn_weight", "nprobe")
_WITHOUT_EFFECT = ("no_early_stop", "no_beamable_mm")


@dataclass(frozen=True, eq=False, repr=False)
class TransformerModel:
    """One of `from_pretrained(...).models`; a `SequenceGenerator` takes a list of them."""

    name: str
    member: Member
    tokenizer: FairseqTokenizer

    @classmethod
    def from_pretrained(
        cls,
        model_name_or_path: str | os.PathLike[str],
        checkpoint_file: str = "model.pt",
        data_name_or_path: str | os.PathLike[str] = ".",
        *,
        store: Store | None = None,
        device: str = "auto",
        precision: str = "float32",
        threads: int | None = None,
        **overrides: Any,
    ) -> GeneratorHubInterface:
        folder = Path(model_name_or_path).expanduser()
        if not folder.is_dir():
            raise ModelError(f'"{folder}" is not a folder. Download and unpack the model first.')
        data = os.fspath(data_name_or_path)
        overrides |= overrides.pop("generation_args", None) or {}
        for name, setting in _FOLDER_FILES.items():
            if (folder / name).is_file():
                overrides[setting] = str(folder / name)
        ensemble = load_ensemble(
            [folder / name for name in checkpoint_file.split(os.pathsep)],
            folder / data if data.startswith(".") else Path(data).expanduser(),
            overrides,
        )
        saved = {
            name: value
            for name, value in ensemble.settings.items()
            if name in overrides or name not in _NOT_FROM_CHECKPOINTS
        }
        decoder = Decoder(ensemble.model, store, device, precision, threads)
        return GeneratorHubInterface(ensemble, decoder, saved)

    def max_positions(self) -> tuple[int, int]:
        return self.member.max_source_length, self.member.max_target_length

    def eval(self) -> TransformerModel:
        return self


class GeneratorHubInterface:
    def __init__(self, ensemble: Ensemble, decoder: Decoder, settings: Mapping[str, Any]) -> None:
        self._tokenizer, self._decoder = ensemble.tokenizer, decoder
        self._defaults = Generation().updated(settings)
        self._seeded = "seed" in settings
        self._batching = Batching(settings.get("max_tokens"), settings.get("batch_size"))
        model = ensemble.model
        self.models = [TransformerModel(model.name, m, self._tokenizer) for m in ensemble.members]
        self.src_dict = self._tokenizer.task.source_dictionary
        self.tgt_dict = self._tokenizer.task.target_dictionary
        self.max_positions = model.max_source_length, model.max_target_length
        self.store = decoder.store

    def translate(
        self, sentences: str | Sequence[str], beam: int = 5, verbose: bool = False, **kwargs: Any
    ) -> Any:
        """The best translation of a string, or a list of them for a list."""
        if isinstance(sentences, str):
            return self.translate([sentences], beam, verbose, **kwargs)[0]
        sources = [self._tokenizer.source_ids(sentence) for sentence in sentences]
        kwargs |= {"beam": beam, "nbest": 1}
        _, found = self._run(sources, None, verbose, **kwargs)
        return [self.decode(outputs[0].tokens) for outputs in found]

    def sample(
        self, sentences: str | Sequence[str], beam: int = 1, verbose: bool = False, **kwargs: Any
    ) -> Any:
        """As in fairseq, this draws samples only with `sampling=True`."""
        return self.translate(sentences, beam, verbose, **kwargs)

    def generate(
        self, tokenized_sentences: Any, beam: int = 5, verbose: bool = False, **kwargs: Any
    ) -> Any:
        """The hypotheses of one tensor of ids, or a list of them for a list of tensors."""
        if getattr(tokenized_sentences, "ndim", None) == 1:
            return self.generate([tokenized_sentences], beam, verbose, **kwargs)[0]
        sources = [[int(token) for token in ids] for ids in tokenized_sentences]
        kwargs |= {"beam": beam, "nbest": beam}
        return self._as_dicts(*self._run(sources, None, verbose, **kwargs))

    def score(
        self,
        sentences: str | Sequence[str],
        references: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Each reference as a hypothesis, whose score is its mean token log-probability."""
        if references is None:
            raise TypeError("score: a translation model needs score(sentences, references).")
        if isinstance(sentences, str):
            return self.score([sentences], [str(references)], **kwargs)[0]
        if isinstance(references, str) or len(references) != len(sentences):
            raise InputError("score: expected one reference for each sentence.")
        sources = [self._tokenizer.source_ids(sentence) for sentence in sentences]
        targets = self._tokenizer.encode_targets(references)
        scored = self._run(sources, targets, False, score_reference=True, **kwargs)
        return [found[0] for found in self._as_dicts(*scored)]

    def encode(self, sentence: str) -> Any:
        return self.binarize(self.apply_bpe(self.tokenize(sentence)))

    def decode(self, tokens: Any) -> str:
        return self.detokenize(self.remove_bpe(self.string(tokens)))

    def tokenize(self, sentence: str) -> str:
        return self._tokenizer.source.tokenize(sentence)

    def detokenize(self, sentence: str) -> str:
        return self._tokenizer.target.detokenize(sentence)

    def apply_bpe(self, sentence: str) -> str:
        return self._tokenizer.source.split(sentence)

    def remove_bpe(self, sentence: str) -> str:
        return self._tokenizer.target.join(sentence)

    def binarize(self, sentence: str) -> Any:
        return self.src_dict.encode_line(sentence, add_if_not_exist=False).long()

    def string(self, tokens: Any) -> str:
        return self.tgt_dict.string(tokens, extra_symbols_to_ignore=self._tokenizer.task.hidden)

    @property
    def device(self) -> Any:
        import torch

        return torch.device(self._decoder.engine.device)

    def to(self, device: Any) -> GeneratorHubInterface:
        self._decoder = self._decoder.on(str(device).removesuffix(":0"))
        return self

    def cuda(self, device: int | None = None) -> GeneratorHubInterface:
        return self.to("cuda" if device is None else f"cuda:{device}")

    def cpu(self) -> GeneratorHubInterface:
        return self.to("cpu")

    def half(self) -> GeneratorHubInterface:
        warnings.warn(
            f"half(): knnmt has no float16 mode and stays in {self._decoder.engine.precision}. "
            'For speed, give from_pretrained precision="int8".',
            stacklevel=2,
        )
        return self

    def eval(self) -> GeneratorHubInterface:
        return self

    def _run(
        self,
        sources: list[list[int]],
        targets: list[list[int]] | None,
        verbose: bool,
        skip_invalid_size_inputs: bool = False,
        inference_step_args: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> tuple[Generation, list[list[Output]]]:
        settings |= inference_step_args or {}
        prefixes = prefix_rows(settings.pop("prefix_tokens", None), len(sources))
        if unknown := settings.keys() - {*NAMES, *UNSUPPORTED, *_WITHOUT_EFFECT}:
            raise InputError(f"{min(unknown)} is not a setting. Use {', '.join(NAMES)}.")
        generation = self._defaults.updated(settings)
        if not self._seeded and "seed" not in settings:
            generation = freshly_seeded(generation)

        frame = self._tokenizer.task.source_frame
        sentences = [
            Sentence(number, frame.around(ids), targets[number] if targets else None, prefix)
            for number, (ids, prefix) in enumerate(zip(sources, prefixes, strict=True))
        ]
        batches = replace(self._batching, skip_invalid=skip_invalid_size_inputs).batches(
            self._decoder.model, np.array([len(sentence.source) for sentence in sentences], int)
        )
        found: dict[int, list[Output]] = {}
        batched = ([sentences[number] for number in batch] for batch in batches)
        for batch, outputs in self._decoder.run(batched, generation):
            found |= {each.number: best for each, best in zip(batch, outputs, strict=True)}
        for number in sorted(found) if verbose else ():
            logger.info("S\t%s", self.src_dict.string(sources[number]))
            for output in found[number]:
                logger.info("H\t%s\t%s", output.score, self.decode(output.tokens))
                logger.info("P\t%s", " ".join(f"{score:.4f}" for score in output.token_scores))
        return generation, [found[number] for number in sorted(found)]

    def _as_dicts(self, generation: Generation, found: list[list[Output]]) -> list[list[Any]]:
        return [
            [
                hypothesis_dict(self._decoder, each, generation, list(each.replay.source))
                for each in outputs
            ]
            for outputs in found
        ]
