"""fairseq's generation classes, on the native search and with a store as one more argument."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from knnmt.fairseq.generator import SequenceGenerator
    from knnmt.fairseq.hub import GeneratorHubInterface, TransformerModel
    from knnmt.text.dictionary import Dictionary

__all__ = ["Dictionary", "GeneratorHubInterface", "SequenceGenerator", "TransformerModel"]

_HOMES = {
    "Dictionary": "knnmt.text.dictionary",
    "GeneratorHubInterface": "knnmt.fairseq.hub",
    "SequenceGenerator": "knnmt.fairseq.generator",
    "TransformerModel": "knnmt.fairseq.hub",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
