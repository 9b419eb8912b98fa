"""`knnmt generate` and `knnmt interactive`: fairseq's two commands, with a store."""

import os
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import count, islice
from pathlib import Path
from typing import IO

import numpy as np

from knnmt.cli.fairseq_flags import model_settings, parse
from knnmt.corpus import read_lines, writing
from knnmt.errors import InputError
from knnmt.fairseq.batches import Batching
from knnmt.fairseq.data import Sentences, read_split
from knnmt.fairseq.decoder import SENTENCES_AHEAD, Decoder, Outputs, Sentence
from knnmt.fairseq.generation import Generation
from knnmt.fairseq.lines import Printer, Scorer
from knnmt.fairseq.loading import load_ensemble
from knnmt.models.fairseq.folder import infer_pair
from knnmt.models.fairseq.task import Frame
from knnmt.text.dictionary import EOS, post_process


class _Session:
    """What both commands make of their flags."""

    def __init__(self, args: Namespace) -> None:
        self.generation = Generation().updated(args.model_overrides | vars(args))
        post_process("", args.remove_bpe)  # refuses an unknown scheme before any work
        self.data = Path(args.data.split(os.pathsep)[0])
        if not self.data.is_dir():
            raise InputError(f"{self.data} is not a folder. DATA holds the dictionaries.")
        settings = model_settings(args)
        moses_languages = args.source_lang, args.target_lang
        if not all(moses_languages) and (pair := infer_pair(self.data)):
            settings |= {"source_lang": pair[0], "target_lang": pair[1]}
        paths = [Path(path) for path in args.path.split(os.pathsep)]
        ensemble = load_ensemble(paths, self.data, settings, moses_languages)
        model = ensemble.model
        self.decoder = Decoder(model, args.store, args.device, args.precision, args.threads)
        self.limits = replace(
            model,
            max_source_length=min(
                model.max_source_length, args.max_source_positions or sys.maxsize
            ),
            max_target_length=min(
                model.max_target_length, args.max_target_positions or sys.maxsize
            ),
        )
        self.tokenizer, self.task = ensemble.tokenizer, ensemble.tokenizer.task
        replacements = None if args.replace_unk is None else _read_replacements(args.replace_unk)
        self.printer = Printer(
            self.decoder, self.tokenizer, args.remove_bpe, args.print_alignment, replacements
        )
        shown = {
            "languages": f"{model.source}-{model.target}",
            "device": self.decoder.engine.device,
            "precision": self.decoder.engine.precision,
            "store": args.store,
            **asdict(self.generation),
        }
        _log("Settings: " + " ".join(f"{name}={value}" for name, value in shown.items()))
        _log("Scores are in base 2.")


def generate(argv: list[str]) -> None:
    """Translate binarised data, with the flags and output of fairseq-generate."""
    args = parse("generate", str(generate.__doc__), argv)
    if not 0 <= args.shard_id < args.num_shards:
        raise InputError(f"--shard-id must be less than --num-shards ({args.num_shards}).")
    session = _Session(args)
    raw = args.dataset_impl and args.dataset_impl == "raw"
    sources, targets = read_split(session.data, args.gen_subset, session.task, raw)
    if targets is None and (args.score_reference or args.prefix_size):
        raise InputError(f"{args.gen_subset} has no references to score or to take prefixes from.")
    if args.replace_unk is not None and sources.lines is None:
        raise InputError("--replace-unk needs the original words. Use --dataset-impl raw.")

    printer, finish = session.printer, session.tokenizer.target.decode
    scorer = Scorer(args.scoring, args.sacrebleu_tokenizer, args.sacrebleu_lowercase)
    scores_ids = args.scoring == "bleu" and args.remove_bpe is None and args.replace_unk is None
    sentences, tokens, started = 0, 0, time.perf_counter()
    with _output(args) as stream:
        batches = _batches(session, args, sources, targets)
        for batch, outputs in session.decoder.run(batches, session.generation):
            attention = printer.attention(outputs)
            for sentence, found in zip(batch, outputs, strict=True):
                number = sentence.number
                source = printer.source(sentence.source)
                reference = printer.target(sentence.target or (), escape_unk=True)
                if args.replace_unk is not None and sources.lines:
                    source = sources.lines[number]
                    reference = targets.lines[number] if targets and targets.lines else reference
                reference = finish(reference)
                printed = [
                    printer.hypothesis(number, output, next(attention), source.split())
                    for output in found
                ]
                if not args.quiet:
                    lines = [f"S-{number}\t{finish(source)}\n"]
                    lines += [] if targets is None else [f"T-{number}\t{reference}\n"]
                    stream.write("".join(lines + [each for each, _ in printed]).encode())
                best = found[0].tokens if found else []
                if scores_ids:
                    scorer.add_ids(best, sentence.target or ())
                else:
                    scorer.add(printed[0][1] if found else "", reference)
                sentences, tokens = sentences + 1, tokens + len(best)
        stream.flush()
        seconds = time.perf_counter() - started
        _log(
            f"Translated {sentences:,} sentences ({tokens:,} tokens) in {seconds:.1f}s "
            f"({sentences / seconds:.2f} sentences/s, {tokens / seconds:.2f} tokens/s)"
        )
        if targets is not None and sentences:
            closing = f"Generate {args.gen_subset} with beam={args.beam}: {scorer.result()}\n"
            stream.write(closing.encode())
            stream.flush()


