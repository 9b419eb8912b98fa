"""`knnmt info`, `knnmt export` and `knnmt backup`: the commands that only read a store."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from knnmt.cli import arguments as shared


def info(
    store: shared.Store,
    as_json: Annotated[bool, typer.Option("--json", help="Print every field, as JSON.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every file and check it against its checksum.")
    ] = False,
) -> None:
    """Describe a store."""
    from knnmt.store import Datastore

    opened = Datastore(store)
    if verify:
        opened.verify()
    fields = opened.info()
    if as_json:
        print(json.dumps({**fields, "verified": verify}, indent=2))
        return
    for name, value in _rows(fields) + [("verified", "every file is intact")] * verify:
        print(f"{name:<10} {shared.printable(value)}")


def _rows(fields: dict[str, Any]) -> list[tuple[str, str]]:
    def with_notes(name: str, **notes: str) -> tuple[str, str]:
        extra = ", ".join(f"{fields[key]:,} {note}" for key, note in notes.items() if fields[key])
        return name, f"{fields[name]:,}" + (f" ({extra})" if extra else "")

    revision = f" at {fields['revision']}" if fields["revision"] else ""
    return [
        ("model", fields["model"] + revision),
        ("languages", f"{fields['source']} to {fields['target']}"),
        with_notes("pairs", synthetic_pairs="synthetic", replaced_pairs="more replaced"),
        with_notes("entries", recent_entries="recent", dead_entries="more awaiting compaction"),
        ("keys", f"{fields['key']}, width {fields['key_width']}, {fields['key_dtype']}"),
        ("index", fields["index"] + (f", in {fields['shards']} shards" * (fields["shards"] > 1))),
        ("rule", fields["rule_state"]),
        ("size", f"{fields['bytes'] / 1e6:,.1f} MB"),
        *(
            ("origin", f"{origin} ({shared.count(pairs, 'pair')})")
            for origin, pairs in fields["origins"].items()
        ),
    ]


def export(
    output: Annotated[Path, typer.Argument(help="A .tmx or .tsv file.", show_default=False)],
    store: shared.Store,
) -> None:
    """Write a store's pairs, with their context, date and origin."""
    from knnmt.corpus import write_pairs
    from knnmt.store import Datastore

    opened = Datastore(store)
    written = write_pairs(str(output), opened.pairs(), opened.source, opened.target)
    shared.tell(f"Wrote {shared.count(written, 'pair')} to {output}.")


def backup(
    destination: Annotated[Path, typer.Argument(help="A new folder.", show_default=False)],
    store: shared.Store,
) -> None:
    """Copy a store while it is in use. The copy is a store of its own."""
    from knnmt.store import Datastore

    Datastore(store).backup(destination)
    shared.tell(f"Copied {store} to {destination}.")
