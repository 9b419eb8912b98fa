"""`knnmt explain`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnmt.cli import arguments as shared
from knnmt.cli.options import with_options
from knnmt.cli.translate import MemoryFiles, Stores, open_translator

if TYPE_CHECKING:
    from knnmt.explain import Explanation

_BATCH = 128  # lines, if so many have arrived


@with_options(without=["nbest"])
def explain(
    lines: Annotated[
        list[str] | None,
        typer.Argument(help="The text to translate. Default: each line of standard input."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each line.")
    ] = False,
    neighbors: Annotated[
        int | None,
        typer.Option(min=0, help="Stored sentences for each token. Default: 1, or 3 with --json."),
    ] = None,
    stores: Stores = None,
    memory: MemoryFiles = None,
    model: shared.ModelName = None,
    source: shared.Source = None,
    target: shared.Target = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
    *,
    options: dict[str, Any],
) -> None:
    """Show each token's probabilities, and the stored sentences that it came from."""
    from rich.console import Console

    from knnmt.arrivals import Arrivals
    from knnmt.cli.explain_table import show
    from knnmt.corpus import read_lines
    from knnmt.options import Options

    Options(**options)  # a mistake is reported before the model loads
    if neighbors is None:
        neighbors = 3 if as_json else 1
    console = Console()
    settings = {"source": source, "target": target, "device": device, "precision": precision}
    with open_translator(model, stores, memory, threads=threads, **settings) as translator:
        arrivals = Arrivals(lines if lines and lines != ["-"] else read_lines("-"))
        # A sample depends on the line's place in its batch, which must not be left to timing.
        most = 1 if options.get("sampling") else _BATCH
        while batch := arrivals.take(most, wait=True):
            for explanation in translator.explain(batch, neighbors=neighbors, **options):
                if as_json:
                    print(_json(explanation), flush=True)
                elif explanation.source.strip():
                    show(explanation, console)


def _json(explanation: Explanation) -> str:
    """Readable in any script, with nothing that a terminal or a line reader would act on."""
    text = json.dumps(explanation.to_json(), ensure_ascii=False)
    return text if text.isprintable() else "".join(map(_printable, text))


def _printable(character: str) -> str:
    return character if character.isprintable() else json.dumps(character)[1:-1]
