"""The flags of fairseq-generate and fairseq-interactive: each is honoured, harmless or refused."""

import argparse
import ast
import os
from dataclasses import fields
from typing import Any, NoReturn

from knnmt.corpus import read_lines
from knnmt.errors import InputError
from knnmt.fairseq.generation import Generation
from knnmt.models.fairseq.settings import Settings
from knnmt.options import value_type

# What other kNN-MT toolkits call the same settings.
_ALIASES = {
    "k": ["--knn-k", "--knn-topk", "--num-neighbors"],
    "knn_temperature": ["--knn-temp", "--temperature-value"],
    "knn_weight": ["--lmbda", "--knn-lambda", "--knn-lambda-value", "--lambda-value"],
    "nprobe": ["--probe", "--knn-nprobe"],
}
# Flags that become settings of the model: those with a value, then switches.
_MODEL_VALUES = {
    "task": "Default: the checkpoint's.",
    "tokenizer": "moses or space.",
    "bpe": "fastbpe, subword_nmt or sentencepiece.",
    "bpe_codes": "The codes file of fastbpe or subword_nmt.",
    "bpe_separator": "Marks a piece that is not a word's last.",
    "sentencepiece_model": "The model file of sentencepiece.",
    **dict.fromkeys(
        (
            *("langs", "lang_pairs", "lang_dict", "lang_tok_style", "encoder_langtok"),
            *("langtoks_specs", "fixed_dictionary", "source_dict", "target_dict"),
        ),
        "As in multilingual training. Default: the checkpoint's.",
    ),
}
_MODEL_SWITCHES = (
    *("moses_no_dash_splits", "moses_no_escape"),
    *("decoder_langtok", "lang_tok_replacing_bos_eos", "prepend_bos"),
)
# These never change fairseq's results either.
_HARMLESS_VALUES = (
    *("log-format", "log-interval", "num-workers", "data-buffer-size", "empty-cache-freq"),
    *("left-pad-source", "sampling-method", "sampling-temperature", "upsample-primary"),
)
_HARMLESS_SWITCHES = ("no-progress-bar", "no-early-stop", "no-beamable-mm")
_ADVICE = {
    **dict.fromkeys(
        ("--fp16", "--bf16", "--memory-efficient-fp16", "--memory-efficient-bf16", "--amp"),
        "Leave it out for float32, or use --precision int8 for speed.",
    ),
    "--user-dir": "knnmt runs no plug-ins; leave it out if the network is fairseq's Transformer.",
    **dict.fromkeys(
        ("--dstore-filename", "--knn-datastore-path", "--datastore", "--knn-index-path"),
        "Convert the store with knnmt import, and give it as --store.",
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def parse(command: str, description: str, argv: list[str]) -> argparse.Namespace:
    parser = _Parser(f"knnmt {command}", usage="%(prog)s DATA --path FILE [flags]")
    parser.description = description
    _add_model(parser.add_argument_group("model and text"))
    _add_search(parser.add_argument_group("search and retrieval"))
    _add_data(parser.add_argument_group("input and output"), command)
    for flag in _HARMLESS_VALUES:
        parser.add_argument(f"--{flag}", help=argparse.SUPPRESS)
    for flag in _HARMLESS_SWITCHES:
        parser.add_argument(f"--{flag}", action="store_true", help=argparse.SUPPRESS)

    args, others = parser.parse_known_args(argv)
    if others:
        flag = next((word for word in others if word.startswith("-")), others[0]).partition("=")[0]
        advice = _ADVICE.get(flag, f"Leave it out; knnmt {command} --help lists those that are.")
        raise InputError(f"{flag} is not supported. {advice}")
    if args.sampling and args.nbest != args.beam:
        raise InputError("--sampling needs --nbest equal to --beam.")
    if args.sampling and args.sampling_temperature:  # early versions of fairseq sampled with it
        raise InputError("--sampling-temperature does not apply to --sampling. Use --temperature.")
    return args


def model_settings(args: argparse.Namespace) -> Settings:
    """As in fairseq, text handling comes from the flags alone, never from the checkpoint."""
    names = (*_MODEL_VALUES, *_MODEL_SWITCHES, "source_lang", "target_lang")
    given = {name: value for name in names if (value := getattr(args, name))}
    if os.path.isfile(given.get("lang_pairs", "")):  # noqa: PTH113 (a long list is no valid path)
        given["lang_pairs"] = "".join(read_lines(given["lang_pairs"]))
    text = ("tokenizer", "bpe", "moses_no_dash_splits", "moses_no_escape")
    return args.model_overrides | dict.fromkeys(text) | given


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _dict_literal(text: str) -> dict[str, Any]:
    try:
        value = ast.literal_eval(text)
    except ValueError, SyntaxError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a dict, got {text!r}")
    return value


def _add_model(group: Any) -> None:
    add = group.add_argument
    add("data", metavar="DATA", help="The folder of the dictionaries and the binarised data.")
    add("--path", required=True, help="A checkpoint, or an ensemble as a.pt:b.pt.")
    add("-s", "--source-lang", metavar="LANG", help="Default: from the data or the checkpoint.")
    add("-t", "--target-lang", metavar="LANG")
    add("--model-overrides", type=_dict_literal, default={}, metavar="DICT")
    for name, help in _MODEL_VALUES.items():
        add(_flag(name), metavar="X", help=help)
    for name in _MODEL_SWITCHES:
        add(_flag(name), action="store_true")
    add("--max-source-positions", type=_count, metavar="N", help="Longer sources are invalid.")
    add("--max-target-positions", type=_count, metavar="N", help="Longer references are invalid.")
    add("--device", default="auto", help="auto, cpu or cuda.")
    add("--cpu", dest="device", action="store_const", const="cpu")
    add("--precision", default="float32", help="float32 (default), int8 or auto.")
    add("--threads", type=_count, metavar="N", help="Default: every core.")


def _add_search(group: Any) -> None:
    add = group.add_argument
    add("--store", help="A store built with the same model.")
    for setting in fields(Generation):
        name, kind = setting.name, value_type(setting)
        details: dict[str, Any] = {"default": setting.default, "help": setting.metadata["help"]}
        if name == "print_alignment":
            details |= {"nargs": "?", "const": "hard", "choices": ["hard", "soft"]}
        elif kind is bool:
            details["action"] = argparse.BooleanOptionalAction if setting.default else "store_true"
        else:
            details |= {"type": kind, "metavar": kind.__name__[0].upper()}
        add(_flag(name), *_ALIASES.get(name, ()), **details)


def _add_data(group: Any, command: str) -> None:
    add = group.add_argument
    add("--remove-bpe", "--post-process", nargs="?", const="subword_nmt", metavar="SCHEME")
    add("--replace-unk", nargs="?", const="", metavar="FILE", help="Copy the aligned source word.")
    add("--batch-size", "--max-sentences", type=_count, metavar="N", help="Affects the length cap.")
    add("--max-tokens", type=_count, metavar="N", help="Affects the length cap.")
    add("--required-batch-size-multiple", type=_count, default=8, metavar="N")
    add("--skip-invalid-size-inputs-valid-test", action="store_true")
    add("--dataset-impl", choices=["raw", "lazy", "cached", "mmap"], help="Default: as found.")
    if command == "interactive":
        add("--input", default="-", metavar="FILE", help="Default: standard input.")
        add("--buffer-size", type=_count, default=1, metavar="N", help="Lines to read at once.")
        return
    add("--gen-subset", default="test", metavar="SPLIT")
    add("--prefix-size", type=_count, default=0, metavar="N", help="Force the reference's start.")
    add("--truncate-source", action="store_true", help="Cut sources at the longest allowed.")
    add("--num-shards", "--distributed-world-size", type=_count, default=1, metavar="N")
    add("--shard-id", "--distributed-rank", type=_count, default=0, metavar="N")
    add("--scoring", choices=["bleu", "sacrebleu", "chrf"], default="bleu")
    add("--sacrebleu", dest="scoring", action="store_const", const="sacrebleu")
    add("--sacrebleu-tokenizer", default="13a", choices=["none", "13a", "intl", "zh", "char"])
    add("--sacrebleu-lowercase", action="store_true")
    add("--quiet", action="store_true", help="Print only the closing score.")
    add("--results-path", metavar="FOLDER", help="Write FOLDER/generate-SPLIT.txt.")
