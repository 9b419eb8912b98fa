"""Scores a translator on a test set: the model alone beside the model with its stores."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU, CHRF

from knnmt.errors import InputError
from knnmt.languages import closeness
from knnmt.pair import Pair
from knnmt.store.rows import PairLike, as_pair

if TYPE_CHECKING:
    from knnmt.store import Datastore
    from knnmt.translator import Translator

RESAMPLES = 1000
_SEED = 12345  # sacreBLEU's, so that its --paired-bs gives the same figures
# Languages that the usual tokeniser, 13a, would not split into words.
_TOKENIZERS = {"zh": "zh", "yue": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}
_TOKENIZERS |= dict.fromkeys(["th", "lo", "km", "my", "bo", "dz"], "char")


@dataclass(frozen=True)
class Score:
    value: float
    margin: float  # half of the 95% bootstrap interval
    p_value: float | None  # of the difference from the first system


@dataclass(frozen=True)
class Part:
    """Some of the test lines, and their scores by system and then by metric."""

    lines: int
    scores: dict[str, dict[str, Score]]


@dataclass(frozen=True)
class Evaluation:
    """The systems are "alone" and, given a store, "store".

    The parts are "all" and, if there are both kinds, the "new" sources and the "stored" ones.
    """

    parts: dict[str, Part]
    stored_sources: int
    tokens_per_second: dict[str, float]
    signatures: dict[str, str]
    outputs: dict[str, list[str]]

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "outputs"}


def evaluate(
    translator: Translator,
    pairs: Iterable[PairLike],
    *,
    tokenize: str | None = None,
    **options: Any,
) -> Evaluation:
    """`tokenize` names a sacreBLEU tokeniser, and `options` are those of `Options`."""
    metrics = {"BLEU": bleu_metric(translator.model.target, tokenize), "chrF": CHRF()}
    settings = translator.options(**options)
    test = usable_pairs(pairs)
    systems: dict[str, Sequence[Datastore]] = {"alone": []}
    if translator.stores:
        systems["store"] = list(translator.stores)
    outputs, speeds = {}, {}
    for name, stores in systems.items():
        outputs[name], speeds[name] = _timed(translator, test, stores, options)

    stored = are_stored(translator.stores, test)
    chosen = {"all": np.ones(len(test), bool)}
    if stored.any() and not stored.all():
        chosen |= {"new": ~stored, "stored": stored}
    parts = {
        name: Part(int(rows.sum()), {each: {} for each in systems}) for name, rows in chosen.items()
    }
    references = [[pair.target for pair in test]]
    for title, metric in metrics.items():
        counts = [metric._extract_corpus_statistics(each, references) for each in outputs.values()]
        for name, rows in chosen.items():
            scores = paired_bootstrap(metric, np.array(counts)[:, rows])
            for system, score in zip(systems, scores, strict=True):
                parts[name].scores[system][title] = score

    signatures = {title: str(metric.get_signature()) for title, metric in metrics.items()}
    signatures["bootstrap"] = f"resamples:{RESAMPLES}|seed:{_SEED}"
    signatures["knnmt"] = _signature(translator, {"beam": settings.beam} | options)
    return Evaluation(parts, int(stored.sum()), speeds, signatures, outputs)


def bleu_metric(language: str, tokenize: str | None = None) -> BLEU:
    """sacreBLEU, with the tokeniser that suits the target language unless one is named."""
    suited = (name for code, name in _TOKENIZERS.items() if closeness(code, language))
    tokenize = tokenize or next(suited, "13a")
    if tokenize not in BLEU.TOKENIZERS:
        names = ", ".join(BLEU.TOKENIZERS)
        raise InputError(f"tokenize: expected one of {names}, got {tokenize!r}.")
    try:
        return BLEU(tokenize=tokenize)
    except RuntimeError as error:  # MeCab is an extra of sacreBLEU's
        raise InputError(
            f'The BLEU tokeniser {tokenize} needs `pip install "sacrebleu[{tokenize[:2]}]"`. '
            "Install it, or give --tokenize char."
        ) from error


def usable_pairs(pairs: Iterable[PairLike]) -> list[Pair]:
    """Those with text on both sides, of which there must be one."""
    usable = [pair for pair in map(as_pair, pairs) if pair.source.strip() and pair.target.strip()]
    if not usable:
        raise InputError("There is no pair with both a source and a reference to score.")
    return usable


def are_stored(stores: Sequence[Datastore], pairs: Sequence[Pair]) -> NDArray[np.bool_]:
    """Whether one of the stores has a translation of each pair's source."""
    sources, found = [pair.source for pair in pairs], np.zeros(len(pairs), bool)
    for store in stores:
        found |= [target is not None for target in store.lookup(sources)]
    return found


def paired_bootstrap(metric: Any, counts: NDArray[Any]) -> list[Score]:
    """Koehn (2004) as sacreBLEU has it, from the metric's counts, [systems, lines, counts].

    sacreBLEU's own test holds every resample at once, which is 2 GB for 30,000 lines, and it
    finds two equal systems to differ.
    """

    def scores(rows: Any) -> list[float]:
        totals = counts[:, rows].sum(axis=1).tolist()
        return [metric._compute_score_from_stats(each).score for each in totals]

    random, lines = np.random.default_rng(_SEED), counts.shape[1]
    values = scores(slice(None))
    samples = np.array([scores(random.integers(lines, size=lines)) for _ in range(RESAMPLES)]).T
    results = []
    for place, (value, own) in enumerate(zip(values, samples, strict=True)):
        low, high = np.sort(own)[[RESAMPLES // 40, -1 - RESAMPLES // 40]]
        gaps, gap = np.abs(own - samples[0]), abs(value - values[0])
        as_large = np.count_nonzero(gaps - gaps.mean() > gap) if gap else RESAMPLES
        p_value = float(as_large + 1) / (RESAMPLES + 1) if place and lines > 1 else None
        results.append(Score(value, float(high - low) / 2, p_value))
    return results


def _timed(
    translator: Translator, test: list[Pair], stores: Sequence[Datastore], options: dict[str, Any]
) -> tuple[list[str], float]:
    """The translations, and the target tokens a second of those that had to be searched for."""
    sources, contexts = [pair.source for pair in test], [pair.context for pair in test]
    translator.translate(["1 a"], stores=stores, **options)  # loads whatever is loaded on first use
    texts, searched = [], []
    start = time.perf_counter()
    for each in translator.results(sources, contexts=contexts, stores=stores, **options):
        texts.append(each.text)
        searched += [] if each.reused else [each.text]
    seconds = time.perf_counter() - start
    return texts, sum(map(len, translator.model.tokenizer.encode_targets(searched))) / seconds


def _signature(translator: Translator, options: dict[str, Any]) -> str:
    from knnmt import __version__

    model, engine = translator.model, translator.engine
    fields = {
        "model": model.name,
        "languages": f"{model.source}-{model.target}",
        "store": "+".join(store.path.name for store in translator.stores) or "none",
        **options,
        "device": engine.device,
        "precision": engine.precision,
        "threads": engine.threads,
        "version": __version__,
    }
    return "|".join(f"{name}:{value}" for name, value in fields.items())
