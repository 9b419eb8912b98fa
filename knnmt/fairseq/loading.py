"""Loads checkpoints as fairseq's commands and hub do: by their settings, guessing nothing."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knnmt.errors import InputError, ModelError
from knnmt.fairseq.generation import NAMES, UNSUPPORTED
from knnmt.models.fairseq import format_name
from knnmt.models.fairseq.checkpoints import Checkpoint, Member, assemble, loading
from knnmt.models.fairseq.folder import infer_pair
from knnmt.models.fairseq.settings import READ, Settings, flatten
from knnmt.models.fairseq.task import read_task
from knnmt.models.fairseq.text import FairseqTokenizer, read_pipelines
from knnmt.models.model import Model

_KNOWN = {*READ, *NAMES, *UNSUPPORTED, "max_tokens", "batch_size"}


@dataclass(frozen=True)
class Ensemble:
    model: Model
    members: list[Member]
    tokenizer: FairseqTokenizer
    settings: Settings


def load_ensemble(
    paths: Sequence[Path],
    data: Path,
    overrides: Mapping[str, Any],
    moses_languages: Sequence[str | None] | None = None,
) -> Ensemble:
    """An override of None removes the checkpoint's setting."""
    given = {name: value for name, value in overrides.items() if value is None} | flatten(overrides)
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in given.items()
    }
    checkpoints = [Checkpoint.read(path, given) for path in paths]
    first = checkpoints[0]
    if unknown := given.keys() - _KNOWN - first.saved_names:
        raise InputError(f"{min(unknown)} is not a setting of this model. Leave it out.")
    settings = first.settings
    with loading(first.name):
        pair = [settings.get(f"{side}_lang") for side in ("source", "target")]
        source, target = pair if all(pair) else infer_pair(data) or pair
        if not source or not target:
            raise ModelError("its languages are not known. Give source_lang and target_lang.")
        task = read_task(settings, data, source, target)
        # Moses follows English rules unless the languages were given along with it.
        asked = given if "tokenizer" in given and not first.has_args else settings
        spoken = moses_languages or (asked.get("source_lang"), asked.get("target_lang"))
        languages = (language or "en" for language in spoken)
        tokenizer = FairseqTokenizer(task, *read_pipelines(settings, paths[0].parent, *languages))
    members = [checkpoint.member(task) for checkpoint in checkpoints]
    name = format_name([path.absolute() for path in paths], {"data": str(data.absolute())})
    return Ensemble(assemble(name, members, tokenizer), members, tokenizer, settings)
