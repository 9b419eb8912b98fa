"""Token ids in, token ids out: submit, poll and cancel over the native scheduler."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from knnmt import _core
from knnmt.devices import available_devices, count_threads, open_device
from knnmt.errors import InputError, KnnmtError, ModelError
from knnmt.mixer import native_mixer
from knnmt.models.model import Model
from knnmt.models.weights import release_pages
from knnmt.options import Options
from knnmt.requests import Force, Hypothesis, Search, Trace
from knnmt.screening import load_screen

__all__ = ["Engine", "Force", "Hypothesis", "Job", "Search", "Trace", "available_devices"]

KEY_TYPES = ("ffn_input", "layer_output", "final")
_PRUNE_MARGIN = 2.75  # nats, where shortcuts are allowed; see csrc/search/advance.h
_MOST_AT_ONCE = 256  # requests prepared together, for which an idle device has to wait
_PASSED_ON = ("beam", "no_repeat_ngram", "unk_penalty", "temperature", "sampling", "top_k", "top_p")


class Job:
    """A request under way. Dropping the job cancels it."""

    def __init__(self, request: Search | Force, native: Any) -> None:
        self.request = request
        self._native = native

    def done(self) -> bool:
        return self._native.done()

    def cancel(self) -> None:
        self._native.cancel()

    def result(self) -> Any:
        """Waits for a `Search`'s hypotheses or a `Force`'s trace."""
        if isinstance(self.request, Force):
            return Trace(**self._native.trace())
        options = self.request.options
        best = self._native.best_outputs(options.nbest, options.length_penalty)
        return list(map(Hypothesis._make, best))

    def decoder_rows(self) -> int:
        """How many rows a finished search put through the decoder."""
        return self._native.decoder_rows()


def require_key_type(key: str) -> None:
    if key not in KEY_TYPES:
        raise InputError(f"key: expected one of {', '.join(KEY_TYPES)}, got {key!r}.")


def _require_adapter_settings(device: str, precision: str, key: str) -> None:
    if device not in ("auto", "cpu") or precision not in ("auto", "float32") or key != KEY_TYPES[0]:
        raise InputError(
            "A torch module decides its own device, precision and keys. Leave these settings out, "
            "and move or convert the module itself."
        )


class Engine:
    """A model on a device. Any number of threads may use it, and their requests share batches."""

    def __init__(
        self,
        model: Model,
        *,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        key: str = "ffn_input",
    ) -> None:
        require_key_type(key)
        self.model, self.key = model, key
        adapted: Any = None if model.members else model  # from knnmt.torch_adapter
        self.has_attention: bool = not adapted or adapted.has_attention
        if adapted:
            _require_adapter_settings(device, precision, key)
            self._device = open_device("cpu", "float32", 1)  # torch brings its own threads
        else:
            self._device = open_device(device, precision, threads)
        self.device, self.precision = self._device.name, self._device.precision
        self.threads = count_threads(threads)
        # How many requests to keep submitted, so that every batch stays full.
        self.window = self._device.window
        try:
            loaded = [
                _core.transformer(self._device.native, member, model.tokens.unk, key)
                for member in model.members
            ]
            members = [adapted.hosted()] if adapted else [native for native, _ in loaded]
            self._model = _core.ensemble(members)
        except ValueError as error:
            raise ModelError(f'The weights of "{model.name}" do not fit: {error}.') from error
        self._borrowed_arrays = [arrays for _, arrays in loaded]
        release_pages()
        self.closed = False
        self._lock = threading.Lock()
        self._scheduler: tuple[int, Any] | None = None

    def submit(self, requests: Sequence[Search | Force]) -> list[Job]:
        """Queues all of the requests, or none."""
        shared: dict[tuple[int, ...], tuple[Any, ...]] = {}
        try:
            native = self._running().submit([self._native(each, shared) for each in requests])
        except KnnmtError:
            raise
        except ValueError as error:
            raise InputError(f"Cannot run this request: {error}.") from error
        return [Job(*both) for both in zip(requests, native, strict=True)]

    def run(self, requests: Iterable[Search | Force]) -> Iterator[Any]:
        """The results in order. Requests are read only a little ahead."""
        remaining = iter(requests)
        jobs: deque[Job] = deque()
        try:
            while chunk := list(islice(remaining, min(self.window // 4, _MOST_AT_ONCE))):
                jobs += self.submit(chunk)
                while len(jobs) > self.window:
                    yield jobs.popleft().result()
            while jobs:
                yield jobs.popleft().result()
        finally:
            for job in jobs:
                job.cancel()

    def close(self) -> None:
        """Cancels what is running and stops the threads."""
        self.closed = True
        self._scheduler = None

    def length_cap(self, request: Search) -> int:
        """The most tokens that a search may produce before its eos."""
        options = request.options
        usual = max(3 * len(request.source) + 20 + len(request.prefix), options.min_length)
        wanted = usual if options.max_length is None else options.max_length
        return min(wanted, self.model.max_target_length - 1)

    def _running(self) -> Any:
        with self._lock:
            if self.closed:
                raise KnnmtError("This engine has been closed.")
            # A forked child inherits the weights but not the threads.
            if self._scheduler is None or self._scheduler[0] != os.getpid():
                owned = self._device.native, self._model, self._borrowed_arrays
                self._scheduler = os.getpid(), _core.Engine(*owned)
            return self._scheduler[1]

    def _native(self, request: Search | Force, shared: dict[Any, tuple[Any, ...]]) -> Any:
        options, memory, tokens = request.options, request.memory, self.model.tokens
        rule = None if memory is None else memory.rule.for_source(request.source)
        alike = id(options), id(memory), id(rule), id(request.mixer)
        if alike not in shared:
            retrieval: tuple[Any, Any] = None, None
            if memory is not None and rule:
                emphasis = not options.exact and options.knn_weight is None  # not the paper's rule
                view = self._device.view(memory, options.nprobe, emphasis)
                retrieval = view, rule.native(options)
            mixer = None
            if request.mixer is not None:
                mixer = native_mixer(request.mixer, options, memory, self.model.vocabulary_size)
            shared[alike] = self._rules(options), retrieval, mixer
        rules, retrieval, mixer = shared[alike]
        rules.start = tokens.start if request.start is None else request.start
        if isinstance(request, Force):
            if request.attention and not self.has_attention:
                raise ModelError(f'"{self.model.name}" gives no attention, so it cannot align.')
            native = _core.Request(request.source, rules, *retrieval, memory)
            if mixer:
                native.mix_with(mixer)
            wanted = request.keys, request.scores, request.attention
            native.force(request.target, request.exclude, *wanted)
            return native
        rules.eos = tokens.eos if request.eos is None else request.eos
        rules.max_length = self.length_cap(request)
        rules.free_eos = request.free_eos
        rules.seed = (options.seed + request.stream * 0xD1342543DE82EF95) % 2**64
        native = _core.Request(request.source, rules, *retrieval, memory)
        padding = [tokens.pad] if tokens.pad != rules.eos else []
        forced = tokens.forced if request.start is None else ()
        native.constrain(request.prefix or forced, [*padding, *request.banned])
        if mixer:
            native.mix_with(mixer)
        elif options.takes_shortcuts and self._screen:
            native.screen(self._screen)
        return native

    @cached_property
    def _screen(self) -> Any:
        screen = load_screen(self.model, self.threads) if self.precision == "int8" else None
        release_pages()
        return screen

    def _rules(self, options: Options) -> Any:
        rules = _core.SearchRules()
        for name in _PASSED_ON:
            setattr(rules, name, getattr(options, name))
        rules.min_length = options.min_length
        rules.eos, rules.unk = self.model.tokens.eos, self.model.tokens.unk
        rules.groups, rules.group_penalty = options.diverse_groups, options.diverse_strength
        rules.sibling_penalty = options.diversity_rate
        rules.prune_margin = _PRUNE_MARGIN if options.takes_shortcuts else 0
        return rules
