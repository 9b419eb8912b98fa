"""`knnmt evaluate` and `knnmt tune`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnmt.cli import arguments as shared
from knnmt.cli.options import with_options
from knnmt.cli.translate import MemoryFiles, Stores, open_translator
from knnmt.errors import InputError

if TYPE_CHECKING:
    from knnmt.evaluation import Evaluation, Score
    from knnmt.tuning import Grid, Refit

Tokenize = Annotated[
    str | None,
    typer.Option(help="A sacreBLEU tokeniser. Default: the one for the target language."),
]

_PARTS = {"all": "all", "new": "not in the store", "stored": "in the store"}
_SYSTEMS = {"alone": "model alone", "store": "with the store"}


@with_options(without=["nbest"])
def evaluate(
    files: Annotated[
        list[Path], typer.Argument(help=f"The test set. {shared.PAIR_FILES}", show_default=False)
    ],
    stores: Stores = None,
    memory: MemoryFiles = None,
    model: shared.ModelName = None,
    source: shared.Source = None,
    target: shared.Target = None,
    tokenize: Tokenize = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    split: shared.Split = "test",
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
    *,
    options: dict[str, Any],
) -> None:
    """Score the model alone and with its stores: BLEU, chrF, significance and speed."""
    from knnmt import evaluation

    settings = {"source": source, "target": target, "device": device, "precision": precision}
    with open_translator(model, stores, memory, threads=threads, **settings) as translator:
        pairs = shared.read_input(files, translator.model, split)
        result = evaluation.evaluate(translator, pairs, tokenize=tokenize, **options)
    print(json.dumps(result.to_json(), indent=2) if as_json else "\n".join(_scores(result)))


def tune(
    store: shared.Store,
    files: Annotated[
        list[Path] | None,
        typer.Argument(help=f"Pairs that are not in the store. {shared.PAIR_FILES}"),
    ] = None,
    paper: Annotated[
        bool, typer.Option("--paper", help="Search k, T and lambda for the paper's fixed rule.")
    ] = False,
    k: Annotated[
        list[int] | None, typer.Option("--k", help="With --paper, a k to try. Repeatable.")
    ] = None,
    knn_temperature: Annotated[
        list[float] | None, typer.Option(help="With --paper, a T to try. Repeatable.")
    ] = None,
    knn_weight: Annotated[
        list[float] | None, typer.Option(help="With --paper, a lambda to try. Repeatable.")
    ] = None,
    tokenize: Tokenize = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the result, and change nothing.")
    ] = False,
    reset: Annotated[
        bool, typer.Option("--reset", help="Go back to the rule that the store fits for itself.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="The store's model, if its folder has moved.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option("--from", help="The set's source language, if it is not the store's."),
    ] = None,
    split: shared.Split = "valid",
    device: shared.Device = "auto",
    precision: shared.Precision = "auto",
    threads: shared.Threads = None,
) -> None:
    """Fit a store's mixing rule to a development set, and save it in the store."""
    from knnmt import tuning
    from knnmt.store import Datastore
    from knnmt.translator import Translator

    wanted = {"ks": k, "temperatures": knn_temperature, "weights": knn_weight, "tokenize": tokenize}
    grid: dict[str, Any] = {name: value for name, value in wanted.items() if value}
    if reset == bool(files) or (reset and (paper or dry_run)):
        raise InputError("Give either the files of a development set, or --reset alone.")
    if grid and not paper:
        raise InputError("--k, --knn-temperature, --knn-weight and --tokenize go with --paper.")
    settings: dict[str, Any] = {"device": device, "precision": precision, "threads": threads}
    opened = Datastore(store, **settings)  # a translator from another language cannot change it
    with Translator(model, store=opened, source=source, **settings) as translator, opened:
        if not files:
            opened.save_rule(None)
            shared.tell(f"{store} has fitted its own rule again.")
            return
        pairs = shared.read_input(files, translator.model, split)
        if paper:
            searched = tuning.search_grid(translator, pairs, **grid)
            print("\n".join(_grid(searched)))
            rule = searched.rule
        else:
            refitted = tuning.refit(translator, pairs)
            print("\n".join(_losses(refitted)))
            if not refitted.is_better:
                shared.tell("The store's rule does as well as the refitted one, so it stays.")
                return
            rule = refitted.rule
        if dry_run:
            shared.tell("Nothing was saved.")
            return
        opened.save_rule(rule)
    caution = " A fixed weight harms text that the store does not cover." * paper
    if translator.store is not opened:
        caution += f" The rule now applies to every source language, {opened.source} included."
    shared.tell(f"Saved the rule in {store}; `knnmt tune --reset` undoes that.{caution}")


def _table(rows: Sequence[Sequence[str]], left: int = 1) -> Iterator[str]:
    """The first `left` columns are aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        yield "  ".join(c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in cells).rstrip()


def _scores(result: Evaluation) -> Iterator[str]:
    def cells(score: Score) -> list[str]:
        p_value = "" if score.p_value is None else f"{score.p_value:.3f}"
        return [f"{score.value:.1f} ± {score.margin:.1f}", p_value]

    rows = [["Sources", "System", "Lines", "BLEU", "p", "chrF", "p", "Tokens/s"]]
    for name, part in result.parts.items():
        for system, scores in part.scores.items():
            speed = f"{result.tokens_per_second[system]:,.0f}" if name == "all" else ""
            figures = *cells(scores["BLEU"]), *cells(scores["chrF"]), speed
            rows.append([_PARTS[name], _SYSTEMS[system], f"{part.lines:,}", *figures])
    yield from _table(rows, left=2)
    if result.stored_sources == result.parts["all"].lines:
        yield "\nEvery source is in the store, so this says nothing of new text."
    yield ""
    for name, signature in result.signatures.items():
        yield f"{name:<10} {shared.printable(signature)}"


def _losses(result: Refit) -> Iterator[str]:
    fitted = result.pairs - result.judging_pairs
    yield f"Fitted on {fitted:,} pairs, and judged on {result.judging_pairs:,} others.\n"
    losses = {
        "model alone": result.model_loss,
        "the store's": result.current_loss,
        "refitted": result.loss,
    }
    yield from _table([["Rule", "Nats a token"], *([n, f"{v:.4f}"] for n, v in losses.items())])


def _grid(result: Grid) -> Iterator[str]:
    rule = result.rule
    yield f"Nats a token on {result.pairs:,} pairs, at the best lambda for each k and T:\n"
    rows = [["T \\ k", *map(str, result.ks)]]
    for temperature, losses in zip(result.temperatures, result.losses.min(axis=2).T, strict=True):
        rows.append([f"{temperature:g}", *(f"{loss:.3f}" for loss in losses)])
    yield from _table(rows)
    yield "\nAt the best k and T for each lambda:\n"
    scores = {trial.weight: f"{trial.bleu:.2f}" for trial in result.trials}
    rows = [["lambda", "k", "T", "Nats", "BLEU", ""]]
    for place, weight in enumerate(result.weights):
        k, temperature, loss = result.likeliest(place)
        figures = str(k), f"{temperature:g}", f"{loss:.3f}", scores.get(weight, "")
        rows.append([f"{weight:g}", *figures, "chosen" * (weight == rule.weight)])
    yield from _table(rows)
    yield f"\nThe store's rule until now: BLEU {result.current_bleu:.2f}"
