"""`knnmt explain`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnmt.cli import arguments as shared
from knnmt.cli.arguments import printable
from knnmt.cli.options import with_options
from knnmt.cli.translate import MemoryFiles, Stores, open_translator

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from knnmt.explain import Explanation, Neighbor, SentenceEvidence, TokenEvidence

_END = "(end)"
_AROUND = 28  # characters of a stored translation shown on each side of the token
_SOURCE = 200  # and of its source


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

    from knnmt.corpus import read_lines
    from knnmt.options import Options

    Options(**options)  # a mistake is reported before the model loads
    if neighbors is None:
        neighbors = 3 if as_json else 1
    console = Console(markup=False, emoji=False, highlight=False)
    settings = {"source": source, "target": target, "device": device, "precision": precision}
    with open_translator(model, stores, memory, threads=threads, **settings) as translator:
        for line in lines if lines and lines != ["-"] else read_lines("-"):
            (explanation,) = translator.explain([line], neighbors=neighbors, **options)
            if as_json:
                print(_json(explanation), flush=True)
            elif line.strip():
                show(explanation, console)


def _json(explanation: "Explanation") -> str:
    """Readable in any script, with nothing that a terminal or a line reader would act on."""
    text = json.dumps(explanation.to_json(), ensure_ascii=False)
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def show(explanation: "Explanation", console: "Console") -> None:
    from rich.text import Text

    console.print(Text.assemble(("Source       ", "bold"), printable(explanation.source)))
    console.print(Text.assemble(("Translation  ", "bold"), printable(explanation.translation)))
    if explanation.reused:
        console.print("This is a stored translation, reused whole. Its tokens were only scored.")
    cited: dict[tuple[str | None, ...], int] = {}
    for sentence in explanation.sentences:
        if sentence.source != explanation.source:
            console.print(f"\nThe model saw: {printable(sentence.source)}")
        console.print(_token_table(sentence, cited))
    if cited:
        console.print(_source_table(cited))
    console.print()


def _token_table(sentence: "SentenceEvidence", cited: dict[tuple[str | None, ...], int]) -> "Table":
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("token", overflow="fold")
    for heading in ("model", "kNN", "λ", "mixed"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("from the store", overflow="fold")
    for place, token in enumerate(sentence.tokens, 1):
        special = _END if place == len(sentence.tokens) else "(start)"
        shares = token.model_probability, token.knn_probability, token.knn_weight, token.probability
        table.add_row(
            Text(_piece(token.text) or special),
            *(f"{share:.2f}" for share in shares),
            Text("\n").join(_evidence(token, cited)),
        )
    return table


def _piece(text: str) -> str:
    return printable(text).replace(" ", "·")


def _evidence(token: "TokenEvidence", cited: dict[tuple[str | None, ...], int]) -> "list[Text]":
    from rich.text import Text

    lines = []
    for neighbor in token.neighbors:
        if neighbor.target is None:
            lines.append(Text(f"an entry without text, at {neighbor.distance:.0f}", "dim"))
            continue
        pair = neighbor.source, neighbor.target, neighbor.origin
        number = cited.setdefault(pair, len(cited) + 1)
        lines.append(Text.assemble((f"#{number} ", "dim"), _marked(neighbor)))
    if token.knn_preferred is not None:
        lines.append(Text(f"(the store preferred {_piece(token.knn_preferred) or _END})", "dim"))
    return lines


def _marked(neighbor: "Neighbor") -> "Text":
    """The brackets keep the mark where colour is lost, as in a pipe."""
    from rich.text import Text

    text, start, end = neighbor.target or "", neighbor.start or 0, neighbor.end or 0
    before = text[:start] if start <= _AROUND else "…" + text[start - _AROUND + 1 : start]
    token = f"[{printable(text[start:end])}]"
    after = _cut(text[end:], _AROUND)
    return Text.assemble(printable(before), (token, "bold green"), printable(after))


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _source_table(cited: dict[tuple[str | None, ...], int]) -> "Table":
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for (source, target, origin), number in cited.items():
        sides = [printable(_cut(side or "", _SOURCE)) for side in (source, target)]
        where = f"  ({printable(origin)})" if origin else ""
        table.add_row(f"#{number}", Text.assemble("\n".join(sides), (where, "dim")))
    return table
