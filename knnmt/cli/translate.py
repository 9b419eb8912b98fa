"""`knnmt translate`."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnmt.cli import arguments as shared
from knnmt.cli import pivot
from knnmt.cli.options import with_options
from knnmt.cli.progress import progress_bar
from knnmt.errors import InputError

if TYPE_CHECKING:
    from knnmt.distributed import ClusterTranslator
    from knnmt.pivot import Pivot
    from knnmt.translator import Translator

    AnyTranslator = Translator | Pivot | ClusterTranslator

Stores = Annotated[
    list[Path] | None,
    typer.Option("--store", help="A store's folder. Repeat it to use several; the first leads."),
]
MemoryFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--memory",
        help="A file of past translations, built into a store once, in your cache. "
        "Repeat it for several files, or for two aligned ones.",
    ),
]


def open_translator(
    model: str | None,
    stores: list[Path] | None,
    memory: list[Path] | None,
    held_by: str | None = None,
    **settings: Any,
) -> Translator:
    from knnmt.store import Datastore
    from knnmt.translator import Translator

    opened = [Datastore(path, ray=held_by) for path in stores or ()]
    translator = Translator(model, store=opened, **settings)
    if memory:
        from knnmt.corpus import ReadReport
        from knnmt.store.memory_cache import cached_store

        report = ReadReport()
        with progress_bar() as progress:
            translator.attach(cached_store(memory, translator.engine, report, progress))
        if report.pairs or report.skipped:
            shared.tell(str(report))
    return translator


@with_options()
def translate(
    file: Annotated[
        str, typer.Argument(help="Text with a segment on each line, or a PO or XLIFF file.")
    ] = "-",
    output: Annotated[
        str, typer.Option("--output", "-o", help="Where to write. Default: standard output.")
    ] = "-",
    stores: Stores = None,
    memory: MemoryFiles = None,
    model: shared.ModelName = None,
    source: shared.Source = None,
    target: shared.Target = None,
    via: pivot.Via = None,
    second_model: pivot.SecondModel = None,
    second_stores: pivot.SecondStores = None,
    second_memory: pivot.SecondMemory = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
    ray: shared.Ray = None,
    *,
    options: dict[str, Any],
) -> None:
    """Translate a file or standard input, one line out for each line in.

    With --nbest above 1, each output line is: line number, score, translation, with tabs between.
    """
    from knnmt import corpus
    from knnmt.options import Options

    Options(**options)  # a mistake is reported before the model loads
    settings: dict[str, Any] = {"device": device, "precision": precision, "threads": threads}
    settings |= {"source": source, "target": target}
    legs = pivot.Leg(model, stores, memory), pivot.Leg(second_model, second_stores, second_memory)
    translator: AnyTranslator
    if ray is None:
        translator = pivot.open_legs(open_translator, *legs, via=via, **settings)
    elif memory:
        raise InputError("--memory is built in this machine's cache. With --ray, give a --store.")
    elif via is not None or any(legs[1]):
        raise InputError("--ray translates one leg. Pipe its output into a second command.")
    else:
        from knnmt.distributed import ClusterTranslator

        translator = ClusterTranslator(model, ray=ray, store=stores, **settings)
    with translator:
        if file != "-" and corpus.is_document(file):

            def fill(texts: list[str], contexts: list[str | None]) -> list[str]:
                return translator.translate(texts, contexts=contexts, **options)

            languages = translator.source, translator.target
            shared.tell(str(corpus.fill_document(file, output, *languages, fill)))
            return
        with nullcontext(sys.stdout.buffer) if output == "-" else corpus.writing(output) as stream:
            for line in _translated_lines(translator, corpus.read_lines(file), options):
                stream.write(f"{line}\n".encode())
                if output == "-":
                    stream.flush()


def _translated_lines(
    translator: AnyTranslator, lines: Iterator[str], options: dict[str, Any]
) -> Iterator[str]:
    from knnmt.arrivals import Arrivals

    for number, translation in enumerate(translator.results(Arrivals(lines), **options), 1):
        # A stored translation may hold a line break that its source lacks.
        texts = [text.replace("\r", " ").replace("\n", " ") for text in translation.texts]
        if options.get("nbest", 1) == 1:
            yield texts[0]
        else:
            for score, text in zip(translation.scores, texts, strict=True):
                yield f"{number}\t{score:.4f}\t{text}"
