"""`knnmt serve`."""

from typing import Annotated

import typer

from knnmt.cli import arguments as shared
from knnmt.cli.translate import MemoryFiles, Stores, open_translator
from knnmt.errors import KnnmtError
from knnmt.server.heap import return_freed_memory
from knnmt.server.settings import Settings


def serve(
    stores: Stores = None,
    memory: MemoryFiles = None,
    model: shared.ModelName = None,
    source: shared.Source = None,
    target: shared.Target = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs an API key.")
    ] = Settings.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port. 0 takes any that is free.")
    ] = Settings.port,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="KNNMT_API_KEY", help="The key that clients need to translate."),
    ] = None,
    admin_key: Annotated[
        str | None,
        typer.Option(envvar="KNNMT_ADMIN_KEY", help="The key that reads and changes the memory."),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Refuse every change to the memory.")
    ] = False,
    origins: Annotated[
        list[str] | None,
        typer.Option("--allow-origin", help="Another site whose pages may translate. Repeatable."),
    ] = None,
    max_body: Annotated[
        int, typer.Option(min=1, help="The largest request, in bytes. Past it: 413.")
    ] = Settings.max_body,
    max_queue: Annotated[
        int, typer.Option(min=1, max=4096, help="The most requests under way. Past it: 429.")
    ] = Settings.max_queue,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Ray cluster whose actors hold the stores' shards."),
    ] = None,
) -> None:
    """Serve LibreTranslate's API, endpoints for the memory, and a page that shows it at work."""
    read_only = read_only or not stores  # the cache of a --memory file takes no edit
    settings = Settings(
        host, port, api_key, admin_key, read_only, tuple(origins or ()), max_body, max_queue
    )
    try:
        from knnmt.server.listening import bind, run
    except ModuleNotFoundError as error:
        raise KnnmtError(
            f"The server needs {error.name}. Install its extra: pip install 'knnmt[server]'."
        ) from error

    return_freed_memory()
    loading = {"source": source, "target": target, "device": device, "precision": precision}
    with (
        bind(settings) as listener,
        open_translator(
            model, stores, memory, held_by=ray, threads=threads, **loading
        ) as translator,
    ):
        run(listener, translator, settings, shared.tell)
