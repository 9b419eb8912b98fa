"""The user's private cache folder."""

import os
from pathlib import Path

from knnmt.errors import InputError


def cache_folder(name: str) -> Path:
    """A folder for one kind of cached thing, made on first use. Only its owner can enter it.

    It lies in `$KNNMT_CACHE`, else `$XDG_CACHE_HOME/knnmt`, else `~/.cache/knnmt`.
    """
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("KNNMT_CACHE") or shared / "knnmt").expanduser()
    folder = root / name
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise InputError(
            f'Cannot make the cache folder "{folder}": {error.strerror}. '
            "Set KNNMT_CACHE to a folder that you can write."
        ) from error
    return folder
