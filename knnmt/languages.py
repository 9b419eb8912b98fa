"""Language tags as files spell them: en, EN, en-US, en_GB, eng, English."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

_LONGEST_LABEL = 80


class _Tag(NamedTuple):
    language: str
    script: str | None
    region: str | None


@lru_cache(maxsize=1024)
def _parse(tag: str) -> _Tag:
    from babel.core import get_global

    language, *rest = re.split("[-_@.]", tag.strip().lower())
    language = get_global("language_aliases").get(language, language).partition("_")[0]
    rest = ["latn" if part == "latin" else part for part in rest]  # gettext's sr@latin
    script = next((part for part in rest if re.fullmatch("[a-z]{4}", part)), None)
    region = next((part for part in rest if re.fullmatch(r"[a-z]{2}|\d{3}", part)), None)
    return _Tag(language, script, region)


def _usual(tag: _Tag) -> _Tag:
    """The tag with the script and region that go without saying: zh-TW is zh-Hant-TW."""
    from babel.core import get_global

    likely = get_global("likely_subtags")
    full = likely.get(f"{tag.language}_{(tag.region or '').upper()}") or likely.get(tag.language)
    usual = _parse(full or tag.language)
    return _Tag(tag.language, tag.script or usual.script, tag.region or usual.region)


@lru_cache(maxsize=1024)
def closeness(wanted: str, found: str) -> int:
    """0 if text tagged `found` cannot serve as `wanted`; otherwise the higher, the better.

    A bare language takes any of its variants. A region or a script refuses every other one.
    """
    if wanted.lower() == found.lower():
        return 5
    asked, given = _parse(wanted), _parse(found)
    if asked == given:
        return 5
    if asked.language != given.language:
        return 0
    if asked.region and given.region and asked.region != given.region:
        return 0
    same_script = _usual(asked).script == _usual(given).script
    if not same_script:
        return 0 if asked.script or asked.region else 1
    return 4 if _usual(asked) == _usual(given) else 3 if given.region is None else 2


def closest(wanted: str, tags: Iterable[str]) -> str | None:
    """The first of the tags that serve best as `wanted`, if any does."""
    best = max(tags, key=lambda tag: closeness(wanted, tag), default=None)
    return best if best is not None and closeness(wanted, best) else None


@lru_cache(maxsize=1024)
def choose(source: str, target: str, tags: tuple[str, ...]) -> tuple[str | None, str | None]:
    """The tags to read as source and as target; never the same one, as for en to en-GB."""
    first, second = closest(source, tags), closest(target, tags)
    if first is None or first != second:
        return first, second
    others = [tag for tag in tags if tag != first]
    if closeness(source, first) >= closeness(target, first):
        return first, closest(target, others)
    return closest(source, others), second


def direction(source: str, target: str, first: str | None, second: str | None) -> int:
    """1 if a file from `first` to `second` serves as it is, -1 if it serves reversed, else 0.

    A language that the file leaves unstated is taken to be the one asked for.
    """

    def fit(wanted: str, stated: str | None) -> int:
        return closeness(wanted, stated) if stated else 1

    forward = fit(source, first) * fit(target, second)
    backward = fit(target, first) * fit(source, second) if first and second else 0
    return 0 if not forward and not backward else 1 if forward >= backward else -1


@cache
def _english_names() -> dict[str, str]:
    from babel import Locale

    return dict(Locale("en").languages)


def language_tag(label: str, readers: Iterable[str] = ()) -> str | None:
    """The tag that a label stands for: "de-DE", "German (Germany)", or "Deutsch" to a reader of de.

    None if the label is no language.
    """
    from babel import Locale, localedata

    label = label.strip()
    if len(label) > _LONGEST_LABEL:
        return None
    if bracketed := re.fullmatch(r"(.+?)\s*[(\[](.+)[)\]]", label):
        inner = language_tag(bracketed[2], readers)
        outer = language_tag(bracketed[1], readers)
        return inner if inner and (not outer or closeness(outer, inner)) else outer
    is_tag = re.fullmatch(r"[A-Za-z]{2,3}([-_@][A-Za-z0-9]{2,8})*", label)
    if is_tag and _parse(label).language in _english_names():
        return label
    for reader in ("en", *(_parse(tag).language for tag in readers)):
        if localedata.exists(reader):
            for tag, name in Locale(reader).languages.items():
                if name.casefold() == label.casefold():
                    return str(tag)
    return None
