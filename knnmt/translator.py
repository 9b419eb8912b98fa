"""Text in, text out."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from knnmt.arrivals import Arrivals
from knnmt.engine import Engine, Force, Trace
from knnmt.errors import InputError
from knnmt.explain import Explainer, Explanation
from knnmt.lines import LineTranslator, not_text
from knnmt.memory import Memory
from knnmt.mixer import Mixer
from knnmt.models import Model, load_model
from knnmt.options import Options
from knnmt.pending import Pending, Translation, finish, require_fit, start
from knnmt.store import Datastore
from knnmt.store.cross_source import serving
from knnmt.store.generation import Generation
from knnmt.text import TextHandler

PathLike = str | os.PathLike[str]
StoreLike = Datastore | PathLike

_CHUNK = 128  # lines prepared and submitted together
_LENGTHS = {"min_length", "max_length"}


class Translator(LineTranslator):
    """A model, alone or with stores. Threads may share one; their lines are batched together.

    A store knows its model and languages. `memory` names files of past translations, from which a
    store is built once, in the user's cache.
    """

    def __init__(
        self,
        model: PathLike | Model | None = None,
        *,
        store: StoreLike | Sequence[StoreLike] | None = None,
        memory: PathLike | Sequence[PathLike] | None = None,
        source: str | None = None,
        target: str | None = None,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        stores = [each if isinstance(each, Datastore) else Datastore(each) for each in many(store)]
        self.model = choose_model(model, source, target, stores[0] if stores else None)
        self.source, self.target = self.model.source, self.model.target
        stores = [serving(each, self.model) for each in stores]  # before the weights are packed
        key = stores[0].key if stores else "ffn_input"
        self.engine = Engine(
            self.model, device=device, precision=precision, threads=threads, key=key
        )
        if files := many(memory):
            from knnmt.store.memory_cache import cached_store

            stores.append(cached_store(files, self.engine))
        self.stores: list[Datastore] = []
        self._cross_source: WeakKeyDictionary[Datastore, Datastore] = WeakKeyDictionary()
        self._text = TextHandler(self.model)
        self._union: tuple[list[Memory], Memory | None] = [], None
        for each in stores:
            self.attach(each)

    @property
    def store(self) -> Datastore | None:
        """The first store. Its rule and its stored translations come before any other's."""
        return self.stores[0] if self.stores else None

    def attach(self, store: Datastore) -> None:
        """Uses one more store from now on."""
        self.stores.append(self._served(store))

    def results(
        self,
        lines: Iterable[str],
        *,
        contexts: Iterable[str | None] | None = None,
        stores: Sequence[Datastore] | None = None,
        mixer: Mixer | None = None,
        **options: Any,
    ) -> Iterator[Translation]:
        """Each line's n-best list with its scores, in order. `options` are those of `Options`.

        `contexts` choose among stored translations of the same source. `stores` replaces this
        translator's own for the call, and `mixer` their rule.
        """
        return self._results(not_text(lines), contexts, stores, self.options(**options), mixer)

    def score(self, pairs: Iterable[tuple[str, str]], **settings: Any) -> list[float]:
        """Each target's mean log-probability per token. `settings` are those of `trace`."""
        return [float(each.log_probs.mean()) for each in self.trace(pairs, keys=False, **settings)]

    def trace(
        self,
        pairs: Iterable[tuple[str, str]],
        *,
        keys: bool = True,
        attention: bool = False,
        stores: Sequence[Datastore] | None = None,
        mixer: Mixer | None = None,
        **options: Any,
    ) -> Iterator[Trace]:
        """Each target token's key, scores and neighbours, with the pair taken as given."""
        settings, (memory, _) = self.options(**options), self._snapshot(self._chosen(stores))
        encode = self.model.tokenizer

        def request(source: str, target: str) -> Force:
            ids = encode.encode_sources([source])[0], encode.encode_targets([target])[0]
            require_fit(self.model, source, ids[0])
            return Force(
                *ids, settings, memory, keys, scores=True, attention=attention, mixer=mixer
            )

        return self.engine.run(request(*pair[:2]) for pair in pairs)

    def explain(
        self,
        lines: Iterable[str],
        *,
        neighbors: int = 3,
        contexts: Iterable[str | None] | None = None,
        **options: Any,
    ) -> list[Explanation]:
        """Each line's translation, with each token's probabilities and stored sentences."""
        lines, stores = list(not_text(lines)), list(self.stores)
        explainer = Explainer(self.engine, self._text, stores, self.options(**options), neighbors)
        results = self.results(lines, contexts=contexts, stores=stores, **options)
        return explainer.explain(lines, list(results))

    def options(self, **given: Any) -> Options:
        """`given`, over what the checkpoint recommends, over knnmt's defaults."""
        return choose_options(self.model, given)

    def submit(
        self,
        lines: Sequence[str],
        options: Options,
        contexts: Sequence[str | None] | None = None,
        stores: Sequence[Datastore] | None = None,
        first_number: int = 0,
        mixer: Mixer | None = None,
    ) -> list[Pending]:
        """Starts translating these lines and returns at once; `collect` waits for each."""
        for number, line in enumerate(lines, first_number + 1):
            require_text(line, number)
        stores = self._chosen(stores)
        memory, generations = self._snapshot(stores)
        pending = [Pending(line, options, memory, generations) for line in lines]
        if not (options.exact or options.sampling):
            for store in reversed(stores):
                for each, stored in zip(pending, store.lookup(lines, contexts), strict=True):
                    each.stored = each.stored if stored is None else stored
        start(self.engine, self._text, pending, options, memory, mixer, first_number)
        return pending

    def collect(self, pending: Pending) -> Translation:
        return finish(self.engine, pending)

    def close(self) -> None:
        for store in self.stores:
            store.close()
        self.engine.close()

    def _results(
        self,
        lines: Iterable[str],
        contexts: Iterable[str | None] | None,
        stores: Sequence[Datastore] | None,
        options: Options,
        mixer: Mixer | None,
    ) -> Iterator[Translation]:
        remaining, remaining_contexts = iter(lines), iter(contexts or ())
        pending: deque[Pending] = deque()
        submitted = 0

        def take() -> list[str] | None:
            if isinstance(lines, Arrivals):
                return lines.take(_CHUNK, wait=not pending)
            return list(islice(remaining, _CHUNK)) or None

        try:
            while (chunk := take()) is not None:
                if chunk:
                    own = [next(remaining_contexts, None) for _ in chunk]
                    pending += self.submit(chunk, options, own, stores, submitted, mixer)
                    submitted += len(chunk)
                else:
                    yield self.collect(pending.popleft())
                while len(pending) > self.engine.window or (pending and pending[0].done()):
                    yield self.collect(pending.popleft())
            while pending:
                yield self.collect(pending.popleft())
        finally:
            for each in pending:
                each.cancel()

    def _chosen(self, stores: Sequence[Datastore] | None) -> list[Datastore]:
        return list(self.stores if stores is None else map(self._served, stores))

    def _served(self, store: Datastore) -> Datastore:
        if store in self.stores:
            return store
        served = self._cross_source.get(store) or serving(store, self.model)
        served.use_engine(self.engine)
        if served is not store:
            self._cross_source[store] = served
        return served

    def _snapshot(self, stores: Sequence[Datastore]) -> tuple[Memory | None, list[Generation]]:
        generations = [store.generation() for store in stores]
        memories = [generation.memory for generation in generations]
        if len(memories) < 2:
            return (memories[0] if memories else None), generations
        union = self._union
        if union[0] != memories:
            union = self._union = memories, Memory.union(memories)
        return union[1], generations


