"""One past translation."""

from datetime import datetime
from typing import NamedTuple


class Pair(NamedTuple):
    source: str
    target: str
    context: str | None = None  # tells equal sources apart, as gettext's msgctxt does
    date: datetime | None = None  # when it was translated, with a time zone
    origin: str | None = None  # the file or import that it came from
    synthetic: bool = False  # the source is machine-made, so it is never an exact match
