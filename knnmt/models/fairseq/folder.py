"""Works out what a model's folder holds, for callers who give nothing but its name."""

import os
import re
import warnings
from pathlib import Path

from knnmt.errors import ModelError
from knnmt.models.fairseq.settings import Settings
from knnmt.models.fairseq.task import (
    MULTILINGUAL,
    PER_PAIR,
    Task,
    find_file,
    language_pairs,
    languages,
)
from knnmt.models.languages import primary

_BPE_FILES = ("bpecodes", "code", "codes", "bpe.codes", "*.codes", "*.code", "codes.*", "*.bpe")
_SENTENCEPIECE_FILES = ("sentencepiece.bpe.model", "*.model", "*.spm")


def find_checkpoints(folder: Path) -> list[Path]:
    for name in ("model.pt", "checkpoint_best.pt", "checkpoint_last.pt"):
        if (folder / name).is_file():
            return [folder / name]
    paths = sorted(folder.glob("*.pt"))
    # The WMT ensembles come as model1.pt, model2.pt and so on.
    if len(paths) == 1 or (paths and all(re.fullmatch(r"model\d+", path.stem) for path in paths)):
        return paths
    names = ", ".join(path.name for path in paths) or "no .pt file"
    raise ModelError(f'"{folder}" holds {names}. Name one checkpoint, or several as a.pt:b.pt.')


def find_data(folder: Path, settings: Settings) -> Path:
    """The folder of the dictionaries: the model's own, one inside it, or the one it trained on."""
    inside = {path.parent for path in folder.glob("*/dict*.txt")}
    candidates = [folder, *(inside if len(inside) == 1 else ())]
    if saved := settings.get("data"):
        trained_on = str(saved[0] if isinstance(saved, list) else saved).split(os.pathsep)[0]
        candidates += [folder.parent / trained_on, Path(trained_on)]
    return next((path for path in candidates if any(path.glob("dict*.txt"))), folder)


def infer_pair(data: Path) -> tuple[str, str] | None:
    """The languages in the names of binarised files, where they all agree."""
    names = (re.fullmatch(r"[^.]+\.([^.-]+)-([^.-]+)\..+", path.name) for path in data.glob("*-*"))
    pairs = {(name[1], name[2]) for name in names if name}
    return pairs.pop() if len(pairs) == 1 else None


def choose_languages(
    settings: Settings, data: Path, source: str | None, target: str | None
) -> tuple[str, str]:
    """The model's own names for the languages asked for."""
    saved = settings.get("source_lang"), settings.get("target_lang")
    if settings.get("task") in MULTILINGUAL:
        pairs = language_pairs(settings)
        if len(pairs) == 1:
            saved = pairs[0]
        known = languages(settings, data)
        if settings["task"] == PER_PAIR or not known:
            known = sorted({language for pair in pairs for language in pair})
        return _one_of(known, source or saved[0]), _one_of(known, target or saved[1])

    own = saved if all(saved) else infer_pair(data) or (source, target)
    if not own[0] or not own[1]:
        raise ModelError("it does not record its languages. Give both --from and --to.")
    for asked, known_as in zip((source, target), own, strict=True):
        # A corpus may call its sides anything, such as src and tgt; only real codes can disagree.
        if asked and len(primary(str(known_as))) == 2 and primary(asked) != primary(str(known_as)):
            raise ModelError(f"it translates only {own[0]} to {own[1]}. Choose another model.")
    return own[0], own[1]


def _one_of(known: list[str], asked: str | None) -> str:
    if asked and (asked in known or not known):
        return asked
    fitting = [language for language in known if asked and primary(language) == primary(asked)]
    if len(fitting) != 1:
        raise ModelError(f"give --from and --to, each one of {', '.join(fitting or known)}.")
    return fitting[0]


def infer_text(settings: Settings, task: Task, folders: list[Path]) -> Settings:
    """Training rarely records how its text was prepared, but the files and the symbols show it."""
    symbols = task.source_dictionary.symbols + task.target_dictionary.symbols
    is_sentencepiece = any(symbol.startswith("▁") for symbol in symbols[:1000])
    is_split = is_sentencepiece or any(symbol.endswith("@@") for symbol in symbols)
    kind = settings.get("bpe", "sentencepiece" if is_sentencepiece else "subword_nmt")
    setting, patterns = {"sentencepiece": ("sentencepiece_model", _SENTENCEPIECE_FILES)}.get(
        kind, ("bpe_codes", _BPE_FILES)
    )
    inferred: Settings = {}
    named = [find_file(settings[setting], folders[0])] if setting in settings else []
    if found := _first_file(named, folders, patterns) if kind != "none" else None:
        inferred = {"bpe": kind, setting: str(found)}
    elif is_split and "bpe" not in settings and not named:
        warnings.warn(
            f'"{folders[0]}" has no {patterns[0]} file, so text must come split into subwords '
            "and goes out split. Add that file, or set bpe=none if this is meant.",
            stacklevel=2,
        )
        return {}
    elif named:
        inferred = {"bpe": kind}
    if "tokenizer" in settings or kind in ("sentencepiece", "none"):
        return inferred

    known = set(symbols)
    # Moses never leaves a comma on a word.
    attached = sum(bool(re.fullmatch(r"[^\W\d]{2,},", symbol)) for symbol in known)
    if known & {",", "."} and attached * 1000 <= len(known):
        inferred["tokenizer"] = "moses"
        inferred["moses_no_dash_splits"] = settings.get("moses_no_dash_splits", "@-@" not in known)
        unescaped = known & {'"', "'"} and not known & {"&quot;", "&apos;"}
        inferred["moses_no_escape"] = settings.get("moses_no_escape", bool(unescaped))
    return inferred


def _first_file(named: list[Path], folders: list[Path], patterns: tuple[str, ...]) -> Path | None:
    if named and named[0].is_file():
        return named[0]
    for folder in folders:
        for pattern in patterns:
            paths = sorted(path for path in folder.glob(pattern) if path.is_file())
            if len(paths) > 1:
                names = ", ".join(path.name for path in paths)
                raise ModelError(f"any of {names} could be its subwords. Keep one in {folder}.")
            if paths:
                return paths[0]
    return None
