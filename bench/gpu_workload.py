"""What both sides of the GPU benchmark get: a random checkpoint, random keys and forced lengths."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from torch import Tensor

BEAM, K, TEMPERATURE, WEIGHT = 5, 64, 60.0, 0.5
BLOCK = 1 << 18
CLUSTERS, DIRECTIONS = 20_000, 96
_BIG_STACK = {"layers": 6, "attention_heads": 16, "ffn_dim": 4096}
# transformers' settings. Its T5 is t5-small unless told otherwise.
SIZES: dict[str, dict[str, Any]] = {
    "t5-small": {
        "model_type": "t5",
        "d_model": 512,
        "vocab_size": 32_128,
        "task_specific_params": {"translation_en_to_de": {}},
    },
    "transformer-big": {
        "model_type": "bart",
        "d_model": 1024,
        "vocab_size": 42_024,
        "activation_function": "relu",
        "forced_eos_token_id": None,
        "normalize_before": False,  # CTranslate2 asks for it
        **{
            f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in _BIG_STACK.items()
        },
    },
}


@dataclass(frozen=True)
class Workload:
    size: str
    entries: int
    length: int = 30  # of sources and of targets
    index: str = "IVF4096,PQ64np"  # vanilla's, as in the paper
    batches: tuple[int, ...] = (
        128,
        256,
        512,
        1024,
        2048,
        4096,
    )  # sentences; each side reports its best
    place: str = "cuda"  # of torch's tensors and vanilla's index

    @property
    def width(self) -> int:
        return SIZES[self.size]["d_model"]

    @property
    def vocabulary(self) -> int:
        return SIZES[self.size]["vocab_size"]

    def keys(self, count: int, seed: int) -> Tensor:
        """Clusters that vary mostly in a few directions, as decoder states do."""
        random = torch.Generator(self.place).manual_seed(0)
        normal = partial(torch.randn, generator=random, device=self.place)
        basis = normal(DIRECTIONS, self.width) / DIRECTIONS**0.5
        centres = normal(CLUSTERS, DIRECTIONS)
        random.manual_seed(seed)
        chosen = centres[torch.randint(CLUSTERS, (count,), generator=random, device=self.place)]
        return (chosen + normal(count, DIRECTIONS) / 3) @ basis + normal(count, self.width) / 10

    def block(self, start: int) -> Tensor:
        return self.keys(min(BLOCK, self.entries - start), seed=start + 2)

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        return ((start, self.block(start)) for start in range(0, self.entries, BLOCK))

    def values(self) -> Any:
        return np.random.default_rng(0).integers(4, self.vocabulary, self.entries, np.int32)

    def sources(self, count: int) -> list[list[int]]:
        return np.random.default_rng(1).integers(4, self.vocabulary, (count, self.length)).tolist()

    def nearest(self, queries: Tensor) -> Any:
        """Each query's K nearest entries, by comparing it with every key."""
        found = [
            (best.values, best.indices + start)
            for start, keys in self.blocks()
            for best in [torch.cdist(queries, keys).topk(min(K, len(keys)), largest=False)]
        ]
        distances, entries = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
        return entries.gather(1, distances.topk(K, largest=False).indices).cpu().numpy()

    def words(self) -> list[str]:
        return ["<s>", "<pad>", "</s>", "<unk>", *map(str, range(4, self.vocabulary))]

    def save_model(self, folder: Path) -> Any:
        """Returns it in bfloat16 too."""
        config = transformers.AutoConfig.for_model(
            **SIZES[self.size], decoder_start_token_id=0, pad_token_id=1, eos_token_id=2
        )
        torch.manual_seed(0)
        with torch.device(self.place):
            model = transformers.AutoModelForSeq2SeqLM.from_config(config).to(torch.bfloat16)
        model.save_pretrained(folder)
        words = {word: number for number, word in enumerate(self.words())}
        numbered = tokenizers.models.WordLevel(words, "<unk>")
        tokenizers.Tokenizer(numbered).save(str(folder / "tokenizer.json"))
        return model.eval()


class Speed(NamedTuple):
    bulk: dict[int, float]  # tokens a second, by batch size
    single: float  # seconds for one sentence
    recall: float = 0


def recall(found: Any, truth: Any) -> float:
    return float(np.mean([np.isin(*both).mean() for both in zip(truth, found, strict=True)]))


def sweep(batches: Sequence[int], rate: Callable[[int], float]) -> dict[int, float]:
    """Tokens a second at growing batch sizes, until one gains under 3% or the card is full."""
    rates: dict[int, float] = {}
    for batch in batches:
        best = max(rates.values(), default=0)
        try:
            rates[batch] = rate(batch)
        except RuntimeError as error:
            if not rates or "out of memory" not in str(error):
                raise
            break
        if rates[batch] < 1.03 * best:
            break
    return rates


def seconds(work: Callable[[], object], warm_ups: int = 1, repeats: int = 3) -> float:
    """The median time. Repeating stops after a second, since long runs vary little."""
    for _ in range(warm_ups):
        work()
    times: list[float] = []
    while len(times) < repeats and sum(times) < 1:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