def _batches(
    session: _Session, args: Namespace, sources: Sentences, targets: Sentences | None
) -> Iterator[list[Sentence]]:
    source_frame, target_frame = session.task.source_frame, session.task.target_frame
    longest = session.limits.max_source_length - _added(source_frame)
    lengths = np.minimum(sources.lengths, longest) if args.truncate_source else sources.lengths
    # fairseq shuffles any split but "test" before it sorts by length, seeded by seed + epoch.
    shuffle = np.random.RandomState((args.seed + 1) % 2**32).permutation
    batches = Batching(
        args.max_tokens or (None if args.batch_size else 12000),
        args.batch_size,
        args.required_batch_size_multiple or 1,
        args.skip_invalid_size_inputs_valid_test,
    ).batches(
        session.limits,
        lengths + _added(source_frame),
        None if targets is None else targets.lengths + _added(target_frame),
        None if args.gen_subset == "test" else shuffle(len(sources)),
    )

    def sentence(number: int) -> Sentence:
        source = sources[number]
        if len(source) > lengths[number]:
            source = [*source[: longest - 1], EOS]
        target = None if targets is None else target_frame.around(targets[number])
        return Sentence(
            number, source_frame.around(source), target, (target or [])[: args.prefix_size]
        )

    for batch in islice(batches, args.shard_id, None, args.num_shards):
        yield [sentence(number) for number in batch]


def interactive(argv: list[str]) -> None:
    """Translate lines of text, with the flags and output of fairseq-interactive."""
    args = parse("interactive", str(interactive.__doc__), argv)
    if args.score_reference:
        raise InputError("--score-reference needs references. Use knnmt generate.")
    session = _Session(args)
    batch_size = args.batch_size or (None if args.max_tokens else 1)
    batching = Batching(args.max_tokens, batch_size, 1, args.skip_invalid_size_inputs_valid_test)
    lines, size = read_lines(args.input), args.buffer_size or 1
    # Reading runs ahead of a thread that prints, so a pipe fills the engine and a person or a
    # program that waits for each answer still gets it at once.
    printing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as writer:
        for first in count(0, size):
            if not (buffer := list(islice(lines, size))):
                break
            printing.append(writer.submit(_start_buffer(session, batching, buffer, first)))
            while printing and (printing[0].done() or (len(printing) - 1) * size > SENTENCES_AHEAD):
                printing.popleft().result()
        for each in printing:
            each.result()


def _start_buffer(
    session: _Session, batching: Batching, lines: list[str], first: int
) -> Callable[[], None]:
    """Submits these lines, and returns the function that waits for them and prints them."""
    task, printer, started = session.task, session.printer, time.perf_counter()
    symbols = [session.tokenizer.source.encode(line.strip()) for line in lines]
    sources = [task.source_frame.around(task.source_dictionary.ids(text)) for text in symbols]
    lengths = np.array([len(source) for source in sources])
    pending: list[tuple[list[Sentence], Callable[[], Outputs]]] = []
    for rows in batching.batches(session.limits, lengths, first_number=first):
        batch = [Sentence(first + row, sources[row]) for row in rows]
        pending.append((batch, session.decoder.submit(batch, session.generation)))

    def print_buffer() -> None:
        blocks = {}
        for batch, wait in pending:
            outputs = wait()
            seconds = (time.perf_counter() - started) / len(lines)
            attention = printer.attention(outputs)
            for sentence, found in zip(batch, outputs, strict=True):
                number, words = sentence.number, symbols[sentence.number - first].split()
                block = f"S-{number}\t{printer.source(sentence.source)}\n"
                block += f"W-{number}\t{seconds:.3f}\tseconds\n"
                for output in found:
                    block += printer.hypothesis(number, output, next(attention), words)[0]
                blocks[number] = block
        sys.stdout.buffer.write("".join(blocks[number] for number in sorted(blocks)).encode())
        sys.stdout.buffer.flush()

    return print_buffer


def _added(frame: Frame) -> int:
    return len(frame.before) + len(frame.after) - 1


def _read_replacements(path: str) -> dict[str, str]:
    rows = [line.split() for line in read_lines(path) if line.strip()] if path else []
    if short := next((row for row in rows if len(row) < 2), None):
        raise InputError(f"{path}: expected a source and a target word, got only {short[0]!r}.")
    return {row[0]: row[1] for row in rows}


@contextmanager
def _output(args: Namespace) -> Iterator[IO[bytes]]:
    if args.results_path is None:
        yield sys.stdout.buffer
        return
    folder = Path(args.results_path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    with writing(folder / f"generate-{args.gen_subset}.txt") as stream:
        yield stream


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
