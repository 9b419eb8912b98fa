"""Compacting a store and backing it up, while it is in use."""

import shutil
from pathlib import Path

from knnmt.errors import StoreError
from knnmt.store.build import building_site, clear_site, publish
from knnmt.store.commit import collect, exclusive, writing
from knnmt.store.database import DamageError, connect, scalar, snapshot
from knnmt.store.edits import delete_rows
from knnmt.store.files import BUILDING, DAMAGED_DATABASE, DATABASE, PARTS, lock, seal
from knnmt.store.integrity import check_database
from knnmt.store.rows import select
from knnmt.store.upkeep import Upkeep


def compact(upkeep: Upkeep) -> bool:
    """Returns whether dead entries remain, in a shard that has no keys to re-index."""
    folder = upkeep.folder
    with lock(folder / PARTS):
        with writing(folder, upkeep.identity) as (database, manifest):
            replaced = list(select(database, "id IN masked"))
            delete_rows(database, manifest, replaced)
            has_dead = bool(scalar(database, "SELECT count(*) FROM masked"))
        if has_dead and not manifest.imported and any(shard.frozen for shard in manifest.shards):
            return True
        if has_dead:
            upkeep.retrain(recalibrate=upkeep.next_step() == upkeep.retrain)
        with exclusive(folder) as database:
            database.execute("VACUUM")
            (folder / DAMAGED_DATABASE).unlink(missing_ok=True)
            if (folder / BUILDING).exists():  # an abandoned rebuild, with its copy of the pairs
                shutil.rmtree(folder / BUILDING)
        collect(folder)
    return False


def backup(folder: Path, destination: Path) -> None:
    if destination.is_relative_to(folder):
        raise StoreError(f'A backup cannot lie inside the store "{folder}". Choose another place.')
    # Only the holder of the upkeep lock retires parts, so the snapshot's parts stay.
    with lock(folder / PARTS, shared=True), building_site(destination) as site:
        clear_site(site)
        (site / DATABASE).unlink(missing_ok=True)
        with snapshot(folder) as (database, manifest), connect(site, "rwc") as copy:
            check_database(database, manifest)
            copy.execute("PRAGMA journal_mode = OFF")
            database.backup(copy)
        shutil.copymode(folder / DATABASE, site / DATABASE)
        for part in manifest.parts:
            shutil.copytree(folder / PARTS / part.name, site / part.name)
            if not part.files.items() <= seal(site / part.name).files.items():
                raise DamageError(f"{PARTS}/{part.name} was altered")
        publish(site, manifest)
