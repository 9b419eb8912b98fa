"""The arguments that several commands share, and how commands print."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from knnmt.models import Model
    from knnmt.pair import Pair

Store = Annotated[Path, typer.Option("--store", help="The store's folder.", show_default=False)]
ModelName = Annotated[
    str | None, typer.Option("--model", help="A Hugging Face hub name, or a model's folder.")
]
Source = Annotated[str | None, typer.Option("--from", help="The source language, such as en.")]
Target = Annotated[str | None, typer.Option("--to", help="The target language, such as de.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
Precision = Annotated[str, typer.Option(help="auto, int8 (CPU), bfloat16 (GPU) or float32.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. Default: every core.")]
Index = Annotated[
    str | None,
    typer.Option(help="A Faiss factory string. Default: chosen from the store's size."),
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Do the work on this Ray cluster: HOST:PORT or auto. --device and --threads are then "
        "each worker's, which has one thread by default.",
    ),
]
Shards = Annotated[
    int | None,
    typer.Option(min=1, help="With --ray. Default: one shard for every 50 million entries."),
]
Split = Annotated[str, typer.Option(help="The split to read from a fairseq data-bin.")]

PAIR_FILES = "Two aligned text files, or any TSV, CSV, JSON Lines, TMX, XLIFF or PO files."
KEY_DTYPES = "int8, float32, or none to keep only the index's short codes."


def is_data_bin(files: list[Path]) -> bool:
    if len(files) != 1 or not files[0].is_dir():
        return False
    from knnmt.fairseq import data

    return data.is_data_bin(files[0])


def read_input(files: list[Path], model: Model, split: str) -> Iterator[Pair]:
    """The pairs of a command's files, with the count reported once they have all been read."""
    from knnmt.corpus import ReadReport, read_pairs

    report = ReadReport()
    if is_data_bin(files):
        from knnmt.fairseq.data import read_data_bin

        for pair in read_data_bin(files[0], model, split):
            report.pairs += 1
            yield pair
    else:
        yield from read_pairs(list(map(str, files)), model.source, model.target, report)
    tell(str(report))


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """Users' text on one line, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)
