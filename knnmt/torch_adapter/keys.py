"""Finding a transformers model's keys, and catching them as it runs."""

import re
import threading
from typing import Any

from torch import Tensor
from torch.nn import Module

from knnmt.errors import ModelError

# The names under which decoder layers keep the module that opens their feed-forward block.
_FEED_FORWARD = re.compile(r".*\.\d+\.(fc1|DenseReluDense|mlp|ffn|feed_forward|intermediate)")


def find_key_module(model: Any, name: str | None) -> str:
    """The name of the submodule whose input is the key: by default the last feed-forward block."""
    modules = dict(model.named_modules())
    if name is not None:
        if name not in modules:
            raise ModelError(f"key: {type(model).__name__} has no submodule {name!r}.")
        return name
    decoder = set(model.get_decoder().modules())
    blocks = [
        each for each in modules if _FEED_FORWARD.fullmatch(each) and modules[each] in decoder
    ]
    if not blocks:
        raise ModelError(
            f"Cannot find the feed-forward blocks of {type(model).__name__}. Name the submodule "
            'whose input is the key, such as key="lm_head".'
        )
    return blocks[-1]


class KeysTaken(Exception):
    """Ends a forward pass that was for the keys alone."""


class KeyWatcher:
    """Holds a module's latest input on the thread that made the watcher, until it is closed."""

    def __init__(self, module: Module, *, stop: bool = False) -> None:
        self.keys: Tensor | None = None
        self._stop, self._thread = stop, threading.get_ident()
        self._hook = module.register_forward_pre_hook(self._see)

    def _see(self, _: Module, inputs: tuple[Tensor, ...]) -> None:
        if self._thread == threading.get_ident():
            self.keys = inputs[0]
            if self._stop:
                raise KeysTaken

    def close(self) -> None:
        self._hook.remove()
