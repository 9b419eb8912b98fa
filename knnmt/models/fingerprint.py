"""A model's identity: a hash of what it computes, whatever files it came in."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from knnmt.models.spec import TransformerSpec


def fingerprint(members: Sequence[TransformerSpec], *texts: str) -> str:
    """Hashes every weight and setting, and `texts`: the vocabularies and the task's tokens.

    XXH3 runs at the speed of memory, so nothing is sampled and nothing needs remembering.
    """
    digest = xxh3_128()
    tied: dict[int, bytes] = {}

    def add(value: object, name: str) -> None:
        if is_dataclass(value):
            for field in fields(value):
                add(getattr(value, field.name), field.name)
        elif isinstance(value, list | tuple):
            for item in value:
                add(item, name)
        elif isinstance(value, np.ndarray):
            if id(value) not in tied:
                # Sinusoids are computed here, and their last bit may differ between machines.
                array = value.astype(np.float16) if name == "positions" else value
                tied[id(value)] = xxh3_128_digest(np.ascontiguousarray(array).data)
            digest.update(f"{name}{value.shape}".encode() + tied[id(value)])
        elif value is not None:
            digest.update(f"{name}={value};".encode())

    add(members, "members")
    add(texts, "text")
    return digest.hexdigest()
