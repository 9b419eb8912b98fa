"""fairseq's `SequenceGenerator` over the native search."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knnmt.errors import InputError, ModelError
from knnmt.fairseq.decoder import Decoder, Overrides
from knnmt.fairseq.generation import Generation
from knnmt.fairseq.hub import TransformerModel
from knnmt.fairseq.search import strategy_settings
from knnmt.fairseq.tensors import freshly_seeded, generate_sample
from knnmt.models.fairseq.checkpoints import Checkpoint, assemble, loading
from knnmt.models.fairseq.settings import complete
from knnmt.models.fairseq.task import MULTILINGUAL, Task, with_language_tokens
from knnmt.models.fairseq.text import FairseqTokenizer, Pipeline
from knnmt.models.model import Model
from knnmt.text.dictionary import BOS, EOS, PAD, UNK, Dictionary

if TYPE_CHECKING:
    from knnmt.fairseq.decoder import Store

Hypotheses = list[list[dict[str, Any]]]


class SequenceGenerator:
    """Takes the `models` of `from_pretrained`, or loaded fairseq modules, whose weights it copies.

    The arguments up to `tokens_to_suppress` are fairseq's.
    """

    def __init__(
        self,
        models: Any,
        tgt_dict: Any,
        beam_size: int = 1,
        max_len_a: float = 0,
        max_len_b: int = 200,
        max_len: int = 0,
        min_len: int = 1,
        normalize_scores: bool = True,
        len_penalty: float = 1.0,
        unk_penalty: float = 0.0,
        temperature: float = 1.0,
        match_source_len: bool = False,
        no_repeat_ngram_size: int = 0,
        search_strategy: Any = None,
        eos: int | None = None,
        symbols_to_strip_from_output: Collection[int] | None = None,
        lm_model: Any = None,
        lm_weight: float = 1.0,
        tokens_to_suppress: Sequence[str] = (),
        *,
        store: Store | None = None,
        k: int | None = None,
        knn_temperature: float | None = None,
        knn_weight: float | None = None,
        nprobe: int | None = None,
        exact: bool = True,
        device: str = "auto",
        precision: str = "float32",
        threads: int | None = None,
    ) -> None:
        if lm_model is not None:
            raise InputError("lm_model is not supported. Leave it out.")
        if (tgt_dict.bos(), tgt_dict.pad(), tgt_dict.eos(), tgt_dict.unk()) != (BOS, PAD, EOS, UNK):
            raise ModelError("tgt_dict: expected bos, pad, eos and unk at the ids 0 to 3.")
        self.tgt_dict, self.pad, self.unk = tgt_dict, PAD, UNK
        self.eos = EOS if eos is None else eos
        self.symbols_to_strip_from_output = {self.eos, *(symbols_to_strip_from_output or ())}
        self.vocab_size = len(tgt_dict)
        self.beam_size = min(beam_size, self.vocab_size - 1)
        self.max_len_a, self.max_len_b, self.max_len = max_len_a, max_len_b, max_len
        self.min_len, self.match_source_len = min_len, match_source_len
        self.normalize_scores, self.len_penalty = normalize_scores, len_penalty
        self.unk_penalty, self.temperature = unk_penalty, temperature
        self.no_repeat_ngram_size, self.search = no_repeat_ngram_size, search_strategy
        self._banned = [tgt_dict.index(symbol) for symbol in tokens_to_suppress]
        if UNK in self._banned:
            raise InputError("tokens_to_suppress: each must be a symbol of tgt_dict, and not unk.")
        self._retrieval = Generation(
            exact=exact, k=k, knn_temperature=knn_temperature, knn_weight=knn_weight, nprobe=nprobe
        )
        self._generation()

        model = _model_of(list(getattr(models, "models", models)))
        if model.vocabulary_size != self.vocab_size:
            raise ModelError(
                f"tgt_dict has {self.vocab_size} symbols, but the model {model.vocabulary_size}."
            )
        self._decoder = Decoder(model, store, device, precision, threads)

    def generate(
        self,
        models: Any,
        sample: Mapping[str, Any],
        prefix_tokens: Any = None,
        constraints: Any = None,
        bos_token: int | None = None,
    ) -> Hypotheses:
        """Up to `beam_size` hypotheses for each sentence, best first. fairseq ignores `models`."""
        generation = freshly_seeded(self._generation().updated({"constraints": constraints}))
        start = self.eos if bos_token is None else int(bos_token)
        given = Overrides(
            start, self.eos, self._banned, self.max_len or None, self.match_source_len
        )
        return generate_sample(self._decoder, sample, generation, prefix_tokens, given)

    def forward(
        self, sample: Mapping[str, Any], prefix_tokens: Any = None, bos_token: int | None = None
    ) -> Hypotheses:
        return self.generate(None, sample, prefix_tokens, bos_token=bos_token)

    __call__ = forward

    def generate_batched_itr(
        self, data_itr: Iterable[Any], beam_size: None = None, cuda: bool = False, timer: Any = None
    ) -> Iterator[tuple[Any, Any, Any, list[dict[str, Any]]]]:
        """Each sentence's id, source, reference and hypotheses."""
        for sample in data_itr:
            if "net_input" not in sample:
                continue
            if timer is not None:
                timer.start()
            found = self.forward(sample)
            if timer is not None:
                timer.stop(sum(len(each[0]["tokens"]) for each in found))
            for row, source in enumerate(sample["net_input"]["src_tokens"]):
                target = None if sample.get("target") is None else sample["target"][row]
                reference = None if target is None else target[target != PAD]
                yield sample["id"][row], source[source != PAD], reference, found[row]

    def cuda(self) -> SequenceGenerator:
        self._decoder = self._decoder.on("cuda")
        return self

    def eval(self) -> SequenceGenerator:
        return self

    def _generation(self) -> Generation:
        """Read at each call, since scripts set these attributes on a finished generator."""
        return replace(
            self._retrieval,
            beam=self.beam_size,
            nbest=self.beam_size,
            max_len_a=self.max_len_a,
            max_len_b=self.max_len_b,
            min_len=self.min_len,
            unnormalized=not self.normalize_scores,
            lenpen=self.len_penalty,
            unkpen=self.unk_penalty,
            temperature=self.temperature,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            **strategy_settings(self.search),
        )


