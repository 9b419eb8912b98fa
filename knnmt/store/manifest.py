"""The record that names one whole state of a store."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FORMAT_VERSION = 1
KEY_DTYPES = ("int8", "float32", "none")  # "none" keeps only the index's short codes


@dataclass(frozen=True)
class Identity:
    """What the keys were computed with."""

    model: str
    revision: str | None
    source: str
    target: str
    fingerprint: str
    text_version: str | None  # None: the text went to the model as it was given
    key: str
    key_width: int


@dataclass(frozen=True)
class Part:
    """An immutable folder under parts/."""

    name: str
    files: dict[str, list[Any]]  # file name -> [size, checksum]


@dataclass(frozen=True)
class ShardRecord:
    """Segments whose rows, in order, are the ids of one index."""

    segments: list[Part]
    index: Part | None  # None: few enough entries to scan
    description: str
    entries: int
    trained_entries: int
    frozen: bool = False  # it has no keys, so no other index can be made for it
    apart: bool = False  # one of several that a build made, and never merged with another

    @property
    def parts(self) -> list[Part]:
        return [*self.segments, self.index] if self.index else self.segments

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> ShardRecord:
        segments = [Part(**part) for part in values["segments"]]
        index = values["index"] and Part(**values["index"])
        values = values | {"segments": segments, "index": index}
        return cls(**values)


class Emphasis(NamedTuple):
    """An entry of a corrected term; see emphasis.py."""

    pair: int
    position: int
    replaced_token: int  # past a term's first token, the entry's own


@dataclass
class Manifest:
    identity: Identity
    key_dtype: str
    index_factory: str | None
    rule: dict[str, Any] = field(default_factory=dict)
    rule_state: str = "calibrated"  # or "stale", or "saved" by the user
    imported: bool = False  # some entries came without pairs
    shards: list[ShardRecord] = field(default_factory=list)
    emphasized: list[Emphasis] = field(default_factory=list)
    generation: int = 0
    next_pair: int = 0  # ids are never used twice
    pair_rows: int = 0
    masked_when_indexed: int = 0
    table_sums: list[int] = field(default_factory=list)

    @property
    def parts(self) -> list[Part]:
        return [part for shard in self.shards for part in shard.parts]

    def to_json(self) -> str:
        return json.dumps(self, default=vars)  # `asdict` would copy each number of the rule

    @classmethod
    def from_json(cls, text: str) -> Manifest:
        values = json.loads(text)
        values["identity"] = Identity(**values["identity"])
        values["shards"] = list(map(ShardRecord.from_dict, values["shards"]))
        values["emphasized"] = [Emphasis(*each) for each in values.get("emphasized", ())]
        return cls(**values)
