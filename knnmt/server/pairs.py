"""Searching, adding and removing the memory's pairs."""

from datetime import UTC, datetime
from itertools import islice

from pydantic import BaseModel, ConfigDict, Field, field_validator

from knnmt.errors import InputError
from knnmt.pair import Pair
from knnmt.server.access import Right
from knnmt.server.endpoints import Body, Call, Endpoint
from knnmt.store.edits import AddReport

ORIGIN = "server"  # of a pair that names none


class NewPair(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str
    target: str
    context: str | None = Field(None, description="Tells equal sources apart.")
    date: datetime | None = Field(None, description="When it was translated. Default: now.")
    origin: str | None = Field(ORIGIN, description="A name to remove it by, with others.")
    synthetic: bool = Field(False, description="The source is machine-made.")

    @field_validator("date")
    @classmethod
    def _in_utc(cls, date: datetime | None) -> datetime | None:
        try:
            return date and date.replace(tzinfo=date.tzinfo or UTC).astimezone(UTC)
        except OverflowError as error:
            raise ValueError("the date is out of range") from error


class PairToRemove(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str
    target: str
    context: str | None = Field(None, description="Default: in every context.")


class StoredPair(BaseModel):
    source: str
    target: str
    context: str | None
    date: datetime | None
    origin: str | None
    synthetic: bool


class FindBody(Body):
    q: str = Field("", description="Text that either side holds, in any letter case.")
    limit: int = Field(50, ge=1, le=1000)
    offset: int = Field(0, ge=0, le=2**31)


class AddBody(Body):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"pairs": [{"source": "Save all.", "target": "Alles speichern."}]}]
        }
    )

    pairs: list[NewPair]
    correction: bool = Field(True, description="Replace other translations of the same sources.")


class RemoveBody(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"sources": ["Save all."], "dry_run": True}]}
    )

    pairs: list[PairToRemove] = Field([])
    sources: list[str] = Field([], description="Remove every translation of these.")
    origin: str | None = Field(None, description="Remove all that came from here.")
    dry_run: bool = Field(False, description="Only report what would go.")


class Found(BaseModel):
    pairs: list[StoredPair]
    more: bool


class Removed(BaseModel):
    removed: int
    pairs: list[StoredPair]


def _stored(pairs: list[Pair]) -> list[StoredPair]:
    return [StoredPair(**pair._asdict()) for pair in pairs]


def search_pairs(call: Call, body: FindBody) -> Found:
    """The pairs that hold a text, newest first."""
    matches = call.service.store.search(body.q)
    pairs = list(islice(matches, body.offset, body.offset + body.limit + 1))
    return Found(pairs=_stored(pairs[: body.limit]), more=len(pairs) > body.limit)


def add_pairs(call: Call, body: AddBody) -> AddReport:
    """Adds all of the pairs or none. By the answer they are on the disk and in use."""
    pairs = [Pair(**dict(pair)) for pair in body.pairs]
    report = call.service.store.add(pairs, correction=body.correction)
    call.service.metrics.added.inc(report.added)
    return report


def remove_pairs(call: Call, body: RemoveBody) -> Removed:
    """Removes pairs and lists them. Removing a correction brings back what it replaced."""
    items: list[str | Pair] = [*body.sources, *(Pair(**dict(pair)) for pair in body.pairs)]
    if not items and body.origin is None:
        raise InputError("Give pairs, sources or an origin to remove.")
    pairs = call.service.store.remove(items, origin=body.origin, dry_run=body.dry_run)
    call.service.metrics.removed.inc(0 if body.dry_run else len(pairs))
    return Removed(removed=len(pairs), pairs=_stored(pairs))


ENDPOINTS = [
    Endpoint("GET", "/pairs", Right.READ, search_pairs),
    Endpoint("POST", "/pairs", Right.EDIT, add_pairs),
    Endpoint("POST", "/pairs/remove", Right.EDIT, remove_pairs),
]
