"""An explanation as tables. Users' text goes in as `Text`, so it is never read as markup."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from knnmt.cli.arguments import printable

if TYPE_CHECKING:
    from knnmt.explain import Explanation, Neighbor, SentenceEvidence, TokenEvidence

Cited = dict[tuple[str | None, ...], int]  # source, target and note -> the number shown

_END = "(end)"
_LONGEST_CITED = 200
_NUMBERS_WIDTH = 28  # the four columns of figures, and the margins
_NOTABLE_WEIGHT = 0.05  # below it, what the neighbours preferred made no difference
_NO_BREAK_SPACES = str.maketrans("\u00a0\u202f", "  ")


def show(explanation: Explanation, console: Console) -> None:
    heading = _grid("bold")
    heading.add_row("Source", Text(_plain(explanation.source)))
    heading.add_row("Translation", Text(_plain(explanation.translation)))
    if explanation.reused:
        heading.add_row("", "(a stored translation, reused whole and only scored below)")
    console.print(heading)
    cited: Cited = {}
    for sentence in explanation.sentences:
        if sentence.source != explanation.source:
            console.print(Text(f"\nThe model saw: {_plain(sentence.source)}"))
        console.print(_token_table(sentence, cited, console.width))
    if cited:
        console.print(_cited_table(cited))
        console.line()


def _plain(text: str) -> str:
    return printable(text.translate(_NO_BREAK_SPACES))


def _piece(text: str) -> str:
    return _plain(text).replace(" ", "·")


def _grid(label_style: str) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", style=label_style, no_wrap=True)
    table.add_column(overflow="fold")
    return table


def _token_table(sentence: SentenceEvidence, cited: Cited, width: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("token", no_wrap=True)
    for heading in ("model", "kNN", "λ", "mixed"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("from the store", overflow="fold")
    labels = [_piece(token.text) or "(special)" for token in sentence.tokens[:-1]] + [_END]
    room = width - _NUMBERS_WIDTH - max(map(len, labels))
    for label, token in zip(labels, sentence.tokens, strict=True):
        shares = token.model_probability, token.knn_probability, token.knn_weight, token.probability
        evidence = Text("\n").join(_evidence(token, cited, room))
        table.add_row(Text(label), *(f"{share:.2f}" for share in shares), evidence)
    return table


def _evidence(token: TokenEvidence, cited: Cited, room: int) -> list[Text]:
    lines = []
    for neighbor in token.neighbors:
        if neighbor.target is None:
            lines.append(Text(f"an entry without text, at distance {neighbor.distance:.0f}", "dim"))
            continue
        note = ", ".join(filter(None, [neighbor.origin, "synthetic" if neighbor.synthetic else ""]))
        pair = neighbor.source, neighbor.target, note
        label = f"#{cited.setdefault(pair, len(cited) + 1)} "
        lines.append(Text.assemble((label, "dim"), _marked(neighbor, room - len(label))))
    if token.knn_preferred is not None and token.knn_weight >= _NOTABLE_WEIGHT:
        lines.append(Text(f"the store preferred {_piece(token.knn_preferred) or _END}", "dim"))
    return lines


def _marked(neighbor: Neighbor, room: int) -> Text:
    """As much around the token as fits. The brackets keep the mark where colour is lost."""
    text, start, end = neighbor.target or "", neighbor.start or 0, neighbor.end or 0
    before, token, after = _plain(text[:start]), f"[{_plain(text[start:end])}]", _plain(text[end:])
    room = max(room - len(token), 16)
    before = _cut(before[::-1], max(room // 2, room - len(after)))[::-1]
    return Text.assemble(before, (token, "bold green"), _cut(after, room - len(before)))


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _cited_table(cited: Cited) -> Table:
    table = _grid("dim")
    for (source, target, note), number in cited.items():
        sides = [_plain(_cut(side or "", _LONGEST_CITED)) for side in (source, target)]
        where = f"  ({_plain(note)})" if note else ""
        table.add_row(f"#{number}", Text.assemble("\n".join(sides), (where, "dim")))
    return table
