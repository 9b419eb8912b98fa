"""fairseq Transformer checkpoints, loaded without fairseq or torch."""

import os
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode

from knnmt.errors import ModelError
from knnmt.models.fairseq.checkpoints import Checkpoint, assemble, loading
from knnmt.models.fairseq.folder import choose_languages, find_checkpoints, find_data, infer_text
from knnmt.models.fairseq.settings import PATHS, READ, Settings
from knnmt.models.fairseq.task import MULTILINGUAL, read_task
from knnmt.models.fairseq.text import FairseqTokenizer, read_pipelines
from knnmt.models.languages import primary
from knnmt.models.model import Model


def is_fairseq(name: str) -> bool:
    path = Path(_split_name(name)[0].split(os.pathsep)[0]).expanduser()
    if path.is_dir():
        return not (path / "config.json").exists() and any(path.glob("*.pt"))
    return path.suffix == ".pt"


def load_fairseq(name: str, source: str | None, target: str | None) -> Model:
    """Loads a folder, a checkpoint or an ensemble `a.pt:b.pt`.

    Settings may follow, as in `best.pt?data=data-bin&bpe_codes=code`; they override the saved ones.
    """
    paths, overrides = parse_name(name)
    files = [
        file for path in paths for file in (find_checkpoints(path) if path.is_dir() else [path])
    ]
    checkpoints = [Checkpoint.read(file, overrides) for file in files]
    settings, folder = checkpoints[0].settings, files[0].parent
    with loading(name):
        data = Path(overrides["data"]) if "data" in overrides else find_data(folder, settings)
        task = read_task(settings, data, *choose_languages(settings, data, source, target))
        if settings.get("task") in MULTILINGUAL:
            source, target = task.source, task.target
        # Where a corpus called its sides src and tgt, only the caller knows the languages.
        source, target = (
            own if not asked or primary(asked) == primary(own) else asked
            for asked, own in [(source, task.source), (target, task.target)]
        )
        settings = settings | infer_text(settings, task, [folder, data])
        pipelines = read_pipelines(settings, folder, primary(source), primary(target))
    if "data" not in overrides and not data.resolve().is_relative_to(folder.resolve()):
        overrides["data"] = str(data.resolve())  # so that the name works from any directory
    members = [checkpoint.member(task) for checkpoint in checkpoints]
    model = assemble(format_name(paths, overrides), members, FairseqTokenizer(task, *pipelines))
    return replace(model, source=source, target=target)


def with_data(name: str, data: Path) -> str:
    """The name of a model that takes its dictionaries from `data`, unless it has its own."""
    if not is_fairseq(name):
        return name
    paths, overrides = parse_name(name)
    folder = paths[0] if paths[0].is_dir() else paths[0].parent
    if any(folder.glob("dict*.txt")) or not any(data.glob("dict*.txt")):
        return name
    return format_name(paths, {"data": str(data.resolve())} | overrides)


def parse_name(name: str) -> tuple[list[Path], Settings]:
    location, query = _split_name(name)
    overrides: Settings = {}
    for setting, value in parse_qsl(query.replace("+", "%2B"), keep_blank_values=True):
        if setting not in READ:
            raise ModelError(
                f'"{name}" has the unknown setting {setting!r}. Use {", ".join(sorted(READ))}.'
            )
        if setting in PATHS:
            overrides[setting] = str(Path(value).expanduser().resolve())
        else:
            overrides[setting] = {"true": True, "": True, "false": False}.get(value.lower(), value)
    return [Path(path).expanduser().absolute() for path in location.split(os.pathsep)], overrides


def _split_name(name: str) -> tuple[str, str]:
    location, _, query = name.rpartition("?")
    return (location, query) if location and "=" in query else (name, "")


def format_name(paths: list[Path], overrides: Settings) -> str:
    query = urlencode(overrides, safe="/,", quote_via=quote)
    return os.pathsep.join(map(str, paths)) + (f"?{query}" if query else "")
