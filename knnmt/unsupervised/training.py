"""From two languages' text to a model's folder."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_128

from knnmt.corpus.files import FilePath, read_lines
from knnmt.devices import count_threads
from knnmt.errors import DeviceError, InputError, ModelError
from knnmt.models import UNSUPERVISED
from knnmt.models.languages import primary
from knnmt.models.repository import Repository
from knnmt.store.files import file_checksum, lock
from knnmt.unsupervised import folder
from knnmt.unsupervised.corpus import Corpus, WrittenText
from knnmt.unsupervised.judging import Judgement, judge
from knnmt.unsupervised.network import Network
from knnmt.unsupervised.preparing import (
    Given,
    Matched,
    doubts,
    encode_text,
    make_sides,
    match_words,
)
from knnmt.unsupervised.run import Run, Status
from knnmt.unsupervised.settings import Settings, choose_settings, require_choice
from knnmt.unsupervised.trainer import Side, Trainer
from knnmt.unsupervised.vectors import read_vectors, require_one_width
from knnmt.unsupervised.vocabulary import Vocabulary

Text = FilePath | Iterable[str]
_log = logging.getLogger("knnmt")


def train(
    output: FilePath,
    source_text: Text,
    target_text: Text,
    *,
    source: str,
    target: str,
    parallel: Iterable[Sequence[Any]] = (),
    vectors: Sequence[FilePath] = (),
    mapped: bool = False,
    dictionary: Iterable[tuple[str, str]] = (),
    preset: str = "default",
    device: str = "auto",
    threads: int | None = None,
    progress: Callable[[Status], None] | None = None,
    started: float | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Trains both directions into the folder `output`, and gives its report.

    A text is a file or its lines. `overrides` are fields of `Settings`. A run that was stopped goes
    on when it is given the same arguments. `minutes` count from `started`, a `time.monotonic()`.
    """
    started = time.monotonic() if started is None else started
    path, given = Path(output), Given(vectors, mapped, list(dictionary))
    on_gpu = _use_gpu(device)
    settings = choose_settings(preset, on_gpu, 0, **overrides)  # checked before any reading
    pairs = [(pair[0], pair[1]) for pair in parallel]
    _require_sense(path, (source, target), given, settings, pairs)
    texts = [
        WrittenText.read(read_lines(text) if isinstance(text, str | os.PathLike) else text)
        for text in (source_text, target_text)
    ]
    settings = choose_settings(preset, on_gpu, min(len(each.corpus) for each in texts), **overrides)
    if vectors:
        width = require_one_width(*(read_vectors(each, 2) for each in vectors))
        settings = replace(settings, shape=replace(settings.shape, vector_width=width))
    encoded = [encode_text(texts.pop(0), language, settings) for language in (source, target)]
    sides, vocabularies = make_sides(encoded, pairs, settings), [words for words, _ in encoded]
    if pairs and not len(sides[0].pairs):
        raise InputError(f"No pair has 1 to {settings.longest} words on each side.")

    with (
        _claimed(path, settings, _digest(encoded, sides, given, settings)),
        torch_settings(threads),
    ):
        if (path / folder.LEXICON).exists():
            lexicons, notes = folder.read_lexicons(Repository(str(path), path))
            matched = Matched(lexicons, *notes)
        else:
            torch.manual_seed(settings.seed)
            matched = match_words(encoded, given, settings)
            folder.write_words(path, vocabularies, matched.lexicons, matched[1:])
        warnings = doubts(encoded, matched)
        for warning in warnings:
            _log.warning(warning)
        network = new_network(settings, matched, sides).to("cuda" if on_gpu else "cpu")
        use_fast_products(on_gpu)
        trainer = Trainer(network, sides, matched.lexicons, settings)
        judging = partial(judge, network, vocabularies, sides)
        run = Run(path, trainer, settings, judging, time.monotonic() - started)
        run.finish(progress or (lambda _: None))
        assert run.record.best is not None
        if collapse := Judgement.of(run.record.best).collapse:
            warnings.append(f"The model has collapsed: {collapse}. Do not rely on it.")
            _log.warning(warnings[-1])
        report = {
            "sentences": {source: len(sides[0].trained), target: len(sides[1].trained)},
            "vocabulary": {each.language: len(each.forms) for each in vocabularies},
            "pairs": len(sides[0].pairs),
            "seed_size": matched.seed_size,
            "likeness": matched.likeness,
            "iterations": run.record.iteration,
            "seconds": round(run.record.seconds, 1),
            "best": run.record.best,
            "history": run.record.history,
            "warnings": warnings,
            "settings": json.loads(json.dumps(asdict(settings)), parse_constant=str),
        }
        folder.write_json(path / folder.REPORT, report)
        (path / folder.CHECKPOINT).unlink()
    return report


