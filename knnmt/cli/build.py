"""`knnmt build` and `knnmt rebuild`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnmt.cli import arguments as shared
from knnmt.cli import monolingual
from knnmt.cli.progress import progress_bar
from knnmt.errors import InputError

if TYPE_CHECKING:
    from knnmt.pair import Pair
    from knnmt.store import Datastore


def build(
    store: shared.Store,
    files: monolingual.PairFiles = None,
    model: shared.ModelName = None,
    source: shared.Source = None,
    target: shared.Target = None,
    index: shared.Index = None,
    key: Annotated[
        str, typer.Option(help="The decoder state to store: ffn_input, layer_output or final.")
    ] = "ffn_input",
    key_dtype: Annotated[str, typer.Option(help=shared.KEY_DTYPES)] = "int8",
    raw_text: Annotated[
        bool,
        typer.Option(
            "--raw-text",
            help="For research: encode each pair as given, with no sentence splitting or "
            "placeholder handling.",
        ),
    ] = False,
    split: shared.Split = "train",
    texts: monolingual.Texts = None,
    reverse_model: monolingual.ReverseModel = None,
    reverse_beam: monolingual.ReverseBeam = 1,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
    ray: shared.Ray = None,
    shards: shared.Shards = None,
) -> None:
    """Build a store from past translations. Run it again to resume after an interruption."""
    from knnmt.models import load_model
    from knnmt.store import Datastore
    from knnmt.store.build import require_vacant
    from knnmt.store.database import reporting

    inputs = monolingual.Inputs(files or [], split, texts or [], reverse_model, reverse_beam)
    if model is None:
        raise InputError("Give the model to build for, such as --model google-t5/t5-small.")
    with reporting(store):
        require_vacant(store)  # before a model is downloaded
    if shared.is_data_bin(inputs.files):
        from knnmt.models.fairseq import with_data

        model = with_data(model, inputs.files[0])
    loaded = load_model(model, source, target)

    def at_least_one(pairs: Iterator[Pair]) -> Iterator[Pair]:
        pair = None
        for pair in pairs:
            yield pair
        if pair is None:
            raise InputError("The files hold no usable pair, so no store was built.")

    settings: dict[str, Any] = {"device": device, "precision": precision, "threads": threads}
    with progress_bar() as progress, inputs.pairs(loaded, progress=progress, **settings) as pairs:
        built = Datastore.build(
            store,
            at_least_one(pairs),
            model=loaded,
            index=index,
            key=key,
            key_dtype=key_dtype,
            raw_text=raw_text or shared.is_data_bin(inputs.files),
            ray=ray,
            shards=shards,
            progress=progress,
            **settings,
        )
    _announce("Built", store, built)


def rebuild(
    store: shared.Store,
    model: shared.ModelName = None,
    source: shared.Source = None,
    target: shared.Target = None,
    index: shared.Index = None,
    key_dtype: Annotated[str | None, typer.Option(help=shared.KEY_DTYPES)] = None,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
    ray: shared.Ray = None,
    shards: shared.Shards = None,
) -> None:
    """Encode a store's pairs anew: to repair it, or to move it to another --model."""
    from knnmt.store import Datastore

    with progress_bar() as progress:
        rebuilt = Datastore.rebuild(
            store,
            model=model,
            source=source,
            target=target,
            index=index,
            key_dtype=key_dtype,
            ray=ray,
            shards=shards,
            progress=progress,
            device=device,
            precision=precision,
            threads=threads,
        )
    _announce("Rebuilt", store, rebuilt)


def _announce(verb: str, name: Path, store: Datastore) -> None:
    info = store.info()
    pairs = shared.count(info["pairs"], "pair")
    shared.tell(f"{verb} {name}: {pairs}, {shared.count(info['entries'], 'entry', 'entries')}.")
