"""Writes the store of the current format under stores/, which every later version must open.

Run it once for each new format. A store that is already there is never written again.
"""

import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from store_helpers import make_pairs
from tiny_models import make_t5

from knnmt.models import load_model
from knnmt.pair import Pair
from knnmt.store import Datastore
from knnmt.store.manifest import FORMAT_VERSION

STORES = Path(__file__).with_name("stores")
DATED = Pair("Open", "Öffnen", "menu", datetime(2020, 1, 2, 3, 4, 5, tzinfo=UTC), "app.po")
SYNTHETIC = Pair("Made up", "Erfunden", synthetic=True)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model = load_model(make_t5(scratch, width=16), "en", "de")
        model = replace(model, name="tiny-t5")
        # Enough entries for an index, then one of each kind of change.
        pairs = [DATED, SYNTHETIC, ("Save", "Sichern"), ("Quit", "Beenden"), *make_pairs(180)]
        path = STORES / f"format-{FORMAT_VERSION}"
        with Datastore.build(path, pairs, model=model, device="cpu", threads=1) as store:
            store.add([("Save", "Speichern")])
            store.remove(["Quit"])


if __name__ == "__main__":
    main()
