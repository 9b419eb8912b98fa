"""`knnmt unsupervised`: training without parallel text, and its stages."""

import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnmt.cli import arguments as shared
from knnmt.corpus.files import read_lines, writing

if TYPE_CHECKING:
    from knnmt.unsupervised.run import Status
    from knnmt.unsupervised.settings import Settings

commands = typer.Typer(help="Train a model from text in two languages, without translations.")


Text = Annotated[
    Path, typer.Argument(help="Text with a sentence on each line.", show_default=False)
]
Vec = Annotated[Path, typer.Argument(help="A .vec file.", show_default=False)]
Source = Annotated[str, typer.Option("--from", help="The first language, such as en.")]
Target = Annotated[str, typer.Option("--to", help="The second language, such as fr.")]
Output = Annotated[Path, typer.Option(help="The model's folder. An unfinished run there goes on.")]
Preset = Annotated[str, typer.Option(help="default, or paper for the settings of Artetxe et al.")]
Minutes = Annotated[float | None, typer.Option(help="The time for everything. Default: 20.")]
Iterations = Annotated[int | None, typer.Option(help="Stop after this many: a repeatable run.")]
Seed = Annotated[int | None, typer.Option(help="Seed for everything random. Default: 1.")]
Words = Annotated[int | None, typer.Option(help="The most words in each vocabulary.")]
Subwords = Annotated[int | None, typer.Option(help="Split words, with this many BPE merges.")]
Embeddings = Annotated[str | None, typer.Option(help="counts (the default) or skip-gram.")]
SeedWords = Annotated[
    str | None,
    typer.Option(help="What starts the mapping: identical (the default), numerals or none."),
]
Dictionary = Annotated[Path | None, typer.Option(help="Word pairs that start the mapping instead.")]


@commands.command()
def train(
    source_text: Text,
    target_text: Text,
    source: Source,
    target: Target,
    output: Output,
    minutes: Minutes = None,
    iterations: Iterations = None,
    preset: Preset = "default",
    method: Annotated[
        str | None, typer.Option(help="back-translation (the default), denoising or supervised.")
    ] = None,
    parallel: Annotated[
        list[Path] | None,
        typer.Option(help="Real pairs to learn from too. Give it twice for two aligned files."),
    ] = None,
    vectors: Annotated[
        tuple[Path, Path] | None, typer.Option(help="Your own .vec file for each language.")
    ] = None,
    mapped: Annotated[bool, typer.Option("--mapped", help="Those already share a space.")] = False,
    dictionary: Dictionary = None,
    seed_words: SeedWords = None,
    embeddings: Embeddings = None,
    words: Words = None,
    subwords: Subwords = None,
    batch: Annotated[int | None, typer.Option(help="Sentences in an update.")] = None,
    seed: Seed = None,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
) -> None:
    """From two text files to a model that translates both ways."""
    started = time.monotonic()
    from knnmt import unsupervised
    from knnmt.corpus import read_pairs
    from knnmt.unsupervised.stages import read_dictionary

    shared.tell("Reading the text and matching its words.")
    report = unsupervised.train(
        output,
        source_text,
        target_text,
        source=source,
        target=target,
        parallel=read_pairs(parallel, source, target) if parallel else (),
        vectors=vectors or (),
        mapped=mapped,
        dictionary=read_dictionary(dictionary) if dictionary else (),
        preset=preset,
        device=device,
        threads=threads,
        progress=_progress(),
        started=started,
        **_given(minutes=minutes, iterations=iterations, method=method, seed=seed, batch=batch),
        **_given(seed_words=seed_words, embeddings=embeddings, words=words, subwords=subwords),
    )
    _conclude(output, report)


@commands.command()
def distill(
    files: Annotated[list[Path], typer.Argument(help=f"Source and pivot. {shared.PAIR_FILES}")],
    teacher: Annotated[str, typer.Option(help="A model from the pivot to the target language.")],
    source: Source,
    pivot: Annotated[str, typer.Option(help="The language that the pairs and the teacher share.")],
    target: Target,
    output: Output,
    minutes: Minutes = None,
    iterations: Iterations = None,
    seed: Seed = None,
    device: shared.Device = "auto",
    threads: shared.Threads = None,
) -> None:
    """Train a student on a teacher's translations of the pivot side of some pairs."""
    from knnmt import Translator, unsupervised
    from knnmt.corpus import read_pairs

    shared.tell("The teacher is translating.")
    with Translator(teacher, source=pivot, target=target, threads=threads) as translator:
        report = unsupervised.distill(
            output,
            read_pairs(files, source, pivot),
            translator,
            source=source,
            device=device,
            threads=threads,
            progress=_progress(),
            **_given(minutes=minutes, iterations=iterations, seed=seed),
        )
    _conclude(output, report)


