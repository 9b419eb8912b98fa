"""Nearest-neighbour machine translation: a pretrained model that uses your past translations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from knnmt.errors import DeviceError, InputError, KnnmtError, ModelError, StoreError

if TYPE_CHECKING:
    from knnmt.monolingual import BackTranslator
    from knnmt.options import Options
    from knnmt.pair import Pair
    from knnmt.pivot import Pivot
    from knnmt.store import Datastore
    from knnmt.translator import Translator

__version__ = "0.1.0.dev0"
__all__ = [
    "BackTranslator",
    "Datastore",
    "DeviceError",
    "InputError",
    "KnnmtError",
    "ModelError",
    "Options",
    "Pair",
    "Pivot",
    "StoreError",
    "Translator",
]

# Imported on first use, so that `knnmt --help` does not wait for NumPy.
_MODULES = {
    "BackTranslator": "monolingual",
    "Datastore": "store",
    "Options": "options",
    "Pair": "pair",
    "Pivot": "pivot",
    "Translator": "translator",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'knnmt' has no attribute {name!r}")
    return getattr(import_module(f"knnmt.{_MODULES[name]}"), name)
