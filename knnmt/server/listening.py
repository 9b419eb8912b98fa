"""The socket, and running until told to stop."""

import logging
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from ipaddress import ip_address

import uvicorn

from knnmt.errors import InputError
from knnmt.server.app import create_app
from knnmt.server.service import Service
from knnmt.server.settings import Settings
from knnmt.translator import Translator

_IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close it


def bind(settings: Settings) -> socket.socket:
    """Takes the port, without listening yet."""
    host, port = settings.host, settings.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f'--host: cannot find the address of "{host}".') from error
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if not settings.api_key and not ip_address(address[0]).is_loopback:
        raise InputError(
            f"Other machines could reach {host}, so it needs a key. "
            "Set KNNMT_API_KEY or --api-key, or leave --host out."
        )
    listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY by the protocol
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from error
    return listener


def make_server(service: Service) -> uvicorn.Server:
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it quotes the body
    config = uvicorn.Config(
        create_app(service),
        http="h11",  # it limits the size of the headers
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a query string may hold text and keys
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def run(
    listener: socket.socket, translator: Translator, settings: Settings, tell: Callable[[str], None]
) -> None:
    """Returns after SIGTERM, once every accepted request has been answered."""
    service = Service(translator, settings)
    server = make_server(service)
    translator.translate(["Ready."], min_length=0, max_length=2)  # loads what loads on first use
    # uvicorn raises the signal again when it has finished, which would end a store's upkeep.
    signal.signal(signal.SIGTERM, server.handle_exit)
    listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    tell(f"Translating {service.source.name} to {service.target.name} at http://{place}")
    with closing(service.queue):
        server.run([listener])
