"""knnmt, through its public API."""

from __future__ import annotations

import shutil
import time
from pathlib import Path
from typing import Any

from bench.systems import Setting, System, Translate
from bench.workspace import Workspace, log
from knnmt import Datastore, Translator


def prepare(workspace: Workspace) -> None:
    if not workspace.our_store.exists():
        log("knnmt: building the store")
        build(workspace, workspace.our_store)


def build(workspace: Workspace, path: Path) -> dict[str, Any]:
    """Builds the corpus's store anew, index and calibration included."""
    shutil.rmtree(path, ignore_errors=True)
    start = time.perf_counter()
    pairs = zip(*workspace.pairs("train"), strict=True)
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
    return lambda lines: translator.translate(lines, beam=system.beam, exact=system.exact)
