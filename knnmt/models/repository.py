"""The files of a transformers checkpoint, in a folder or on the Hugging Face hub."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from knnmt.errors import ModelError


class Config(dict[str, Any]):
    """A JSON file's settings; asking for one that is absent names it and the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            super().__init__(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise damaged(path, error) from error

    def __missing__(self, key: str) -> Any:
        raise ModelError(f'"{self.path}" lacks "{key}". Save or download the model again.')


def damaged(path: Path, cause: object) -> ModelError:
    reason = str(cause).partition("\n")[0].rstrip(".")
    return ModelError(f'Cannot read "{path}": {reason}. Save or download the model again.')


class Repository:
    """A checkpoint in a local folder."""

    revision: str | None = None

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._folder = folder

    def find(self, *files: str) -> Path | None:
        """The first of `files` that the checkpoint has."""
        return next((path for file in files if (path := self._folder / file).is_file()), None)

    def require(self, *files: str) -> Path:
        if path := self.find(*files):
            return path
        raise ModelError(
            f'"{self.name}" has no {" or ".join(files)}. '
            "Give a whole checkpoint: its configuration, weights and tokenizer."
        )

    def settings(self, file: str) -> dict[str, Any]:
        """The contents of a JSON file that checkpoints may leave out."""
        path = self.find(file)
        return Config(path) if path else {}

    def added_tokens(self) -> dict[str, int]:
        """Words that fine-tuning added to a tokenizer that has no tokenizer.json."""
        entries = self.settings("tokenizer_config.json").get("added_tokens_decoder")
        if entries is None:
            return self.settings("added_tokens.json")
        return {entry["content"]: int(i) for i, entry in entries.items() if not entry["special"]}

    @cached_property
    def tokenizer_class(self) -> str:
        named = self.settings("tokenizer_config.json").get("tokenizer_class")
        return named or self.config.get("tokenizer_class") or ""

    @cached_property
    def config(self) -> Config:
        return Config(self.require("config.json"))

    @cached_property
    def generation(self) -> dict[str, Any]:
        """Generation settings, which older checkpoints keep in config.json."""
        merged = [*self.config.items(), *self.settings("generation_config.json").items()]
        return {key: value for key, value in merged if value is not None}


class HubRepository(Repository):
    """One commit of a hub model. Files are fetched when first asked for.

    The cache is read directly, by its documented layout: the hub client's own look-up takes a
    tenth of a second to import.
    """

    def __init__(self, name: str, revision: str) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        self.name = name
        self._cache = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        reference = self._cache / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        self._folder = self._cache / "snapshots" / commit
        if not (self._folder / "config.json").is_file():
            config = self._download("config.json", revision)
            assert config is not None  # a file counts as absent only once the commit is known
            self._folder = config.parent
        self.revision = self._folder.name

    def find(self, *files: str) -> Path | None:
        if cached := super().find(*files):
            return cached
        commit = self._folder.name
        for file in files:
            known_absent = (self._cache / ".no_exist" / commit / file).exists()
            if not known_absent and (path := self._download(file, commit)):
                return path
        return None

    def _download(self, file: str, revision: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=revision))
        except Exception as error:  # the HTTP client's errors share no base with the hub's
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            # A mirror may answer 403 for what it lacks. Offline, the cache is all that there is.
            absent = status in (403, 404) and not isinstance(cause, errors.GatedRepoError)
            if self.revision and (absent or constants.HF_HUB_OFFLINE):
                return None
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                asked = f'"{self.name}"' + ("" if revision == "main" else f" at {revision}")
                raise ModelError(
                    f"{asked} is neither a folder nor a transformers model that you can read on "
                    "the Hugging Face hub. Check the name; a gated model needs `hf auth login`."
                ) from error
            reason = str(cause or error).strip().partition("\n")[0].rstrip(".")
            raise ModelError(
                f'Cannot download {file} of "{self.name}": {reason}. Check the connection, or '
                "give a folder. With HF_HUB_OFFLINE=1, only files already downloaded are used."
            ) from error


def open_repository(name: str, revision: str | None) -> Repository:
    folder = Path(name).expanduser()
    if folder.is_dir():
        folder = folder.resolve()
        return Repository(str(folder), folder)
    if folder.is_file():
        raise ModelError(f'"{name}" is a file. Give the folder that holds the whole checkpoint.')
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ModelError(f'There is no model folder "{name}". Give a folder or a hub name.')
    return HubRepository(name, revision or "main")
