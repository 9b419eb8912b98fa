"""What Trados adds to XLIFF and TMX: a confirmation level, an origin and a lock for a segment."""

from datetime import UTC, datetime

from knnmt.corpus.xml import Element

CONFIRMED = frozenset({"Translated", "ApprovedTranslation", "ApprovedSignOff"})

_SDL = "{http://sdl.com/FileTypes/SdlXliff/1.0}"


def is_machine(origin: str | None) -> bool:
    return (origin or "").lower() in ("mt", "nmt", "amt")


def definitions(unit: Element) -> dict[str, Element]:
    """Each <sdl:seg> of a unit, by its segment's `mid`, which spells the id "5 a" as 5_x0020_a."""
    found = unit.iterfind(f"{_SDL}seg-defs/{_SDL}seg")
    return {definition.get("id", "").replace(" ", "_x0020_"): definition for definition in found}


def doubt(definition: Element) -> str | None:
    if definition.get("conf") in CONFIRMED:
        return None
    return "machine-translated" if is_machine(definition.get("origin")) else "unconfirmed"


def date(definition: Element) -> datetime | None:
    text = definition.findtext(f"{_SDL}value[@key='modified_on']", "")
    try:
        return datetime.strptime(text, "%m/%d/%Y %H:%M:%S").replace(tzinfo=UTC)
    except ValueError:
        return None


def mark_for_review(definition: Element) -> None:
    for stale in ("percent", "text-match", "struct-match"):
        definition.attrib.pop(stale, None)
    definition.attrib.update({"conf": "Draft", "origin": "mt", "origin-system": "knnmt"})