def new_network(settings: Settings, matched: Matched, sides: Sequence[Side]) -> Network:
    torch.manual_seed(settings.seed)
    vectors = [each.vectors for each in matched.lexicons]
    network = Network(settings.shape, [len(each) for each in vectors])
    counts = [side.text.counts(len(table)) for side, table in zip(sides, vectors, strict=True)]
    network.initialize(vectors, list(map(torch.from_numpy, counts)))
    return network


def require_free(path: Path) -> None:
    """Only an empty folder or an unfinished run is ever written to."""
    if not path.exists() or (
        path.is_dir() and not set(path.iterdir()) - set(path.glob(".knnmt-*"))
    ):
        return
    repository = Repository(str(path), path)
    is_ours = repository.settings(folder.CONFIG).get("model_type") == UNSUPERVISED
    if not is_ours or repository.find(folder.REPORT):
        holds = "a finished model" if is_ours else "something else"
        raise ModelError(f'"{path}" already holds {holds}. Choose another output, or remove it.')


def _require_sense(
    path: Path,
    languages: tuple[str, str],
    given: Given,
    settings: Settings,
    pairs: Sequence[object],
) -> None:
    if not all(languages) or primary(languages[0]) == primary(languages[1]):
        raise InputError(
            f"Give two different languages, got {languages[0]!r} and {languages[1]!r}."
        )
    if isinstance(given.vectors, str | os.PathLike) or len(given.vectors) not in (0, 2):
        raise InputError("vectors: give two files, one for each language.")
    if given.mapped and (not given.vectors or given.dictionary):
        raise InputError("mapped goes with vectors that already share a space, and no dictionary.")
    if settings.method == "supervised" and not pairs:
        raise InputError("The supervised method needs pairs. Give them with --parallel.")
    require_free(path)


def _digest(
    encoded: Sequence[tuple[Vocabulary, Corpus]],
    sides: Sequence[Side],
    given: Given,
    settings: Settings,
) -> str:
    files = [file_checksum(Path(each)) for each in given.vectors]
    vocabularies = [words for words, _ in encoded]
    digest = xxh3_128(ascii([vocabularies, replace(given, vectors=files), settings]).encode())
    for corpus in (each for side in sides for each in (side.text, side.pairs)):
        digest.update(corpus.ids.data)
        digest.update(corpus.starts.data)
    return digest.hexdigest()


@contextmanager
def _claimed(path: Path, settings: Settings, digest: str) -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    with lock(path, wait=False) as locked:
        if not locked:
            raise ModelError(f'Another run is training "{path}". Choose another output.')
        require_free(path)
        begun = Repository(str(path), path).settings(folder.CONFIG).get("run")
        if (path / folder.LEXICON).exists() and begun != digest:
            raise ModelError(
                f'"{path}" holds an unfinished run with other text or settings. Repeat that '
                "command to finish it, or choose another output."
            )
        for draft in path.glob(".knnmt-*.tmp"):  # of a run that was killed while saving
            draft.unlink()
        search = {"beam": settings.beam, "length_penalty": settings.length_penalty}
        config = {"model_type": UNSUPERVISED, "format": folder.FORMAT, "run": digest}
        folder.write_json(
            path / folder.CONFIG, config | {"shape": asdict(settings.shape), "search": search}
        )
        try:
            yield
        finally:
            if not (path / folder.LEXICON).exists():  # there is nothing to go on from
                for name in (folder.VOCABULARIES, folder.CONFIG):
                    (path / name).unlink(missing_ok=True)


def use_fast_products(on_gpu: bool) -> None:
    """Lets matrix products round their inputs to TF32 or bfloat16, where there are units for it."""
    if on_gpu or torch.cpu.get_capabilities().get("amx_bf16"):
        torch.set_float32_matmul_precision("medium")


def _use_gpu(device: str) -> bool:
    require_choice("device", device, ("auto", "cpu", "cuda"))
    if device == "cuda" and not torch.cuda.is_available():
        raise DeviceError("PyTorch finds no GPU. Install its CUDA build, or use --device cpu.")
    return device != "cpu" and torch.cuda.is_available()


@contextmanager
def torch_settings(threads: int | None) -> Iterator[None]:
    """These belong to the whole process, so they are put back."""
    before = torch.get_num_threads(), torch.get_float32_matmul_precision()
    torch.set_num_threads(count_threads(threads))
    torch.set_flush_denormal(True)  # tiny probabilities would slow every product they enter
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    except torch.OutOfMemoryError as error:
        raise DeviceError("The GPU is out of memory. Use a smaller batch or vocabulary.") from error
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before[0])
        torch.set_float32_matmul_precision(before[1])
