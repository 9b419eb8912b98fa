"""Any transformers encoder-decoder, through the adapter."""

import copy
import inspect
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from knnmt.errors import ModelError
from knnmt.models.assembly import search_defaults
from knnmt.models.languages import primary
from knnmt.models.model import SpecialTokens
from knnmt.models.repository import open_repository
from knnmt.torch_adapter.adapter import Adapter, Ids, Step, mask_of, padded
from knnmt.torch_adapter.keys import KeysTaken, KeyWatcher, find_key_module
from knnmt.torch_adapter.model import AdaptedModel, adapt
from knnmt.torch_adapter.tokenizer import TransformersTokenizer

_USUAL_LENGTH = 512  # for models whose positions are relative
_TOLERANCE = 0.05  # of the largest value: above 16-bit rounding, and far below a wrong cache


class State(NamedTuple):
    encoded: Any  # the encoder's output
    mask: Tensor
    cache: Any = None


class TransformersAdapter(Adapter):
    def __init__(self, module: Any, tokens: SpecialTokens, key: str | None) -> None:
        super().__init__()
        self.module, self._pad = module.eval(), tokens.pad
        self._key = find_key_module(module, key)
        # transformers is renaming this argument, and the output of the same name.
        takes = inspect.signature(module.forward).parameters
        self._cache = "cache" if "cache" in takes else "past_key_values"
        self.source_vocabulary_size = len(module.get_input_embeddings().weight)
        self._measure(tokens)

    def get_extra_state(self) -> str:
        """Puts the choice of key in the fingerprint."""
        return self._key

    def start(self, sources: list[Ids]) -> State:
        ids = padded(sources, self._pad).to(self.module.device)
        mask = mask_of(sources).to(ids)
        return State(self.module.get_encoder()(input_ids=ids, attention_mask=mask), mask)

    def step(self, state: State, parents: Tensor, tokens: Tensor) -> Step:
        parents, encoded = parents.to(self.module.device), copy.copy(state.encoded)
        encoded["last_hidden_state"] = encoded[0][parents]
        if state.cache is not None:
            state.cache.reorder_cache(parents)
        state = State(encoded, state.mask[parents], state.cache)
        keys, output = self._decode(state, tokens[:, None], use_cache=True)
        return Step(state._replace(cache=output[self._cache]), keys[:, 0], output.logits[:, 0])

    def force(self, sources: list[Ids], inputs: list[Ids], logits: bool, attention: bool) -> Step:
        keys, output = self._decode(
            self.start(sources),
            padded(inputs, self._pad),
            keys_only=not (logits or attention),
            use_cache=False,
            output_attentions=attention,
        )
        weights = output.cross_attentions[-1].mean(1) if attention else None
        if weights is not None:  # some encoders pad the sources further
            weights = weights[..., : max(map(len, sources))]
        return Step(None, keys, output.logits if logits else None, weights)

    def _decode(
        self, state: State, inputs: Tensor, keys_only: bool = False, **settings: Any
    ) -> tuple[Tensor, Any]:
        watcher, output = KeyWatcher(self.module.get_submodule(self._key), stop=keys_only), None
        with closing(watcher), suppress(KeysTaken):
            output = self.module(
                encoder_outputs=state.encoded,
                attention_mask=state.mask,
                decoder_input_ids=inputs.to(self.module.device),
                **{self._cache: state.cache},
                **settings,
            )
        if watcher.keys is None:
            raise ModelError(f'The decoder does not call "{self._key}". Choose another key.')
        return watcher.keys.reshape(*inputs.shape, -1), output

    @torch.inference_mode()
    def _measure(self, tokens: SpecialTokens) -> None:
        """Finds the sizes, and checks that reordered steps agree with a whole pass.

        transformers leaves caches and layouts to each model, and a misfit would otherwise show
        only as poor translations.
        """
        sources: list[Ids] = [[5, 6, 7, 8, tokens.eos], [9, tokens.eos]]
        inputs: list[Ids] = [[tokens.start, 6, 7], [tokens.start, 8, 5]]
        self.has_attention = self.module.config._attn_implementation == "eager"
        whole = self.force(sources, inputs, logits=True, attention=self.has_attention)
        assert whole.logits is not None
        self.key_width, self.vocabulary_size = whole.keys.shape[-1], whole.logits.shape[-1]
        state, order, swap = self.start(sources), torch.arange(2), torch.tensor([1, 0])
        for position, column in enumerate(torch.tensor(inputs).T):
            order = order[swap]
            state, keys, logits, _ = self.step(state, swap, column[order])
            for found, wanted in [(keys, whole.keys), (logits, whole.logits)]:
                assert found is not None
                wanted = wanted[order, position]
                if not (wanted - found).abs().max() <= _TOLERANCE * wanted.abs().max():
                    raise ValueError("its steps disagree with a whole pass")