@commands.command("word-by-word")
def word_by_word(
    model: Annotated[Path, typer.Option(help="A folder that `train` made.")],
    text: Text = Path("-"),
    source: shared.Source = None,
    target: shared.Target = None,
) -> None:
    """Translate each word by its best match: the baseline."""
    from knnmt import unsupervised

    _write(unsupervised.word_by_word(model, read_lines(str(text)), source, target))


@commands.command()
def tokenize(text: Text = Path("-"), subwords: Subwords = None) -> None:
    """Print text as the tokens that a model would see."""
    from knnmt.unsupervised import stages

    _write(stages.tokenize(read_lines(str(text)), _settings("default", subwords=subwords)))


@commands.command()
def embed(
    text: Text,
    output: Vec,
    preset: Preset = "default",
    embeddings: Embeddings = None,
    words: Words = None,
    subwords: Subwords = None,
    seed: Seed = None,
    threads: shared.Threads = None,
) -> None:
    """Learn one language's word vectors."""
    from knnmt.unsupervised import stages, vectors

    settings = _settings(preset, embeddings=embeddings, words=words, subwords=subwords, seed=seed)
    learned = stages.embed(read_lines(str(text)), settings, threads)
    vectors.write_vectors(learned, str(output))


@commands.command("map")
def map_vectors(
    first: Vec,
    second: Vec,
    first_output: Vec,
    second_output: Vec,
    preset: Preset = "default",
    seed_words: SeedWords = None,
    dictionary: Dictionary = None,
    words: Words = None,
    seed: Seed = None,
) -> None:
    """Rotate two languages' vectors into one space."""
    from knnmt.unsupervised import stages, vectors

    settings = _settings(preset, seed_words=seed_words, words=words, seed=seed)
    pairs = stages.read_dictionary(dictionary) if dictionary else ()
    given = [vectors.read_vectors(path, settings.words) for path in (first, second)]
    mapping = stages.align(given[0], given[1], settings, pairs)
    vectors.write_vectors(mapping.first, first_output)
    vectors.write_vectors(mapping.second, second_output)
    shared.tell(f"Mapped from a seed of {shared.count(mapping.seed_size, 'pair')}.")


@commands.command("dictionary")
def induce(
    first: Vec,
    second: Vec,
    against: Annotated[
        Path | None, typer.Option(help="Print the precision against these word pairs instead.")
    ] = None,
    preset: Preset = "default",
    words: Words = None,
) -> None:
    """Print each word's best match, from mapped vectors."""
    from knnmt.unsupervised import stages, vectors

    settings = _settings(preset, words=words)
    ours, theirs = (vectors.read_vectors(path, settings.words) for path in (first, second))
    found = stages.induce(ours, theirs, settings.hints)
    if against:
        share, covered, listed = stages.precision(
            found, theirs.words, stages.read_dictionary(against)
        )
        print(f"Precision@1 {share:.1%} on the {covered:,} of {listed:,} words that are covered.")
    else:
        _write(f"{word}\t{match}" for word, match in found.items())


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _settings(preset: str, **settings: Any) -> Settings:
    """For a stage alone, which has no time limit to size its vocabulary by."""
    from knnmt.unsupervised.settings import Settings, choose_settings

    return choose_settings(preset, False, 0, **{"words": Settings.words} | _given(**settings))


def _write(lines: Iterable[str]) -> None:
    with writing("-") as output:
        output.writelines(f"{line}\n".encode() for line in lines)


def _progress() -> Callable[[Status], None]:
    """A line for each judgement. A terminal also sees the iterations in between."""
    live, shown = sys.stderr.isatty(), 0.0

    def show(status: Status) -> None:
        nonlocal shown
        minutes, seconds = divmod(round(status.seconds_left), 60)
        line = f"{status.progress:4.0%}  iteration {status.iteration:,}  loss {status.loss:.2f}  "
        line += f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        if judged := status.judgement:
            line += f"  round trip {judged.round_trip_bleu:.1f} BLEU  copied {judged.copy_rate:.0%}"
            print(line, file=sys.stderr)
        elif live and status.seconds > shown + 1:
            print(line, end="\x1b[K\r", file=sys.stderr, flush=True)
            shown = status.seconds

    return show


def _conclude(output: Path, report: dict[str, Any]) -> None:
    best = report["best"]
    shared.tell(
        f'Saved "{output}" as of iteration {best["iteration"]:,} of {report["iterations"]:,}: '
        f"round trip {best['round_trip_bleu']:.1f} BLEU, {best['copy_rate']:.0%} of words copied."
    )
