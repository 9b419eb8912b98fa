"""Pairs as named fields: the columns of a table or the keys of a JSON object."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache

from knnmt.languages import choose, language_tag
from knnmt.pair import Pair

DETAILS = ("context", "date", "origin", "synthetic")

_NAMES = {
    "source": ("source", "src", "sourcetext", "original", "msgid"),
    "target": ("target", "tgt", "trg", "targettext", "translation", "msgstr"),
    "context": ("context", "msgctxt"),
    "date": ("date",),
    "origin": ("origin",),
    "synthetic": ("synthetic",),
    "fuzzy": ("fuzzy",),
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names}
_YES, _NO = {"true", "yes", "y", "1", "x"}, {"false", "no", "n", "0", ""}


def label_languages(labels: Sequence[str], source: str, target: str) -> dict[str, int]:
    """The languages that the labels name, as "de", "German" or "text_de" do, with their places."""
    found: dict[str, int] = {}
    for place, label in enumerate(labels):
        bare = re.sub(r"(?i)^(text|source|target)[ _](?=\w)|[ _]text$", "", label.strip())
        if bare.lower() not in _FIELDS and (tag := language_tag(bare, (source, target))):
            found.setdefault(tag, place)
    return found


@lru_cache(maxsize=256)
def find_fields(labels: tuple[str, ...], source: str, target: str) -> dict[str, int] | None:
    """Where each field lies, or None unless the labels name both a source and a target."""
    places: dict[str, int] = {}
    for place, label in enumerate(labels):
        if field := _FIELDS.get(re.sub(r"[\s_-]", "", label.lower())):
            places.setdefault(field, place)
    languages = label_languages(labels, source, target)
    first, second = choose(source, target, tuple(languages))
    if first and second:
        return places | {"source": languages[first], "target": languages[second]}
    # One language beside one role, as in "source, de". With both roles, "id" is no language.
    if first and "source" not in places:
        places["source"] = languages[first]
    elif second and "target" not in places:
        places["target"] = languages[second]
    return places if {"source", "target"} <= places.keys() else None


def to_pair(record: Mapping[str, str]) -> Pair | str:
    """Raises ValueError, in words for the user, for a date or a flag that cannot be read."""
    if _flag(record, "fuzzy"):
        return "fuzzy"
    return Pair(
        record["source"],
        record["target"],
        record.get("context") or None,
        _date(record["date"]) if record.get("date") else None,
        record.get("origin") or None,
        _flag(record, "synthetic"),
    )


def to_cells(pair: Pair) -> list[str]:
    """The source, the target and `DETAILS`, as `to_pair` reads them."""
    date = zoned(pair.date).isoformat() if pair.date else ""
    synthetic = "true" if pair.synthetic else ""
    return [pair.source, pair.target, pair.context or "", date, pair.origin or "", synthetic]


def zoned(date: datetime) -> datetime:
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def iso_date(text: str | None) -> datetime | None:
    """An ISO 8601 date in any of its spellings, UTC unless it says otherwise; or None."""
    try:
        return zoned(datetime.fromisoformat((text or "").strip()))
    except ValueError:
        return None


def _date(text: str) -> datetime:
    if date := iso_date(text):
        return date
    from dateutil import parser

    day_first = (False, True)  # 03/04/2025 could be either
    if re.match(r"\d{4}", text):
        day_first = (False, False)
    elif re.match(r"\d+\.", text):
        day_first = (True, True)
    # Two defaults, so that a date without its day, month or year is not made whole.
    defaults = (datetime(2000, 1, 1), datetime(2004, 3, 2))
    try:
        one, other = (
            parser.parse(text, default=default, dayfirst=first)
            for default, first in zip(defaults, day_first, strict=True)
        )
        if one == other:
            return zoned(one)
    except ValueError, OverflowError:
        pass
    raise ValueError(f"the date {text!r} is unclear. Write dates as 2025-12-31.")


def _flag(record: Mapping[str, str], field: str) -> bool:
    value = record.get(field, "").lower()
    if value not in _YES and value not in _NO:
        raise ValueError(f"expected true or false for {field}, got {record[field]!r}.")
    return value in _YES
