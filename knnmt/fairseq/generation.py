"""Search settings under the names of fairseq's flags, and the `Options` that they amount to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from knnmt.errors import InputError
from knnmt.options import Options

# fairseq's other generation settings, with the values at which they do nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "constraints": (None, False),
    "prefix_allowed_tokens_fn": (None,),
    "lm_path": (None,),
    "lm_weight": (None, 0),
    "retain_dropout": (None, False),
    "print_step": (None, False),
    "retain_iter_history": (None, False),
    "eos_token": (None,),
}
_HELP = {option.name: option.metadata["help"] for option in fields(Options)}


def _setting(default: Any, help: str) -> Any:
    """`help` may be the name of the option that means the same."""
    return field(default=default, metadata={"help": _HELP.get(help, help)})


@dataclass(frozen=True)
class Generation:
    beam: int = _setting(5, "beam")
    nbest: int = _setting(1, "nbest")
    lenpen: float = _setting(1.0, "length_penalty")
    unnormalized: bool = _setting(False, "Rank hypotheses by their summed log-probability.")
    unkpen: float = _setting(0.0, "unk_penalty")
    max_len_a: float = _setting(0.0, "The length cap is this x the batch's longest source + b.")
    max_len_b: int = _setting(200, "The b of the length cap.")
    min_len: int = _setting(1, "min_length")
    match_source_len: bool = _setting(False, "Give as many tokens as the source has.")
    no_repeat_ngram_size: int = _setting(0, "no_repeat_ngram")
    temperature: float = _setting(1.0, "temperature")
    sampling: bool = _setting(False, "sampling")
    sampling_topk: int = _setting(-1, "top_k")
    sampling_topp: float = _setting(-1.0, "top_p")
    seed: int = _setting(1, "seed")
    diverse_beam_groups: int = _setting(-1, "diverse_groups")
    diverse_beam_strength: float = _setting(0.5, "diverse_strength")
    diversity_rate: float = _setting(-1.0, "diversity_rate")
    score_reference: bool = _setting(False, "Score the references instead of translating.")
    print_alignment: str | None = _setting(None, "Add A- lines: hard (default) or soft.")
    exact: bool = _setting(True, "fairseq's own search; --no-exact prunes it, which is faster.")
    k: int | None = _setting(None, "k")
    knn_temperature: float | None = _setting(None, "knn_temperature")
    knn_weight: float | None = _setting(None, "knn_weight")
    nprobe: int | None = _setting(None, "nprobe")

    def __post_init__(self) -> None:
        varied = self.sampling or self.diverse_beam_groups > 0 or self.diversity_rate > 0
        if self.match_source_len and varied:
            raise InputError("match_source_len works with plain beam search only.")
        if self.print_alignment not in (None, False, True, "hard", "soft"):
            raise InputError(f"print_alignment: expected hard or soft, got {self.print_alignment}.")
        self.options()

    def updated(self, settings: Mapping[str, Any]) -> Generation:
        """Takes what `settings` says of generation, and refuses what cannot be honoured."""
        for name, inactive in UNSUPPORTED.items():
            value = settings.get(name)
            if hasattr(value, "shape") or value not in inactive:
                raise InputError(f"{name} is not supported. Leave it out.")
        return replace(self, **{name: settings[name] for name in NAMES if name in settings})

    @property
    def sets_retrieval(self) -> bool:
        values = self.k, self.knn_temperature, self.knn_weight, self.nprobe
        return any(value is not None for value in values)

    def options(self) -> Options:
        """Everything but the lengths, which depend on the sentence and its batch."""
        return Options(
            beam=self.beam,
            nbest=min(self.nbest, self.beam),
            exact=self.exact,
            length_penalty=0.0 if self.unnormalized else self.lenpen,
            unk_penalty=self.unkpen,
            no_repeat_ngram=self.no_repeat_ngram_size,
            temperature=self.temperature,
            sampling=self.sampling,
            top_k=max(self.sampling_topk, 0),
            top_p=max(self.sampling_topp, 0.0),
            seed=self.seed,
            diverse_groups=max(self.diverse_beam_groups, 1),
            diverse_strength=self.diverse_beam_strength,
            diversity_rate=max(self.diversity_rate, 0.0),
            k=self.k,
            knn_temperature=self.knn_temperature,
            knn_weight=self.knn_weight,
            nprobe=self.nprobe,
        )


NAMES = tuple(setting.name for setting in fields(Generation))
