"""knnmt, through its public API."""

import shutil
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.systems import Setting, System, Translate
from bench.workspace import Workspace, log, read_lines
from knnmt import Datastore, Translator
from knnmt.store.rows import text_key


def prepare(workspace: Workspace) -> None:
    if not workspace.our_store.exists():
        log("knnmt: building the store")
        build(workspace, workspace.our_store)


def large_store(workspace: Workspace) -> Path:
    """One store of every corpus in the target language, built if need be."""
    path = workspace.path("all-corpora.store")
    if not (path / "store.sqlite").exists():
        log("knnmt: building the large store")
        build(workspace, path, all_corpora(workspace))
    return path


def all_corpora(workspace: Workspace) -> Iterator[tuple[str, str]]:
    """Their training pairs, less any that would answer a line of this corpus's dev or test."""
    held_out = {text_key(line) for split in ("dev", "test") for line in workspace.pairs(split)[0]}
    for target in sorted(workspace.data.glob(f"*/train.{workspace.target}.xz")):
        pairs = zip(read_lines(target.with_name("train.en.xz")), read_lines(target), strict=True)
        yield from (pair for pair in pairs if text_key(pair[0]) not in held_out)


def build(
    workspace: Workspace, path: Path, pairs: Iterable[tuple[str, str]] | None = None
) -> dict[str, Any]:
    """Builds a store anew, index and calibration included: by default, the corpus's own."""
    shutil.rmtree(path, ignore_errors=True)
    start = time.perf_counter()
    pairs = pairs or zip(*workspace.pairs("train"), strict=True)
    store = Datastore.build(
        path, pairs, model=workspace.model, source="en", target=workspace.target, device="cpu"
    )
    return {"seconds": time.perf_counter() - start, "entries": store.info()["entries"]}


def describe(path: Path) -> dict[str, Any]:
    entries = Datastore(path).info()["entries"]
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return {"entries": entries, "disk_bytes_per_entry": size / entries}


def load(workspace: Workspace, system: System, setting: Setting) -> Translate:
    translator = Translator(
        workspace.model,
        store=workspace.our_store if system.store is True else system.store or None,
        source="en",
        target=workspace.target,
        device="cpu",
        precision=system.precision,
        threads=setting.threads,
    )
    nbest = 1 if system.shortcuts else 2  # they are taken only when one translation is wanted
    return partial(translator.translate, beam=system.beam, exact=system.exact, nbest=nbest)
