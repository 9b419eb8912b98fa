"""One corpus under one model: its stores, tuned baselines and translations, each made once."""

import json
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from bench.workspace import log, publishing, spread
from knnmt import Datastore, InputError, Pair, Translator, tuning
from knnmt.corpus import read_pairs
from knnmt.evaluation import bleu_metric
from knnmt.store import thinning
from knnmt.store.build import no_progress
from knnmt.store.files import DATABASE

KS = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Limits:
    """Lines spread evenly over each split; None takes them all."""

    train: int | None = None
    dev: int | None = None  # for vanilla, which translates them several times
    test: int | None = None
    adaptive: int | None = None  # dev lines that train the meta-k network


def read(stem: Path, source: str, target: str, count: int | None) -> list[Pair]:
    """STEM.SOURCE and STEM.TARGET, plain or compressed."""
    files = []
    for language in (source, target):
        names = [Path(f"{stem}.{language}{suffix}") for suffix in ("", ".xz", ".gz")]
        if not (found := [str(name) for name in names if name.exists()]):
            raise InputError(f'There is no "{names[0]}", plain or compressed. Check --data.')
        files.append(found[0])
    return spread([Pair(*pair[:2]) for pair in read_pairs(files, source, target)], count)


def _digest(*values: object) -> str:
    return xxh3_64_hexdigest(ascii(values).encode())


