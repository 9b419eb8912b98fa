"""CTranslate2 on the GPU, with no retrieval, at its best number type and batch size."""

from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import transformers

from bench.gpu_workload import BEAM, Speed, Workload, seconds, sweep
from bench.workspace import log

TYPES = {"cuda": ("float16", "int8_float16"), "cpu": ("float32",)}
WORKERS = 2  # as many batches at once as ours


class Converter(ctranslate2.converters.TransformersConverter):
    def load_tokenizer(self, _: Any, folder: str, **settings: Any) -> Any:
        """A family's own class would not take the workload's made-up words."""
        names = {
            "bos_token": "<s>",
            "pad_token": "<pad>",
            "eos_token": "</s>",
            "unk_token": "<unk>",
        }
        file = str(Path(folder, "tokenizer.json"))
        return transformers.PreTrainedTokenizerFast(tokenizer_file=file, **names)


def measure(workload: Workload, checkpoint: Path) -> Speed:
    converted = Converter(str(checkpoint)).convert(str(checkpoint / "ct2"), quantization="float16")
    words, length = workload.words(), workload.length

    def timed(translator: Any, batch: int, count: int, warm_ups: int, repeats: int) -> float:
        sources = [[words[token] for token in source] for source in workload.sources(count)]
        lengths = {"min_decoding_length": length, "max_decoding_length": length}
        work = partial(translator.translate_batch, max_batch_size=batch, beam_size=BEAM, **lengths)
        return seconds(lambda: work(sources), warm_ups, repeats)

    def speed(kind: str) -> Speed:
        translator = ctranslate2.Translator(
            converted, workload.place, compute_type=kind, inter_threads=WORKERS
        )
        single = timed(translator, 1, 1, 4, 9)
        bulk = sweep(
            workload.batches,
            lambda n: WORKERS * n * length / timed(translator, n, WORKERS * n, 1, 3),
        )
        log(f"CTranslate2, {kind}: {Speed(bulk, single)}")
        return Speed(bulk, single)

    speeds = list(map(speed, TYPES[workload.place]))
    fastest = max(speeds, key=lambda each: max(each.bulk.values()))
    return Speed(fastest.bulk, min(each.single for each in speeds))
