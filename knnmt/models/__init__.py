"""Checkpoints of every supported family, loaded into one form: `Model`."""

import os
from importlib import import_module
from pathlib import Path

from knnmt.errors import ModelError
from knnmt.models.model import Model

__all__ = ["Model", "load_model"]

# `model_type` in config.json -> the module that loads it.
_FAMILIES = {
    "t5": "models.t5",
    "mt5": "models.t5",
    "marian": "models.marian",
    "fsmt": "models.fsmt",
    "bart": "models.bart",
    "mbart": "models.mbart",
    "m2m_100": "models.m2m_100",
}
UNSUPERVISED = "knnmt_unsupervised"


def load_model(
    name_or_folder: str | os.PathLike[str],
    source: str | None,
    target: str | None,
    revision: str | None = None,
) -> Model:
    """Loads a hub model, a transformers folder, or a fairseq folder or checkpoint.

    A language may be None where the model leaves no choice. `revision` is a hub branch, tag or
    commit. "torch:NAME" runs a transformers model in PyTorch instead of the native engine.
    """
    name = os.fspath(name_or_folder)
    if not name:
        raise ModelError("The model's name is empty. Give a folder or a hub name.")
    if name.startswith("torch:"):
        try:
            from knnmt.torch_adapter import load_transformers

            return load_transformers(name.removeprefix("torch:"), source, target, revision)
        except ImportError as error:
            raise ModelError(
                f"\"{name}\" needs {error.name or 'torch'}. Run: pip install 'knnmt[torch]'"
            ) from error
    # A hub name has none of these, and so saves the import.
    if ".pt" in name or "?" in name or Path(name).expanduser().is_dir():
        from knnmt.models.fairseq import is_fairseq, load_fairseq

        if is_fairseq(name):
            return load_fairseq(name, source, target)

    from knnmt.models.repository import open_repository

    repository = open_repository(name, revision)
    family = repository.config.get("model_type")
    module = "unsupervised.model" if family == UNSUPERVISED else _FAMILIES.get(str(family))
    if not module:
        raise ModelError(
            f'"{name}" has the architecture {family!r}, which knnmt does not run natively. '
            f"Choose one of {', '.join(_FAMILIES)} or a fairseq Transformer, "
            f'or run it in PyTorch as "torch:{name}".'
        )
    try:
        return import_module(f"knnmt.{module}").load(repository, source, target)
    except OSError as error:
        raise ModelError(f'Cannot read the model "{name}": {error}.') from error
    except (LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f'The files of "{name}" are not those of a {family} checkpoint ({error!r}). '
            "Check its config.json and its tokenizer, or download it again."
        ) from error
