"""Each study yields the blocks of one section of the page."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from bench.experiments.lab import Lab, read
from bench.experiments.page import Curve, escape, plot, table
from bench.workspace import spread
from knnmt import Datastore, Pair, Translator
from knnmt.evaluation import are_stored

NEWS = {"en-de": "newstest2019", "en-fr": "newstest2014", "en-ro": "newstest2016"}
KS = (1, 4, 16, 64)
TEMPERATURE_FACTORS = (0.1, 0.3, 1, 3, 10)
SHARES = (0.1, 0.25, 0.5)
TINY_STORES = (1, 10, 1000)


def published() -> Iterator[str]:
    yield "## Beside the published figures"
    yield (
        "The paper (Khandelwal et al., 2021) reports a mean gain of 9.2 BLEU over its five "
        "domains, 1.5 on WMT19 German to English, and 3 for a multilingual model into German and "
        "Chinese. knn-box's benchmark, with the WMT19 German to English model and the whole "
        "multi-domain corpus, gives:"
    )
    rows: list[list[object]] = [
        ["Entries", 3_602_862, 6_903_141, 524_374, 19_061_382],
        ["Model alone", "38.35", "40.06", "16.26", "45.48"],
        ["Vanilla", "45.88", "54.13", "20.51", "61.09"],
        ["Adaptive", "47.41", "56.15", "20.20", "63.01"],
    ]
    yield table(["System", "IT", "Medical", "Koran", "Law"], rows)
    yield (
        "Only a run with that model, that direction and those training sets compares with these. "
        "A smaller store gains less, and BLEU does not carry over between languages or models. "
        "The paper's WMT19 and multilingual stores are not rebuilt here. Vanilla and adaptive run "
        "on knnmt's index, which gives true distances where the paper's gives estimates."
    )


def domains(labs: Sequence[Lab]) -> Iterator[str]:
    yield "## Domains"
    systems = [
        ["Model alone", "None", "knnmt's"],
        ["Vanilla", "The paper's, with the best k, T and λ for the dev set", "The paper's"],
        ["Adaptive", "Meta-k (Zheng et al., 2021), trained on the dev set", "The paper's"],
        ["Default", "knnmt's, which sees no dev set", "knnmt's"],
    ]
    yield table(["System", "Mixing rule", "Text and search"], systems)
    first = labs[0]
    options: dict[str, Any] = first.vanilla() | {"exact": False}
    fixed = first.bleu(first.default, **options)
    yield (
        "The paper takes each line as it is, under the full beam search. knnmt splits sentences, "
        "protects placeholders, prunes the beam, and reuses the translation of a source that is "
        "in the store, so the default's lead is not the rule's alone. With all of those, "
        f"vanilla's rule and settings score {fixed:.1f} on {first.name}."
    )
    yield from _comparison(labs)


def languages(labs: Sequence[Lab]) -> Iterator[str]:
    if labs:
        yield "## Other languages"
        yield "The systems are those of the domains study."
        yield from _comparison(labs)


def _comparison(labs: Sequence[Lab]) -> Iterator[str]:
    scores, setups = {}, []
    for lab in labs:
        tuned = lab.vanilla()
        scores[lab.name] = [
            lab.bleu(None),
            lab.bleu(lab.raw, **tuned),
            lab.adaptive_bleu(),
            lab.bleu(lab.default),
        ]
        stored = int(are_stored([lab.default], lab.test).sum())
        lines = f"{len(lab.test):,} ({stored})", f"{len(lab.dev):,}, {len(lab.adaptive_dev):,}"
        rule = "{k}, {knn_temperature:g}, {knn_weight:g}".format(**tuned)
        tried = sorted(trial.weight for trial in lab.trials())
        size = len(lab.train), lab.default.info()["entries"]
        setups.append([lab.name, *size, *lines, rule, f"{tried[0]:g} to {tried[-1]:g}"])
    if len(labs) > 1:
        scores["Mean"] = list(map(mean, zip(*scores.values(), strict=True)))
    systems = "Model alone", "Vanilla", "Adaptive", "Default", "Default minus vanilla"
    rows = [[name, *each, f"{each[-1] - each[1]:+.1f}"] for name, each in scores.items()]
    yield table(["Corpus", *systems], rows)
    lines = "Test lines (in the store)", "Dev lines: vanilla, adaptive"
    yield table(["Corpus", "Pairs", "Entries", *lines, "Vanilla's k, T, λ", "λ tried"], setups)


def safety(labs: Sequence[Lab], data: Path, lines: int | None) -> Iterator[str]:
    yield "## Other text, and a noisy store"
    first = labs[0]
    rows: list[list[object]] = []
    for lab in labs:
        pair = "-".join(lab.languages)
        if not (found := sorted(data.glob(f"newstest/{NEWS.get(pair)}.{pair}.*"))):
            continue
        count = lines if lab.languages == first.languages else lab.limits.test
        news = read(found[0].with_name(f"{NEWS[pair]}.{pair}"), *lab.languages, count)
        stores = {lab.name: lab.default}
        for size in TINY_STORES if lab is first else ():
            sample = spread(lab.train, size)
            stores[f"{len(sample):,} of its pairs"] = lab.store(sample)
        # One lab of each language translates the news alone, for all of them.
        alone = next(each for each in labs if each.languages == lab.languages).bleu(None, news)
        for name, store in stores.items():
            score = lab.bleu(store, news)
            rows.append([name, NEWS[pair], len(news), alone, score, f"{score - alone:+.2f}"])
    headings = ["Store", "Text", "Lines", "Model alone", "Default", "Change"]
    yield table(headings, rows) if rows else "There is no news test set for these languages."
    noisy = first.bleu(first.edited(misaligned(first.train, 0.2)))
    yield (
        f"With a fifth of its pairs misaligned, the {first.name} store scores {noisy:.1f} on "
        f"{len(first.test):,} test lines of its domain, against {first.bleu(first.default):.1f} "
        f"clean and {first.bleu(None):.1f} for the model alone."
    )


def misaligned(pairs: Sequence[Pair], share: float) -> list[Pair]:
    """That share of the pairs, each with the target of another of them."""
    chosen = random.Random(0).sample(range(len(pairs)), round(share * len(pairs)))
    other = dict(zip(chosen, chosen[1:] + chosen[:1], strict=True))
    return [Pair(pair.source, pairs[other.get(i, i)].target) for i, pair in enumerate(pairs)]


def settings(lab: Lab, picture: Path) -> Iterator[str]:
    yield f"## BLEU against k and T, on {lab.name}"
    yield (
        f"Vanilla on {len(lab.test):,} test lines, with the other two settings at their best for "
        "the dev set."
    )
    tuned = lab.vanilla()
    temperatures = [float(f"{tuned['knn_temperature'] * each:.2g}") for each in TEMPERATURE_FACTORS]

    def curve(axis: str, name: str, values: Sequence[Any]) -> Curve:
        points = {value: lab.bleu(lab.raw, **tuned | {name: value}) for value in values}
        return Curve(axis, {"vanilla": points})

    yield plot([curve("k", "k", KS), curve("T", "knn_temperature", temperatures)], picture)


def size(lab: Lab, picture: Path) -> Iterator[str]:
    def fewer(share: float) -> Datastore:
        return lab.edited(spread(lab.train, max(1, round(share * len(lab.train)))))

    yield f"## BLEU against the number of pairs, on {lab.name}"
    yield from _shares(lab, "share of the pairs", fewer, picture)


def thinning(lab: Lab, picture: Path) -> Iterator[str]:
    yield f"## BLEU after `knnmt compact --entries`, on {lab.name}"
    yield from _shares(lab, "share of the entries", lab.thinned, picture)


def _shares(
    lab: Lab, axis: str, smaller: Callable[[float], Datastore], picture: Path
) -> Iterator[str]:
    yield (
        f"The whole store has {len(lab.train):,} pairs and {lab.default.info()['entries']:,} "
        f"entries. On these {len(lab.test):,} test lines the model alone scores "
        f"{lab.bleu(None):.1f}."
    )
    points = {share: lab.bleu(smaller(share)) for share in SHARES} | {1: lab.bleu(lab.default)}
    yield plot([Curve(axis, {"default": points})], picture)


def example(lab: Lab) -> Iterator[str]:
    yield f"## The neighbours alone (λ = 1), on {lab.name}"
    stored = are_stored([lab.raw], lab.test)
    new = [pair for pair, is_stored in zip(lab.test, stored, strict=True) if not is_stored]
    pair = min(new or lab.test, key=lambda each: abs(len(each.source.split()) - 8))
    options: dict[str, Any] = lab.vanilla() | {"knn_weight": 1.0}
    with Translator(lab.translator.model, store=lab.raw.path, device="cpu") as translator:
        (explained,) = translator.explain([pair.source], neighbors=1, **options)
    texts = {"Source": pair.source, "Reference": pair.target, "Output": explained.translation}
    yield "\n".join(f"- {name}: {escape(text)}" for name, text in texts.items())
    rows = []
    for token in explained.sentences[0].tokens:
        blank = "(space)" if token.text else "(end)"
        row = [escape(token.text) or blank, f"{token.knn_probability:.2f}", "", ""]
        for found in token.neighbors:
            before = " ".join((found.target or "")[: found.start].split()[-6:])
            row[2:] = f"{found.distance:.0f}", escape(before) or "(start)"
        rows.append(row)
    yield table(["Token", "p_knn", "Distance", "What its nearest neighbour came after"], rows)


def cross_source(served: Lab, lender: Lab) -> Iterator[str]:
    (source, target), other = served.languages, lender.languages[0]
    yield "## A store from another source language"
    yield (
        f"{escape(served.translator.model.name)} from {source} to {target}, on "
        f"{len(served.test):,} test lines of {served.name}, with stores of {len(served.train):,} "
        "pairs."
    )
    lent = lender.default
    rows = [
        ["Model alone", served.bleu(None)],
        [f"{source}-{target} store, default", served.bleu(served.default)],
        [f"{other}-{target} store, default", served.bleu(lent)],
        [
            f"{other}-{target} store, vanilla tuned on dev",
            served.bleu(lent, **served.vanilla(lent)),
        ],
    ]
    yield table(["System", "BLEU"], rows)
