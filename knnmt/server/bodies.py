"""A request's fields, from JSON, a form or the query string."""

import asyncio
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from knnmt.errors import InputError

JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"

_UPLOAD_SECONDS = 60
_DISCARD_SECONDS = 1
_MOST_FORM_FIELDS = 10_000


async def read_fields(request: Request, limit: int) -> dict[str, Any]:
    """A field that a form repeats becomes a list."""
    body = await _read_body(request, limit)
    kind = request.headers.get("content-type", FORM).partition(";")[0].strip().lower()
    try:
        fields = _grouped(_parse_form(request.scope["query_string"]))
        if not body:
            return fields
        if kind == FORM:
            return fields | _grouped(_parse_form(body))
        if kind == MULTIPART:
            return fields | _grouped(await _parse_multipart(request, body))
        if kind != JSON:
            raise HTTPException(415, f"Expected a body of type {JSON}, {FORM} or {MULTIPART}.")
        given = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"Cannot read the request: {error}.") from error
    if not isinstance(given, dict):
        raise InputError("Expected a JSON object.")
    return fields | given


def validate[Fields: BaseModel](model: type[Fields], fields: dict[str, Any]) -> Fields:
    """Clients send null or an empty string for a setting that they leave alone."""
    given = {
        name: value
        for name, value in fields.items()
        if value is not None and (value != "" or name == "q")
    }
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])).removesuffix(".str")  # a union's first branch
        raise InputError(f"{place:.80}: {first['msg']}.") from error


async def _read_body(request: Request, limit: int) -> bytes:
    size, chunks, stream = int(request.headers.get("content-length", 0)), [], request.stream()
    if size <= limit:
        size = 0
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in stream:
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > limit:
                        break
                else:
                    return b"".join(chunks)
        except TimeoutError:
            message = f"The body took over {_UPLOAD_SECONDS} seconds to arrive."
            raise HTTPException(408, message, {"Connection": "close"}) from None
    if "expect" not in request.headers:  # such a client hears nothing until it has sent it all
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                async for _ in stream:
                    pass
    message = f"The body is over {limit:,} bytes. Send it in parts, or raise --max-body."
    raise HTTPException(413, message, {"Connection": "close"})


def _parse_form(text: bytes) -> list[tuple[str, str]]:
    return parse_qsl(
        text.decode(), keep_blank_values=True, errors="strict", max_num_fields=_MOST_FORM_FIELDS
    )


async def _parse_multipart(request: Request, body: bytes) -> list[tuple[str, Any]]:
    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    form = await Request(request.scope, replay).form(
        max_files=0, max_fields=_MOST_FORM_FIELDS, max_part_size=len(body)
    )
    return form.multi_items()


def _grouped(items: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for name, value in items:
        values.setdefault(name, []).append(value)
    return {name: each if len(each) > 1 else each[0] for name, each in values.items()}