def many(value: Any) -> list[Any]:
    if value is None:
        return []
    return [value] if isinstance(value, str | os.PathLike | Datastore) else list(value)


def choose_model(
    model: PathLike | Model | None, source: str | None, target: str | None, store: Datastore | None
) -> Model:
    if isinstance(model, Model):
        return model
    if store is None:
        if model is None:
            raise InputError("Give a store, or a model such as google-t5/t5-small.")
        return load_model(model, source, target)
    if model is None and source in (None, store.source) and target in (None, store.target):
        return store.load_model()
    return load_model(model or store.model_name, source or store.source, target or store.target)


def choose_options(model: Model, given: dict[str, Any]) -> Options:
    if unknown := given.keys() - {option.name for option in fields(Options)}:
        raise InputError(f"Unknown option: {', '.join(sorted(unknown))}.")
    advised: dict[str, Any] = {} if given.get("exact") else dict(model.defaults)
    if given.keys() & _LENGTHS:  # the advice on one may contradict the user on the other
        advised = {name: value for name, value in advised.items() if name not in _LENGTHS}
    return Options(**advised | given)


def require_text(line: object, number: int) -> None:
    if not isinstance(line, str):
        raise InputError(f"Line {number:,}: expected text, got {type(line).__name__}.")
    try:
        line.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"Line {number:,} is not valid Unicode: {error.reason}.") from error
