"""A line's way through the engine: cut into sentences, searched, and put together again."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from knnmt.engine import Engine, Force, Hypothesis, Job, Search
from knnmt.errors import InputError
from knnmt.memory import Memory
from knnmt.mixer import Mixer
from knnmt.models import Model
from knnmt.options import Options
from knnmt.store.generation import Generation
from knnmt.text import Prepared, TextHandler

_LOOP_NGRAM = 4
_log = logging.getLogger("knnmt")


class Sentence(NamedTuple):
    """A piece of a line as the model saw it, and what the search found."""

    text: str
    source: list[int]
    hypotheses: list[Hypothesis]


@dataclass(frozen=True)
class Translation:
    texts: list[str]  # up to `nbest`, best first
    scores: list[float]  # one for each; 0 where no search was needed
    sentences: list[Sentence] = field(default_factory=list)
    reused: bool = False  # the line was in a store, and this is its stored translation
    memory: Memory | None = None  # what was searched
    generations: Sequence[Generation] = ()  # of each store, in the order of the memory's entries

    @property
    def text(self) -> str:
        return self.texts[0]


@dataclass
class Pending:
    """A line under way. Dropping it cancels its searches."""

    line: str
    options: Options
    memory: Memory | None
    generations: Sequence[Generation]
    stored: str | None = None
    prepared: Prepared | None = None  # None for a line taken as given
    sentences: list[str] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)

    def done(self) -> bool:
        return all(job.done() for job in self.jobs)

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancel()


def start(
    engine: Engine,
    handler: TextHandler,
    pending: Sequence[Pending],
    options: Options,
    memory: Memory | None,
    mixer: Mixer | None,
    first_number: int,
) -> None:
    """Submits the sentences of the lines that have no stored translation."""
    for each in pending:
        if each.stored is not None or not each.line.strip():
            continue
        each.prepared = None if options.exact else handler.prepare(each.line)
        each.sentences = each.prepared.sentences if each.prepared else [each.line]

    texts = [sentence for each in pending for sentence in each.sentences]
    sources = engine.model.tokenizer.encode_sources(texts)
    for text, source in zip(texts, sources, strict=True):
        require_fit(engine.model, text, source)
    streams = [
        number << 20 | place
        for number, each in enumerate(pending, first_number)
        for place in range(len(each.sentences))
    ]
    # Left to itself, a model writes its unknown token where it is stuck.
    banned = () if options.exact or options.unk_penalty else (engine.model.tokens.unk,)
    # Longest first, so that the last batch does not run nearly empty for long.
    order = sorted(range(len(texts)), key=lambda i: -len(sources[i]))
    searches = [
        Search(sources[i], options, memory, banned=banned, stream=streams[i], mixer=mixer)
        for i in order
    ]
    by_place = dict(zip(order, engine.submit(searches), strict=True))
    jobs = (by_place[i] for i in range(len(texts)))
    for each in pending:
        each.jobs = list(islice(jobs, len(each.sentences)))


def finish(engine: Engine, pending: Pending) -> Translation:
    """Waits for the line's searches."""
    made = partial(Translation, memory=pending.memory, generations=pending.generations)
    if pending.stored is not None:
        return made([pending.stored], [0.0], reused=True)
    sentences = [
        Sentence(text, list(job.request.source), _hypotheses(engine, job))
        for text, job in zip(pending.sentences, pending.jobs, strict=True)
    ]
    if not sentences:
        return made([pending.prepared.restore([]) if pending.prepared else pending.line], [0.0])
    texts, scores = [], []
    # The nth translation of a line joins the nth of each of its sentences.
    for rank in range(max(len(sentence.hypotheses) for sentence in sentences)):
        chosen = [each.hypotheses[min(rank, len(each.hypotheses) - 1)] for each in sentences]
        parts = [
            engine.model.tokenizer_for(sentence.text).decode(each.tokens)
            for sentence, each in zip(sentences, chosen, strict=True)
        ]
        align = partial(_align, engine, sentences, chosen) if engine.has_attention else None
        texts.append(pending.prepared.restore(parts, align) if pending.prepared else parts[0])
        scores.append(sum(each.score for each in chosen) / len(chosen))
    return made(texts, scores, sentences)


def require_fit(model: Model, text: str, source: Sequence[int]) -> None:
    if len(source) > model.max_source_length:
        raise InputError(
            f"The line that begins {text[:40]!r} has {len(source):,} tokens, and the model "
            f"takes {model.max_source_length:,}. Split it, or translate without `exact`."
        )


def _hypotheses(engine: Engine, job: Job) -> list[Hypothesis]:
    """A search that runs to the default length cap is in a loop, so it gets one try without."""
    request, found = job.request, job.result()
    assert isinstance(request, Search)
    options, cap = request.options, engine.length_cap(request)
    if options.max_length is not None or options.sampling or len(found[0].tokens) <= cap:
        return found
    if options.takes_shortcuts and not options.no_repeat_ngram:
        unlooped = replace(request, options=replace(options, no_repeat_ngram=_LOOP_NGRAM))
        (again,) = engine.run([unlooped])
        if len(again[0].tokens) <= cap:
            return again
    _log.warning("A translation ran to the limit of %d tokens and was ended.", cap)
    return found


def _align(
    engine: Engine, sentences: Sequence[Sentence], chosen: Sequence[Hypothesis], place: int
) -> tuple[list[str], Any]:
    tokens = chosen[place].tokens
    (job,) = engine.submit([Force(sentences[place].source, tokens, attention=True)])
    return engine.model.tokenizer_for(sentences[place].text).pieces(tokens), job.result().attention
