"""The commands and calls on which knnmt must agree with fairseq. Both run this same code."""

import re
import shlex
from typing import NamedTuple

import torch

from .checkpoints import TEXT, VARIANTS, make_folder


class Case(NamedTuple):
    variant: str
    flags: str
    kept: str = "H"  # the kinds of line that are compared; G is the closing one
    command: str = "generate"


TASK_FLAGS = {
    "language_prefix": "--task translation_multi_simple_epoch --lang-pairs de-en,fr-en,de-fr"
    " --encoder-langtok src --decoder-langtok",
    "language_start": "--task translation_multi_simple_epoch --lang-pairs de-en,fr-en,de-fr"
    " --encoder-langtok tgt --decoder-langtok --lang-tok-replacing-bos-eos"
    " --lang-tok-style mbart --langs fr,en,de",
    "network_per_pair": "--task multilingual_translation --lang-pairs de-en,fr-en,de-fr"
    " --encoder-langtok src --decoder-langtok",
    "mbart": "--task translation_from_pretrained_bart --langs de,en,fr",
}
SEARCHES = [
    f"--beam {beam} --nbest {beam} --lenpen {lenpen}"
    for beam, lenpen in [(1, 1), (4, 0.6), (5, 1), (1, 0.6), (4, 1), (5, 0.6)]
]
ENSEMBLE = "--path {folder}/model.pt:{root}/second/model.pt"
TEXT_FLAGS = "--tokenizer moses --bpe subword_nmt --bpe-codes {folder}/code"
THREE = "--beam 3 --nbest 3"

CASES = [
    *(Case(variant, search) for variant in VARIANTS for search in SEARCHES[:3]),
    *(Case("standard", search) for search in SEARCHES[3:]),
    *(Case("standard", f"{ENSEMBLE} {search}") for search in SEARCHES),
    *(
        Case("standard", f"{THREE} {flags}")
        for flags in [
            "--unkpen 1.5",
            "--unkpen -1",
            "--unnormalized --lenpen 2",
            "--min-len 7",
            "--min-len 0",
            "--max-len-b 2",
            "--temperature 0.6",
            f"--temperature 1.7 {ENSEMBLE}",
            "--prefix-size 2",
            "--prefix-size 1 --min-len 4",
            "--prefix-size 5",
            "--prefix-size 3 --max-len-b 2",
            "--diversity-rate 0.4",
            "--model-overrides "
            "\"{{'encoder_layers_to_keep': '0', 'decoder_layers_to_keep': '1'}}\"",
        ]
    ),
    *(
        Case("standard", f"--gen-subset valid --beam 2 --unkpen -3 {flags}", "HG")
        for flags in [
            "--max-len-a 0.8 --max-len-b 1 --batch-size 4",
            "--max-len-a 1 --max-len-b 0 --max-tokens 30",
        ]
    ),
    Case("standard", "--max-source-positions 7 --skip-invalid-size-inputs-valid-test"),
    Case("standard", "--max-source-positions 4 --truncate-source", "SH"),
    Case("standard", "--beam 2 --nbest 2 --print-alignment", "STHDPAG"),
    Case("standard", f"--beam 2 --print-alignment {ENSEMBLE}", "HA"),
    Case("standard", "--beam 2 --max-len-b 3 --print-alignment soft", "HA"),
    Case("standard", "--score-reference --print-alignment --lenpen 0.5 --temperature 2", "HPAG"),
    Case("standard", f"--score-reference {ENSEMBLE}", "HP"),
    Case("standard", "--prefix-size 5 --remove-bpe --tokenizer moses --scoring sacrebleu", "STHDG"),
    Case("standard", f"--prefix-size 5 --remove-bpe --quiet {TEXT_FLAGS}", "STHDPG"),
    Case("standard", "--remove-bpe sentencepiece", "STHD"),
    Case("standard", f"{TEXT_FLAGS} --beam 2 --nbest 2 --print-alignment", "SHDPA", "interactive"),
    Case(
        "standard",
        f"{TEXT_FLAGS} --remove-bpe --buffer-size 3 --batch-size 2 --max-len-a 0.5 --max-len-b 1",
        "SHD",
        "interactive",
    ),
    *(Case(variant, "--beam 2 --remove-bpe", "STHPG") for variant in TASK_FLAGS),
    # fairseq cannot score with a network for each pair.
    *(Case(name, "--score-reference", "P") for name in TASK_FLAGS if name != "network_per_pair"),
    *(Case(variant, f"{TEXT_FLAGS} --beam 2", "SHD", "interactive") for variant in TASK_FLAGS),
]


