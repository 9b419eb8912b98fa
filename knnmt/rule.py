"""How a store's neighbours are mixed into the model's distribution; see csrc/retrieval/mixing.h."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from knnmt import _core
from knnmt.domain import Domain
from knnmt.models.spec import Floats
from knnmt.options import Options

# The temperature, as a share of `Rule.scale`, when a user fixes the weight alone.
_TEMPERATURE_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Rule:
    """`temperature` and `weight` are fixed, or None to let the network follow the evidence."""

    k: int
    scale: float = 1.0  # a typical distance to the nearest key
    temperature: float | None = None
    weight: float | None = None
    hidden: Floats = field(
        default_factory=lambda: np.zeros((_core.HIDDEN_UNITS, _core.FEATURES + 1), np.float32)
    )
    output: Floats = field(
        default_factory=lambda: np.zeros((2, _core.HIDDEN_UNITS + 1), np.float32)
    )
    # Sentences in `domain` follow the rule `within`, which need not be safe on other text.
    domain: Domain | None = None
    within: Rule | None = None

    @classmethod
    def paper(cls, k: int, temperature: float, weight: float) -> Rule:
        """The fixed rule of Khandelwal et al."""
        return cls(k, temperature=temperature, weight=weight)

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("k", "scale", "temperature", "weight")}
        if self.domain and self.within:
            domain = {each.name: getattr(self.domain, each.name) for each in fields(Domain)}
            values |= {"domain": domain, "within": self.within.to_json()}
        return values | {"hidden": self.hidden.tolist(), "output": self.output.tolist()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Rule:
        arrays: Any = {name: np.array(values[name], np.float32) for name in ("hidden", "output")}
        if values.get("domain"):
            arrays |= {
                "domain": Domain(**values["domain"]),
                "within": cls.from_json(values["within"]),
            }
        return cls(**{**values, **arrays})

    def for_source(self, source: Sequence[int]) -> Rule:
        return self.within if self.within and self.domain and source in self.domain else self

    def fixed(self, options: Options) -> tuple[float, float]:
        """The temperature and weight that it or the options fix; 0 and -1 where neither does."""
        weight = self.weight if options.knn_weight is None else options.knn_weight
        temperature = options.knn_temperature or self.temperature
        if weight is not None and temperature is None:
            temperature = self.scale * _TEMPERATURE_SHARE
        return temperature or 0.0, -1.0 if weight is None else weight

    def native(self, options: Options) -> Any:
        """This rule, with whatever the options fix."""
        k, fixed = options.k or self.k, self.fixed(options)
        return _core.MixingRule(k, self.k, self.scale, *fixed, self.hidden, self.output)
