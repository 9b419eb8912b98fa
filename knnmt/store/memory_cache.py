"""The stores that `--memory` builds once and keeps in the user's cache.

A folder is named `<use>-<content>`: hashes of the file names with the model's name, and of the
files' bytes with the model's weights. New content for the same use supersedes the old.
"""

import os
import shutil
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn

from xxhash import xxh3_128_hexdigest

from knnmt.cache import cache_folder
from knnmt.corpus import ReadReport, read_pairs, reading
from knnmt.engine import Engine
from knnmt.errors import InputError, StoreError
from knnmt.store.build import Progress
from knnmt.store.database import DamagedStoreError, reporting
from knnmt.store.datastore import Datastore
from knnmt.store.encoder import identify
from knnmt.store.files import DATABASE, file_checksum, lock
from knnmt.store.manifest import FORMAT_VERSION

_UNUSED_LIFETIME = 30 * 24 * 3600  # seconds


class _CachedStore(Datastore):
    """Stays in the cache while it is open, and takes no edit, which the cache would lose."""

    def __init__(self, path: Path, in_use: ExitStack) -> None:
        super().__init__(path)
        self._release = weakref.finalize(self, in_use.pop_all().close)

    def _refuse(self, *arguments: Any, **settings: Any) -> NoReturn:
        raise StoreError("A cached memory cannot be edited. Edit its file, or build a store.")

    add = remove = thin = save_rule = _refuse

    def close(self) -> None:
        super().close()
        self._release()


def _hash(*values: object) -> str:
    return xxh3_128_hexdigest(ascii(values).encode())


def _content(paths: Sequence[Path]) -> list[tuple[list[str], str]]:
    for path in paths:
        if str(path) == "-" or (path.exists() and not path.is_file()):
            raise InputError(f'A memory must be a file that can be read twice; "{path}" is not.')
        with reading(path):
            pass
    return [(path.suffixes, file_checksum(path)) for path in paths]


def cached_store(
    files: Sequence[str | os.PathLike[str]],
    engine: Engine,
    report: ReadReport | None = None,
    progress: Progress | None = None,
) -> Datastore:
    """The store of these files for the engine's model. `report` stays empty if it was cached."""
    model, paths = engine.model, [Path(file) for file in files]
    identity = identify(model, engine.key, raw_text=False)
    languages = model.source, model.target
    use = _hash([str(path.absolute()) for path in paths], model.name, languages)
    checksums = _content(paths)
    content = _hash(
        checksums, languages, model.fingerprint, identity.text_version, engine.key, FORMAT_VERSION
    )
    root = cache_folder("memories")
    with reporting(root), ExitStack() as in_use:
        with lock(root):
            home = next(root.glob(f"*-{content}"), root / f"{use}-{content}")
            (home / "builder").mkdir(mode=0o700, parents=True, exist_ok=True)
            in_use.enter_context(lock(home, shared=True))
            os.utime(home)
        with lock(home / "builder"):
            if not _is_sound(home / "store"):
                pairs = read_pairs(files, *languages, report)
                Datastore.build(home / "store", pairs, model=engine, progress=progress)
                if _content(paths) != checksums:
                    shutil.rmtree(home / "store")
                    raise InputError("The memory changed while it was being read. Try again.")
            store = _CachedStore(home / "store", in_use)
        store.use_engine(engine)
        _drop_superseded(root, use)
    return store


def _is_sound(folder: Path) -> bool:
    """A damaged store is cleared away."""
    if not (folder / DATABASE).exists():
        return False
    try:
        Datastore(folder)
    except DamagedStoreError:
        shutil.rmtree(folder)
        return False
    return True


def _drop_superseded(root: Path, use: str) -> None:
    """What some process is still translating with goes the next time."""
    with lock(root):
        for home in root.glob("*-*/"):
            if home.name.startswith(use) or time.time() - home.stat().st_mtime > _UNUSED_LIFETIME:
                with lock(home, wait=False) as is_unused:
                    if is_unused:
                        shutil.rmtree(home)
