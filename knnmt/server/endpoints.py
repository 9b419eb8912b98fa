"""Turns a plain function into an endpoint: read, authorise, validate, queue, answer."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from inspect import getdoc, iscoroutinefunction
from typing import Any, NamedTuple, get_type_hints

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_json

from knnmt.options import Options, value_type
from knnmt.server.access import Access, Right
from knnmt.server.bodies import FORM, JSON, MULTIPART, read_fields, validate
from knnmt.server.service import Service
from knnmt.server.work import Ticket

# Far above real use. Options' own limits would let one request take all of the machine's memory.
_CEILINGS = {"beam": 32, "nbest": 32, "k": 256, "min_length": 512, "max_length": 512}
_LARGEST_NUMBER = 1e6


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    api_key: str | None = Field(None, description="The API or admin key, if not a Bearer token.")


def _option_fields() -> dict[str, Any]:
    made = {}
    for option in fields(Options):
        kind, about = option.type, option.metadata
        bounds: dict[str, Any] = {}
        if kind is not bool:
            largest = _LARGEST_NUMBER if value_type(option) is float else about["high"]
            high = min(about["high"], _CEILINGS.get(option.name, largest))
            bounds = {"ge": max(about["low"], -largest), "le": high}
        made[option.name] = kind, Field(option.default, description=about["help"], **bounds)
    return made


_OPTION_FIELDS = _option_fields()
_BodyWithOptions: Any = create_model("BodyWithOptions", __base__=Body, **_OPTION_FIELDS)


class SearchBody(_BodyWithOptions):
    context: str | None = Field(None, description="Chooses among a source's stored translations.")

    def given_options(self, access: Access) -> dict[str, Any]:
        if self.knn_weight:  # at a fixed weight the memory recites its text, whatever the source
            access.require(Right.READ)
        return {name: getattr(self, name) for name in self.model_fields_set & _OPTION_FIELDS.keys()}


class Error(BaseModel):
    error: str


class Call(NamedTuple):
    service: Service
    access: Access
    ticket: Ticket


@dataclass(frozen=True)
class Endpoint:
    """`function(call, body)` runs in the queue, or at once if it is a coroutine."""

    method: str
    path: str
    right: Right
    function: Callable[..., Any]
    takes_forms: bool = False

    def mount(self, app: FastAPI, service: Service, tag: str) -> None:
        hints = get_type_hints(self.function)
        model, is_quick = hints["body"], iscoroutinefunction(self.function)

        async def respond(request: Request) -> Response:
            given = await read_fields(request, service.settings.max_body)
            access = Access(service.settings, request.headers, given.get("api_key"))
            access.require(self.right)
            body = validate(model, given)

            def work(ticket: Ticket) -> Any:
                return self.function(Call(service, access, ticket), body)

            reply = await (work(Ticket()) if is_quick else service.queue.run(request, work))
            if isinstance(reply, Response):
                return reply
            return Response(to_json(reply), media_type=JSON)

        is_json = hints["return"] is not Response
        app.add_api_route(
            self.path,
            respond,
            methods=[self.method],
            name=self.function.__name__,
            operation_id=self.function.__name__,
            description=getdoc(self.function),
            tags=[tag],
            response_model=hints["return"] if is_json else None,
            responses={"4XX": {"model": Error}, "5XX": {"model": Error}},
            openapi_extra=self._describe(model, app.state.schemas),
            **({} if is_json else {"response_class": _Text}),  # type: ignore[arg-type]
        )

    def _describe(self, model: type[Body], schemas: dict[str, Any]) -> dict[str, Any]:
        """The request's part of the OpenAPI description; `schemas` gets what that refers to."""
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs", {})
        properties = schema["properties"]
        # Inherited fields go last.
        names = sorted(properties, key=lambda name: name in _BodyWithOptions.model_fields)
        described: dict[str, Any] = {"security": [{}, {"key": []}] if self.right else []}
        if self.method == "GET":
            described["parameters"] = [
                {"name": name, "in": "query", "schema": properties[name]} for name in names[:-1]
            ]
        else:
            schema["properties"] = {name: properties[name] for name in names}
            kinds = [JSON, FORM, MULTIPART] if self.takes_forms else [JSON]
            content = {kind: {"schema": schema} for kind in kinds}
            described["requestBody"] = {"required": True, "content": content}
        return described


class _Text(Response):
    media_type = "text/plain"
