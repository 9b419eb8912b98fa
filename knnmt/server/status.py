"""What the server says of itself."""

from typing import Literal

from fastapi import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from knnmt.server.access import Right
from knnmt.server.endpoints import Body, Call, Endpoint
from knnmt.server.libretranslate import Lenient


class Health(BaseModel):
    status: Literal["ok"]


class Rights(BaseModel):
    translate: bool
    read: bool
    edit: bool
    has_keys: bool = Field(description="Whether the server was given any key.")
    store: str | None = Field(description="The store that is searched and edited, for a reader.")


async def health(call: Call, body: Lenient) -> Health:
    """Answers once the model is loaded, however long the queue."""
    return Health(status="ok")


async def rights(call: Call, body: Body) -> Rights:
    """What this client may do."""
    settings, store, right = call.service.settings, call.service.translator.store, call.access.right
    may_read = right >= Right.READ and store is not None
    return Rights(
        translate=right >= Right.TRANSLATE,
        read=may_read,
        edit=may_read and right >= Right.EDIT,
        has_keys=bool(settings.api_key or settings.admin_key),
        store=str(store.path) if store and may_read else None,
    )


async def metrics(call: Call, body: Lenient) -> Response:
    """Metrics in Prometheus's text format."""
    text = generate_latest(call.service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


ENDPOINTS = [
    Endpoint("GET", "/health", Right.NONE, health),
    Endpoint("GET", "/rights", Right.NONE, rights),
    Endpoint("GET", "/metrics", Right.TRANSLATE, metrics),
]