def _model_of(models: list[Any]) -> Model:
    if not models:
        raise InputError("models: expected at least one.")
    if all(isinstance(model, TransformerModel) for model in models):
        return assemble(models[0].name, [model.member for model in models], models[0].tokenizer)
    checkpoints = [_checkpoint_of(model) for model in models]
    first, settings = models[0], checkpoints[0].settings
    source, target = (str(settings.get(f"{side}_lang", "")) for side in ("source", "target"))
    read, written = (Dictionary(side.dictionary.symbols) for side in (first.encoder, first.decoder))
    task = Task(source, target, read, written)
    if settings.get("task") in MULTILINGUAL and source and target:
        # Generation takes its tokens from the caller; these only let a store know the model.
        with loading(checkpoints[0].name):
            task = with_language_tokens(task, settings, Path(str(settings.get("data", "."))))
    members = [checkpoint.member(task) for checkpoint in checkpoints]
    return assemble(checkpoints[0].name, members, FairseqTokenizer(task, Pipeline(), Pipeline()))


def _checkpoint_of(module: Any) -> Checkpoint:
    """A loaded fairseq module, as if it had been saved. Its layers outrank its configuration."""
    name = type(module).__name__
    with loading(name):
        try:
            parts = {side: getattr(module, side) for side in ("encoder", "decoder")}
            overrides: dict[str, Any] = {
                "max_source_positions": module.encoder.max_positions(),
                "max_target_positions": module.decoder.max_positions(),
                "no_token_positional_embeddings": module.decoder.embed_positions is None,
                "no_scale_embedding": module.decoder.embed_scale == 1,
                "no_decoder_final_norm": module.decoder.layer_norm is None,
                "activation_fn": _activation(module.decoder.layers[0].activation_fn),
            }
            state: dict[str, Any] = {}
            for side, part in parts.items():
                overrides[f"{side}_attention_heads"] = part.layers[0].self_attn.num_heads
                overrides[f"{side}_normalize_before"] = part.layers[0].normalize_before
                overrides[f"{side}_layers_to_keep"] = None
                state |= _arrays(part, f"{side}.")
        except AttributeError:
            raise ModelError("it is not a fairseq Transformer.") from None
        saved = _as_dict(getattr(module, "args", None) or getattr(module, "cfg", None))
        # A module's task has done its work, and may be a plug-in's.
        if saved.get("task") not in MULTILINGUAL:
            overrides["task"] = None
        return Checkpoint(name, state, complete(saved, overrides))


def _arrays(part: Any, prefix: str) -> dict[str, Any]:
    return {
        prefix + name: tensor.detach().cpu().float().numpy().copy()
        for name, tensor in part.state_dict().items()
    }


def _activation(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return "swish" if name.lower() == "silu" else name


def _as_dict(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if is_dataclass(config):
        return {field.name: getattr(config, field.name) for field in fields(config)}
    return dict(getattr(config, "__dict__", {}))