def name_of(case):
    return f"{case.command} {case.variant} {case.flags}"


def make_folders(root):
    for variant in VARIANTS:
        make_folder(root / variant, variant)
    return root


def argv_of(case, root):
    # fairseq-fixed drops sentences unless the batch size multiple is 1.
    flags = "{folder} --path {folder}/model.pt -s de -t en --cpu --max-len-b 10 --num-workers 0"
    flags += f" --required-batch-size-multiple 1 {TASK_FLAGS.get(case.variant, '')} {case.flags}"
    flags += " --input {folder}/input.txt" * (case.command == "interactive")
    return [word.format(folder=root / case.variant, root=root) for word in shlex.split(flags)]


def kept_lines(output, kinds):
    """Without log lines, and with long scores shortened."""
    starts = tuple("Generate " if kind == "G" else f"{kind}-" for kind in kinds)
    lines = [line for line in output.split("\n") if line.startswith(starts)]
    return [re.sub(r"(\.\d{4})\d+(?![\de])", r"\1", line) for line in lines]


def call_api(root, from_pretrained, generator_class, search):
    """The results of the Python classes, as plain lists."""
    hub = from_pretrained(str(root / "standard"), tokenizer="moses", bpe="subword_nmt")
    both = from_pretrained(str(root / "standard"), "model.pt:../tied_output/model.pt")
    sources = [hub.encode(text) for text in TEXT]
    short = {"max_len_b": 8}
    results = {
        "encode": [ids.tolist() for ids in sources],
        "apply_bpe": [hub.apply_bpe(hub.tokenize(text)) for text in TEXT],
        "translate": hub.translate(TEXT, **short),
        "translate one": hub.translate(TEXT[0], beam=4, lenpen=0.6, unkpen=2, **short),
        "sample": hub.sample(TEXT, **short),
        "ensemble": both.translate(["ha@@ t an", "en ."], **short),
        "generate": plain(hub.generate(sources, beam=2, unnormalized=True, **short)),
        "generate one": plain([hub.generate(sources[0], beam=2, **short)]),
    }

    rows = [[1, 1, 1, 7, 9, 2], [5, 12, 6, 20, 8, 2], [1, 1, 1, 1, 11, 2]]
    lengths = torch.tensor([3, 6, 2])
    sample = {"net_input": {"src_tokens": torch.tensor(rows), "src_lengths": lengths}}

    def generate(models=hub.models, sample=sample, prefix=None, start=None, **settings):
        generator = generator_class(models, hub.tgt_dict, **{"beam_size": 3, **short, **settings})
        return generator.generate(models, sample, prefix_tokens=prefix, bos_token=start)

    # fairseq 0.12.2 counts the source without eos; fairseq-fixed takes the caller's word for it.
    every = {"net_input": {"src_tokens": torch.tensor(rows), "src_lengths": lengths - 1}}
    same_length = search.LengthConstrainedBeamSearch(hub.tgt_dict, 1, 0, 1, 0)
    return results | {
        "attention": plain(generate(beam_size=1, max_len_b=3, start=7), attention=True),
        "ensemble attention": plain(generate(both.models, beam_size=1, max_len_b=3), True),
        "padded width": plain(generate(max_len_a=0.5, max_len_b=0, min_len=3)),
        "max_len": plain(generate(max_len=4, normalize_scores=False, unk_penalty=1)),
        "ragged prefix": plain(generate(prefix=torch.tensor([[5, 6], [8, 1], [1, 1]]), min_len=2)),
        "other eos": plain(generate(eos=9)),
        "suppressed": plain(generate(tokens_to_suppress=["an", "w", "a@@", "t", "e"])),
        "source length": plain(
            generate(sample=every, match_source_len=True, search_strategy=same_length)
        ),
        "source length as a cap": plain(generate(sample=every, match_source_len=True)),
        "siblings": plain(generate(search_strategy=search.DiverseSiblingsSearch(hub.tgt_dict, 1))),
        "top 1": plain(generate(beam_size=2, search_strategy=search.Sampling(hub.tgt_dict, 1))),
    }


def plain(batch, attention=False):
    keys = ["score", "positional_scores", *["attention"] * attention]
    return [
        [
            [
                each["tokens"].tolist(),
                *(each[key].double().round(decimals=4).tolist() for key in keys),
            ]
            for each in found
        ]
        for found in batch
    ]