def from_transformers(
    module: Any,
    tokenizer: Any,
    *,
    source: str,
    target: str,
    prefix: str = "",
    key: str | None = None,
) -> AdaptedModel:
    """A loaded encoder-decoder, on whatever device it is, and its tokenizer.

    `prefix` is the task's text before each source. `key` names the submodule whose input is the
    key. A multilingual tokenizer must have its `src_lang` and `tgt_lang` set.
    """
    kind = type(module).__name__
    if not getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        raise ModelError(f"{kind} is not a transformers encoder-decoder. Write an Adapter for it.")
    generation = {**module.config.to_dict(), **module.generation_config.to_diff_dict()}
    generation = {name: value for name, value in generation.items() if value is not None}

    def token(*names: str) -> int:
        for name in names:
            value = generation.get(name, getattr(tokenizer, name, None))
            if value is not None:
                return value[0] if isinstance(value, list) else value
        raise ModelError(f"{kind} has no {names[0]}. Set it in its generation_config.")

    eos, forced = token("eos_token_id"), generation.get("forced_bos_token_id")
    text = TransformersTokenizer(tokenizer, eos, prefix, () if forced is None else (forced,))
    start, pad = token("decoder_start_token_id", "bos_token_id"), token("pad_token_id")
    tokens = SpecialTokens(start, eos, pad, text.unk, text.forced)
    try:
        adapter = TransformersAdapter(module, tokens, key)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ModelError(f"Cannot step {kind}: {reason}. Write an Adapter for it.") from error
    model = adapt(
        adapter,
        text,
        tokens,
        source=source,
        target=target,
        defaults=search_defaults(generation),
    )
    return replace(
        model,
        name=f"module:{kind}",
        max_source_length=_longest(generation, "encoder"),
        max_target_length=_longest(generation, "decoder"),
    )


def load_transformers(
    name: str, source: str | None = None, target: str | None = None, revision: str | None = None
) -> AdaptedModel:
    """A folder or a hub model, in float32. Code that comes with a checkpoint is never run."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    repository = open_repository(name, revision)
    name, revision = repository.name, repository.revision
    settings: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **settings)
        module = AutoModelForSeq2SeqLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", **settings
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(f'transformers cannot load "{name}": {reason}.') from error
    if hasattr(tokenizer, "src_lang"):
        raise ModelError(
            f'"{name}" needs language tokens. Load it with transformers, set its tokenizer\'s '
            "src_lang and tgt_lang, and call from_transformers."
        )
    source, target = primary(source or "en"), primary(target or "en")
    tasks = repository.config.get("task_specific_params") or {}
    prefix = tasks.get(f"translation_{source}_to_{target}", {}).get("prefix", "")
    model = from_transformers(module, tokenizer, source=source, target=target, prefix=prefix)
    return replace(model, name=f"torch:{name}", revision=revision)


def _longest(config: dict[str, Any], side: str) -> int:
    own = config.get(side) if isinstance(config.get(side), dict) else config
    names = f"max_{side}_position_embeddings", "max_position_embeddings"
    return next((own[name] for name in names if own and own.get(name)), _USUAL_LENGTH)
