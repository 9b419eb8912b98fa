"""CTranslate2 in int8, with no retrieval."""

from typing import Any

import ctranslate2

from bench.systems import Setting, System, Translate
from bench.workspace import Workspace, length_cap, log, publishing, sorted_batches


def prepare(workspace: Workspace) -> None:
    path = workspace.path("ctranslate2")
    if not path.exists():
        log("ctranslate2: converting the model")
        converter = ctranslate2.converters.TransformersConverter(workspace.model)
        with publishing(path) as draft:
            converter.convert(str(draft), quantization="int8", force=True)


def load(workspace: Workspace, system: System, setting: Setting) -> Translate:
    tokenizer = workspace.tokenizer
    ids = tokenizer.get_vocab()
    translator = ctranslate2.Translator(
        str(workspace.path("ctranslate2")),
        compute_type="int8",
        inter_threads=setting.workers,
        intra_threads=setting.threads,
        max_queued_batches=-1,
    )

    def translate(lines: list[str]) -> list[str]:
        encoded = tokenizer.encode_batch([workspace.prefix + line for line in lines])
        pending: dict[int, Any] = {}
        for rows in sorted_batches(encoded, setting.batch):
            results = translator.translate_batch(
                [encoded[i].tokens for i in rows],
                beam_size=system.beam,
                max_decoding_length=length_cap(len(encoded[rows[0]])),
                asynchronous=True,
            )
            pending.update(zip(rows, results, strict=True))
        best = (pending[i].result().hypotheses[0] for i in range(len(lines)))
        return tokenizer.decode_batch([[ids[token] for token in tokens] for tokens in best])

    return translate
