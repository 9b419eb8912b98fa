"""`knnmt import`."""

from pathlib import Path
from typing import Annotated

import typer

from knnmt.cli import arguments as shared
from knnmt.cli.progress import progress_bar
from knnmt.errors import InputError

_RULE = "With all of --k, --knn-temperature and --knn-weight, the store keeps that fixed rule."


def import_store(
    origin: Annotated[
        Path,
        typer.Argument(help="The other store: its folder, one of its files, or their prefix."),
    ],
    store: shared.Store,
    model: shared.ModelName = None,
    source: shared.Source = None,
    target: shared.Target = None,
    faiss_index: Annotated[
        Path | None, typer.Option(help="The other store's index, where its keys were deleted.")
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(
            help="The decoder state that the keys are: ffn_input, layer_output or final. "
            "Default: read off the keys."
        ),
    ] = None,
    key_dtype: Annotated[str, typer.Option(help=shared.KEY_DTYPES)] = "int8",
    index: shared.Index = None,
    k: Annotated[int | None, typer.Option("--k", help=_RULE)] = None,
    knn_temperature: Annotated[float | None, typer.Option(help="See --k.")] = None,
    knn_weight: Annotated[float | None, typer.Option(help="See --k.")] = None,
    threads: shared.Threads = None,
) -> None:
    """Import a store of the paper's code (urvashik/knnmt), knn-box or knn-transformers."""
    from knnmt.models import load_model
    from knnmt.options import Options
    from knnmt.rule import Rule
    from knnmt.store.importers import import_store as run

    if model is None:
        raise InputError("Give the model that the store was built with, as --model.")
    Options(k=k, knn_temperature=knn_temperature, knn_weight=knn_weight)  # checks their ranges
    rule = None
    if k is not None and knn_temperature is not None and knn_weight is not None:
        rule = Rule.paper(k, knn_temperature, knn_weight)
    elif (k, knn_temperature, knn_weight) != (None, None, None):
        raise InputError("Give all of --k, --knn-temperature and --knn-weight, or none of them.")
    with progress_bar() as progress:
        imported = run(
            store,
            origin,
            load_model(model, source, target),
            faiss_index=faiss_index,
            key=key,
            key_dtype=key_dtype,
            index=index,
            rule=rule,
            threads=threads,
            progress=progress,
        )
    entries = shared.count(imported.store.info()["entries"], "entry", "entries")
    kind = imported.store.key
    keys = f"{kind} keys" if imported.has_keys else f"short codes only, taken as {kind}"
    shared.tell(f"Imported {store} from {imported.toolkit}: {entries}, {keys}.")
    if imported.dropped:
        shared.tell(f"Left out {shared.count(imported.dropped, 'unfilled or padding row')}.")
