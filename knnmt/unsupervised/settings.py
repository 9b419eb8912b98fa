"""What a training run does: the paper's settings, or ones sized to the text and the time."""

import math
from dataclasses import dataclass, replace
from typing import Any

from knnmt.errors import InputError

METHODS = ("back-translation", "denoising", "supervised")
SEED_WORDS = ("identical", "numerals", "none")
EMBEDDINGS = ("counts", "skip-gram")
PRESETS = ("default", "paper")
USUAL_MINUTES = 20.0
_GPU_SPEED = 20  # how much larger a job a GPU is given in the same time


def require_choice(name: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise InputError(f"{name}: expected one of {', '.join(known)}, got {value!r}.")


@dataclass(frozen=True)
class Shape:
    vector_width: int = 128
    width: int = 256
    layers: int = 1
    dropout: float = 0.2
    input_feeding: bool = False
    # A decoder's embeddings start as the mapped vectors and are its output layer too, and the
    # source vectors that it attends to go straight to that layer. So it starts out word by word.
    lexical: bool = True


@dataclass(frozen=True)
class Settings:
    minutes: float | None = None  # for everything; the run ends at whichever limit comes first
    iterations: int | None = None
    method: str = "back-translation"
    seed: int = 1

    words: int = 50_000  # in each vocabulary, at most
    least_count: int = 3
    subwords: int = 0  # merges of byte-pair encoding
    longest: int = 50  # tokens in a sentence that is trained on

    embeddings: str = "counts"
    seed_words: str = "identical"
    hints: bool = True  # the mapping prefers words of like frequency and spelling
    deciphered: int = 4000  # how many of the commonest words are also matched by their neighbours

    shape: Shape = Shape()
    batch: int = 32
    stride: int = 8  # iterations that are back-translated together
    learning_rate: float = 3e-3
    decays: bool = True  # the rate warms up and falls to zero, and gradients are clipped
    swaps: float = 0.12  # for each word
    word_dropout: float = 0.05
    noisy_pairs: bool = False  # the sources of real pairs get that noise too
    warm_start: float = 0.15  # the share of the run that back-translates word by word
    denoising: float = 0.3  # the share over which denoising fades out; infinite keeps it
    # A decoder that learns a small text by heart stops reading its source, and back-translation
    # then feeds on the drift. These three hold it back.
    anchored: float = 0.2  # the share of sentences that still goes word by word after the start
    hidden_words: float = 0.2  # the share of its own past words that the decoder cannot read
    weight_decay: float = 0.1
    parallel_passes: float = 4.0  # over real pairs for one over the text, at most
    beam: int = 5
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        choices = {"method": METHODS, "seed_words": SEED_WORDS, "embeddings": EMBEDDINGS}
        for name, known in choices.items():
            require_choice(name, getattr(self, name), known)
        least = {"iterations": 0, "seed": 0, "subwords": 0, "words": 20, "batch": 1, "stride": 1}
        for name, low in least.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or not low <= value < 2**32):
                raise InputError(f"{name}: expected a whole number from {low} up, got {value!r}.")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise InputError(f"minutes: expected a positive number, got {self.minutes!r}.")


PAPER = Settings(
    iterations=300_000,
    least_count=1,
    embeddings="skip-gram",
    seed_words="numerals",
    hints=False,
    deciphered=0,
    shape=Shape(300, 600, layers=2, dropout=0.3, input_feeding=True, lexical=False),
    batch=50,
    stride=1,
    learning_rate=2e-4,
    decays=False,
    swaps=0.5,
    word_dropout=0.0,
    noisy_pairs=True,
    warm_start=0.0,
    anchored=0.0,
    hidden_words=0.0,
    weight_decay=0.0,
    denoising=math.inf,
    parallel_passes=math.inf,
    beam=12,
    length_penalty=0.0,
)


def choose_settings(preset: str, on_gpu: bool, sentences: int, **given: Any) -> Settings:
    """`given` overrides the rest. `sentences` is the size of the smaller corpus."""
    require_choice("preset", preset, PRESETS)
    if unknown := given.keys() - Settings.__dataclass_fields__.keys():
        raise InputError(f"There is no training setting {', '.join(sorted(unknown))}.")
    if preset == "paper":
        return replace(PAPER, **given)
    settings = Settings(**given)
    if settings.minutes is None and settings.iterations is None:
        settings = replace(settings, minutes=USUAL_MINUTES)
    # In minutes on a CPU, where an iteration takes about a tenth of a second.
    effort = (settings.minutes or math.inf) * (_GPU_SPEED if on_gpu else 1)
    effort = min(effort, (settings.iterations or math.inf) / 600, 1e6)
    sized: dict[str, Any] = {"words": min(max(round(1000 * effort**0.5), 4000), 50_000)}
    if settings.minutes is not None and settings.minutes < 3:
        sized["deciphered"] = 1500
    if effort >= 300 and sentences >= 100_000:
        sized |= {"shape": Shape(256, 512, layers=2), "batch": 128, "learning_rate": 1e-3}
    elif effort * 1000 >= 3 * sentences:  # many passes over little text
        sized["shape"] = Shape(dropout=0.3)
    return replace(settings, **sized | given)
