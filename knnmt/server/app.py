"""The application: its routes, and what happens around every request."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from knnmt import __version__
from knnmt.errors import InputError, StoreError
from knnmt.server import explaining, libretranslate, pairs, status
from knnmt.server.metrics import Metrics
from knnmt.server.service import Service

_ENDPOINTS = {
    "LibreTranslate": libretranslate.ENDPOINTS,
    "Memory": explaining.ENDPOINTS + pairs.ENDPOINTS,
    "Server": status.ENDPOINTS,
}
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_POLICY = "default-src 'self'{}; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_DROPPED = 499  # nginx's status for a client that left; only the metrics see it
_log = logging.getLogger("knnmt")


def create_app(service: Service) -> FastAPI:
    # FastAPI's own /docs would run a CDN's script with this origin's rights.
    app = FastAPIOffline(
        title="knnmt",
        version=__version__,
        description=f"Translates {service.source.name} to {service.target.name}.",
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "logs": False},  # they would carry query strings
        exception_handlers={HTTPException: _on_http_error},
    )
    app.state.schemas = {}
    for tag, endpoints in _ENDPOINTS.items():
        for endpoint in endpoints:
            endpoint.mount(app, service, tag)
    for path, (name, kind) in _PAGE.items():
        app.add_api_route(path, _page_file(name, kind), include_in_schema=False)
    components = app.openapi()["components"]  # FastAPI keeps this description
    components["schemas"] |= app.state.schemas
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

    app.add_middleware(_Envelope, service.metrics)
    if origins := service.settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization"],
        )
    return app


def _page_file(name: str, kind: str) -> Callable[[], Awaitable[Response]]:
    content = (files("knnmt.server") / "page" / name).read_bytes()

    async def respond() -> Response:
        return Response(content, media_type=kind)

    return respond


async def _on_http_error(request: Request, error: Any) -> Response:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def _answer_to(error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_DROPPED)
    if isinstance(error, InputError):
        return JSONResponse({"error": str(error)}, 400)
    if isinstance(error, StoreError):
        _log.error("%s", error)
        return JSONResponse({"error": "The store cannot be used. The server's log says why."}, 503)
    # Not the message, which may quote a user's text.
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return JSONResponse({"error": "The server failed. Its log says where."}, 500)


class _Envelope:
    """Words errors, adds the headers that bind a browser, and counts."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.perf_counter()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.seconds.labels(route).observe(time.perf_counter() - start)
                policy = _POLICY.format(" 'unsafe-inline'" if route == "/docs" else "").encode()
                added = [*_HEADERS, (b"content-security-policy", policy)]
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            return await self._app(scope, receive, send_with_headers)
        except Exception as error:
            answer = _answer_to(error)
        return await answer(scope, receive, send_with_headers)