class Lab:
    def __init__(self, translator: Translator, corpus: Path, cache: Path, limits: Limits) -> None:
        """`translator` has no store of its own."""
        self.translator, self.corpus, self.limits = translator, corpus, limits
        model, engine = translator.model, translator.engine
        self.name, self.languages = corpus.name, (model.source, model.target)
        label = f"{Path(model.name).name}-{engine.precision}-{model.fingerprint[:8]}"
        self.folder = cache / re.sub(r"[^\w.-]", "_", label) / corpus.name
        self.folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def train(self) -> list[Pair]:
        return read(self.corpus / "train", *self.languages, self.limits.train)

    @cached_property
    def dev(self) -> list[Pair]:
        return read(self.corpus / "dev", *self.languages, self.limits.dev)

    @cached_property
    def adaptive_dev(self) -> list[Pair]:
        return read(self.corpus / "dev", *self.languages, self.limits.adaptive)

    @cached_property
    def test(self) -> list[Pair]:
        return read(self.corpus / "test", *self.languages, self.limits.test)

    @cached_property
    def default(self) -> Datastore:
        """The store that `knnmt build` makes."""
        return self.store(self.train)

    @cached_property
    def raw(self) -> Datastore:
        """The store that the paper makes: of each line as it is."""
        return self.store(self.train, raw_text=True)

    def store(self, pairs: Sequence[Pair], raw_text: bool = False) -> Datastore:
        path = self.folder / f"{len(pairs)}-{_digest(pairs, raw_text)}.store"
        if (path / DATABASE).exists():
            return Datastore(path)
        log(f"{self.name}: building a store of {len(pairs):,} pairs")
        return Datastore.build(path, pairs, model=self.translator.engine, raw_text=raw_text)

    def edited(self, pairs: Sequence[Pair]) -> Datastore:
        """A store of these pairs, made from the default one so that few are encoded again."""

        def edit(store: Datastore) -> None:
            wanted, held = set(pairs), set(self.train)
            store.remove(held - wanted, maintain=False)
            new = [pair for pair in pairs if pair not in held]
            store.add(new, correction=False, maintain=False)
            store.save_rule(None)

        return self._copy(f"edited-{_digest(pairs)}", edit)

    def thinned(self, share: float) -> Datastore:
        """What `knnmt compact --entries` makes, with one pass of the model for every share."""

        def edit(store: Datastore) -> None:
            entries = max(1, round(share * store.info()["entries"]))
            keep = thinning.eliminate(*self._survey, entries)
            thinning.keep_only(store, store.generation(), keep)

        return self._copy(f"thinned-{share:g}", edit)

    @cached_property
    def _survey(self) -> tuple[thinning.Queries, thinning.Mask]:
        store, generation = self.default, self.default.generation()
        store.use_engine(self.translator.engine)
        path = store.path.with_suffix(".probabilities.npy")
        if not path.exists():
            with publishing(path) as draft:
                np.save(draft, thinning.score_entries(store, generation, no_progress))
        return thinning.survey(store, generation, np.load(path))

    def _copy(self, label: str, edit: Callable[[Datastore], None]) -> Datastore:
        path = self.default.path.with_suffix(f".{label}.store")
        if not path.exists():
            log(f"{self.name}: {label}")
            with publishing(path) as draft:
                shutil.rmtree(draft, ignore_errors=True)
                self.default.backup(draft)
                with Datastore(draft) as store:
                    store.use_engine(self.translator.engine)
                    edit(store)
        return Datastore(path)

    def remember(self, kind: str, inputs: object, compute: Callable[[], Any]) -> Any:
        path = self.folder / f"{kind}-{_digest(inputs)}.json"
        if not path.exists():
            log(f"{self.name}: {kind}")
            with publishing(path) as draft:
                draft.write_text(json.dumps(compute()))
        return json.loads(path.read_text())

    def bleu(
        self,
        store: Datastore | None,
        pairs: Sequence[Pair] | None = None,
        mixer: Callable[[], Any] | None = None,
        **options: Any,
    ) -> float:
        """On the test set unless given pairs. `mixer` loads one that was trained on the dev set."""
        test = self.test if pairs is None else pairs
        sources, options = [pair.source for pair in test], {"beam": 5, **options}

        def translate() -> list[str]:
            settings = {"stores": [store] if store else [], "mixer": mixer() if mixer else None}
            return self.translator.translate(sources, **settings, **options)

        rule = None if "knn_weight" in options or mixer else store and store.info()["rule"]
        trained_on = mixer and self.adaptive_dev
        inputs = store and store.path.name, rule, sources, sorted(options.items()), trained_on
        outputs = self.remember("translations", inputs, translate)
        metric = bleu_metric(self.languages[1])
        return metric.corpus_score(outputs, [[pair.target for pair in test]]).score

    def trials(self, store: Datastore | None = None) -> list[tuning.Trial]:
        """The settings of the paper's rule that were scored on the dev set, the best first."""
        tuned = store or self.raw

        def search() -> dict[str, Any]:
            grid = tuning.search_grid(
                self.translator, self.dev, tuned, ks=KS, compare=False, beam=5, exact=True
            )
            return {"best": grid.best, "trials": grid.trials, "temperatures": grid.temperatures}

        found = self.remember("tuning", (tuned.path.name, self.dev), search)
        trials = sorted(found["trials"], key=lambda trial: trial != found["best"])
        return [tuning.Trial(*trial) for trial in trials]

    def vanilla(self, store: Datastore | None = None) -> dict[str, Any]:
        """The options of the paper's rule and search, with the best k, T and λ for the dev set."""
        best = self.trials(store)[0]
        rule = {"k": best.k, "knn_temperature": best.temperature, "knn_weight": best.weight}
        return {"exact": True} | rule

    def adaptive_bleu(self) -> float:
        import torch

        from bench.experiments import adaptive

        def mixer() -> Any:
            path = self.folder / f"meta-k-{_digest(self.raw.path.name, self.adaptive_dev)}.pt"
            torch.set_num_threads(1)  # the network is too small to share out
            if not path.exists():
                dev = tuning.DevSet(self.translator, self.adaptive_dev, self.raw, exact=True)
                found = dev.neighbors(adaptive.K)
                temperatures = [self.vanilla()["knn_temperature"] * each for each in (0.5, 1, 2)]
                network = adaptive.train(found, self.translator.model.vocabulary_size, temperatures)
                with publishing(path) as draft:
                    torch.save(network.state_dict(), draft)
            network = adaptive.MetaK()
            network.load_state_dict(torch.load(path))
            return network.mix

        return self.bleu(self.raw, mixer=mixer, k=adaptive.K, exact=True)
