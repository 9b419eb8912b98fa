"""`knnmt add`, `knnmt remove` and `knnmt compact`."""

from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnmt.cli import arguments as shared
from knnmt.cli import monolingual
from knnmt.cli.progress import progress_bar
from knnmt.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable

    from knnmt.pair import Pair


def add(
    store: shared.Store,
    files: monolingual.PairFiles = None,
    as_import: Annotated[
        bool,
        typer.Option(
            "--import", help="Add the pairs beside the store's own, instead of as corrections."
        ),
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="The store's model, if its folder has moved.")
    ] = None,
    split: shared.Split = "train",
    texts: monolingual.Texts = None,
    reverse_model: monolingual.ReverseModel = None,
    reverse_beam: monolingual.ReverseBeam = 1,
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Add pairs to a store. Each replaces any earlier translation of its source."""
    from knnmt.store import Datastore

    inputs = monolingual.Inputs(files or [], split, texts or [], reverse_model, reverse_beam)
    settings: dict[str, Any] = {"device": device, "precision": precision, "threads": threads}
    with Datastore(store, **settings) as opened:
        loaded = opened.load_model(model)
        with (
            progress_bar() as progress,
            inputs.pairs(loaded, progress=progress, **settings) as pairs,
        ):
            report = opened.add(pairs, correction=not as_import, progress=progress, maintain=False)
        notes = [f"Added {shared.count(report.added, 'pair')}"]
        if report.replaced:
            notes.append(f"replaced {shared.count(report.replaced, 'earlier translation')}")
        if report.unchanged:
            notes.append(f"{report.unchanged:,} already there")
        shared.tell(f"{'; '.join(notes)}.")
        opened.maintain(wait=False)


def remove(
    store: shared.Store,
    files: Annotated[
        list[Path] | None, typer.Argument(help=f"The pairs to remove. {shared.PAIR_FILES}")
    ] = None,
    source: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Remove every translation of this source. Repeatable."),
    ] = None,
    sources: Annotated[
        Path | None, typer.Option(help="The same for each line of this file.")
    ] = None,
    origin: Annotated[
        str | None, typer.Option(help="Remove a whole import, as `knnmt info` names it.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would go, and change nothing.")
    ] = False,
    threads: shared.Threads = None,
) -> None:
    """Remove pairs, sources or a whole import from a store."""
    from knnmt.corpus import ReadReport, read_lines, read_pairs
    from knnmt.store import Datastore

    if not (files or source or sources or origin):
        raise InputError("Say what to remove: files of pairs, --source, --sources or --origin.")
    with Datastore(store, threads=threads) as opened:
        if origin and not opened.remove(origin=origin, dry_run=True):
            raise InputError(f'No pair has the origin "{origin}". `knnmt info` lists the origins.')
        report = ReadReport()
        items: Iterable[str | Pair] = chain(
            source or (),
            read_lines(str(sources)) if sources else (),
            read_pairs(list(map(str, files or ())), opened.source, opened.target, report),
        )
        removed = opened.remove(items, origin=origin, dry_run=dry_run, maintain=False)
        if files:
            shared.tell(str(report))
        for pair in removed if dry_run else ():
            fields = pair.source, pair.target, pair.context or "", pair.origin or ""
            print("\t".join(map(shared.printable, fields)))
        verb = "Would remove" if dry_run else "Removed"
        shared.tell(f"{verb} {shared.count(len(removed), 'pair')}.")
        if not dry_run:
            opened.maintain(wait=False)


def compact(
    store: shared.Store,
    entries: Annotated[
        str | None,
        typer.Option(
            metavar="N|P%",
            help="Also keep only this many entries, or this share of them: those missed most. "
            "Every pair stays, and `knnmt rebuild` brings the entries back.",
        ),
    ] = None,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
) -> None:
    """Free the space of removed and replaced pairs, and erase their text for good."""
    from knnmt.store import Datastore

    with Datastore(store, device=device, threads=threads) as opened:
        before = opened.info()
        with progress_bar() as progress:
            opened.compact(entries, progress)
        after = opened.info()
    sizes = f"{before['bytes'] / 1e6:,.1f} MB to {after['bytes'] / 1e6:,.1f} MB"
    kept = f", keeping {after['entries']:,} of {before['entries']:,} entries" if entries else ""
    shared.tell(f"Compacted {store} from {sizes}{kept}.")
