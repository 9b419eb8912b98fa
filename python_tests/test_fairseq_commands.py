import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from fairseq_oracle.cases import kept_lines
from fairseq_oracle.checkpoints import make_folder, write_side, write_split

from knnmt import Datastore
from knnmt.cli import generate as commands
from knnmt.engine import Engine, Force
from knnmt.errors import InputError, StoreError
from knnmt.fairseq import SequenceGenerator, TransformerModel, search
from knnmt.fairseq.batches import Batching
from knnmt.fairseq.data import read_data_bin
from knnmt.models import load_model

KNNMT = [sys.executable, "-m", "knnmt"]
COPYING = {"k": 1, "knn_temperature": 1.0, "knn_weight": 0.99}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_folder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def hub(folder):
    return TransformerModel.from_pretrained(folder, threads=1)


@pytest.fixture
def run(folder, capsys):
    def run(flags, kinds="H", command="generate"):
        argv = [str(folder), "--path", str(folder / "model.pt"), "--threads", "1"]
        getattr(commands, command)([*argv, "--max-len-b", "12", *flags.split()])
        return [line.split("\t") for line in kept_lines(capsys.readouterr().out, kinds)]

    return run


@pytest.mark.parametrize("count", [1, 7, 11, 873])
def test_as_many_lines_come_out_as_go_in(folder, hub, run, count):
    sources = write_split(folder, f"some{count}", count)["de"]
    lines = [hub.src_dict.string(ids) if number % 5 else "" for number, ids in enumerate(sources)]
    (folder / "lines").write_text("".join(f"{line}\n" for line in lines))
    expected = [f"D-{number}" for number in range(count)]

    generated = run(f"--gen-subset some{count} --batch-size 20 --beam 2", "D")
    typed = run(f"--input {folder}/lines --buffer-size 3 --beam 2", "D", "interactive")

    assert sorted(row[0] for row in generated) == sorted(expected)
    assert [row[0] for row in typed] == expected
    assert [row[2] for row in typed] == hub.translate(lines, beam=2, max_len_b=12)


def test_shards_share_out_the_batches(run):
    whole = run("--gen-subset valid --batch-size 3")
    parts = [
        run(f"--gen-subset valid --batch-size 3 --num-shards 2 --shard-id {n}") for n in (0, 1)
    ]
    assert all(parts) and sorted(parts[0] + parts[1]) == sorted(whole)


def test_full_batches_are_a_multiple_of_the_required_size(folder):
    batches = Batching(max_tokens=100, size_multiple=8).batches(
        load_model(folder, None, None), np.array([5] * 21 + [30] * 6)
    )
    assert [len(batch) for batch in batches] == [16, 5, 3, 3]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lm-path lm.pt", "--lm-path"),
        ("--constraints", "--constraints"),
        ("--retain-dropout", "--retain-dropout"),
        ("--fp16", "--fp16"),
        ("--user-dir plugins", "--user-dir"),
        ("--no-such-flag=3", "--no-such-flag"),
        ("--model-overrides {'use_knn_datastore':True}", "use_knn_datastore"),
        ("--remove-bpe other", "--remove-bpe"),
        ("--sampling", "--nbest"),
        ("--sampling-topk 3", "sampling"),
        ("--beam five", "--beam"),
        ("--min-len 13", "min_len"),
        ("--k 4", "need a store"),
        ("--max-source-positions 3", "--skip-invalid-size-inputs-valid-test"),
        ("--gen-subset absent", "no absent.de-en.de"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(run, flags, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        run(flags)


def test_sampling_follows_the_seed(run):
    first, again, other = (run(f"--sampling --nbest 5 --seed {seed}") for seed in (3, 3, 4))
    assert first == again != other


def test_the_ngram_ban_and_diverse_groups_reach_the_search(run):
    def repeats(flags):
        rows = [row[2].split() for row in run(f"--min-len 12 {flags}")]
        return any(len(set(row)) < len(row) for row in rows)

    assert repeats("") and not repeats("--no-repeat-ngram-size 1")
    diverse = "--beam 4 --nbest 4 --diverse-beam-groups 2 --diverse-beam-strength"
    assert run(f"{diverse} 0") != run(f"{diverse} 5")


def test_unknown_words_are_replaced_by_their_aligned_source(folder, run):
    words = ["Anna", "hat", "Öl"]
    (folder / "plain.de-en.de").write_text(" ".join(words) + "\n")
    (folder / "lexicon").write_text("Anna Anne\nÖl oil\nhat has\n")
    flags = "--gen-subset plain --unkpen -9 --max-len-b 4 --beam 1 --print-alignment"
    (_, _, plain), (_, pairs) = run(flags, "HA")
    assert plain == "<unk> <unk> <unk> <unk>"
    sources = [int(pair.split("-")[0]) for pair in pairs.split()]
    assert run(f"{flags} --replace-unk")[0][2].split() == [words[n] for n in sources]
    translated = run(f"{flags} --replace-unk {folder}/lexicon")[0][2].split()
    assert translated == [["Anne", "has", "oil"][n] for n in sources]


def test_results_go_to_a_file(run, tmp_path):
    assert run(f"--results-path {tmp_path}/out") == []
    written = kept_lines((tmp_path / "out" / "generate-test.txt").read_text(), "HG")
    assert [line.split("\t") for line in written] == run("", "HG")


def test_interactive_answers_each_line_before_the_next(folder):
    argv = [*KNNMT, "interactive", folder, "--path", folder / "model.pt", "--threads", "1"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(argv, text=True, **pipes) as process:
        for number in range(2):
            print("hat an", file=process.stdin, flush=True)
            starts = [process.stdout.readline().split("\t")[0] for _ in range(5)]
            assert starts == [f"{kind}-{number}" for kind in "SWHDP"]
        _, log = process.communicate()
    assert process.returncode == 0
    assert "precision=float32" in log and "exact=True" in log


@pytest.fixture(scope="module")
def store(folder, tmp_path_factory):
    """Of the test split, built from a checkpoint that has no dictionaries beside it."""
    place = tmp_path_factory.mktemp("store")
    shutil.copy(folder / "model.pt", place / "best.pt")
    build = ["build", "--model", place / "best.pt", "--store", place / "s", folder]
    exact = "--split test --precision float32 --key-dtype float32 --threads 1"
    subprocess.run([*KNNMT, *build, *exact.split()], check=True)
    return place / "s"


def test_a_store_of_the_references_gives_the_references(run, store):
    rows = run(f"--store {store} --beam 1 --k 1 --knn-temp 1 --lmbda 0.99", "TH")
    hypotheses = [row[-1] for row in rows[1::2]]
    assert hypotheses == [row[-1].replace("<<unk>>", "<unk>") for row in rows[::2]]
    assert hypotheses != [row[-1] for row in run("")]


def test_k_temperature_and_weight_give_the_papers_rule(folder, run, store):
    engine = Engine(load_model(folder, None, None), precision="float32", threads=1)

    def forced(split, count):
        sides = write_split(folder, split, count, older=split == "valid")
        forces = [
            Force(*pair, keys=True, scores=True) for pair in zip(*sides.values(), strict=True)
        ]
        traces = list(engine.run(forces))
        keys = np.concatenate([trace.keys for trace in traces])
        return keys, np.concatenate(sides["en"]), np.concatenate([t.log_probs for t in traces])

    keys, values, _ = forced("test", 4)
    queries, targets, log_probs = forced("valid", 16)
    distances = ((queries[:, None] - keys) ** 2).sum(-1)
    nearest = np.argsort(distances)[:, :5]
    weights = np.exp(-np.take_along_axis(distances, nearest, 1) / 7)
    knn = (weights * (values[nearest] == targets[:, None])).sum(1) / weights.sum(1)

    flags = "--gen-subset valid --score-reference --k 5 --knn-temperature 7 --knn-weight 0.4"
    rows = sorted(run(f"--store {store} {flags}", "P"), key=lambda row: int(row[0][2:]))
    printed = [float(score) for row in rows for score in row[1].split()]
    np.testing.assert_allclose(printed, np.log2(0.4 * knn + 0.6 * np.exp(log_probs)), atol=1e-3)


def test_both_classes_take_a_store(folder, tmp_path):
    pairs = [("hat an", "Öl, Straße."), ("ten", "anna's hat")]
    store = Datastore.build(tmp_path / "s", pairs, model=str(folder), raw_text=True, threads=1)
    text = {"tokenizer": "moses", "bpe": "subword_nmt"}
    hub = TransformerModel.from_pretrained(folder, store=tmp_path / "s", **text, **COPYING)
    generator = SequenceGenerator(hub.models, hub.tgt_dict, store=store, **COPYING)
    sample = {"net_input": {"src_tokens": hub.encode("ten")[None]}}

    assert hub.translate(["hat an", "ten"], beam=1) == [target for _, target in pairs]
    assert hub.decode(generator.generate(None, sample)[0][0]["tokens"]) == "anna's hat"
    assert hub.score("ten", "anna's hat")["score"] > -0.1 > hub.score("ten", "hat hat")["score"]
    with pytest.raises(StoreError):
        TransformerModel.from_pretrained(make_folder(tmp_path / "other", "second"), store=store)


def test_token_ids_above_65535_survive_a_data_bin_and_a_store(tmp_path):
    folder = make_folder(tmp_path / "model")
    checkpoint = torch.load(folder / "model.pt", weights_only=False)
    for name in ("decoder.embed_tokens.weight", "decoder.output_projection.weight"):
        checkpoint["model"][name] = checkpoint["model"][name].repeat(2600, 1)[:70_000]
    torch.save(checkpoint, folder / "model.pt")
    (folder / "dict.en.txt").write_text("".join(f"w{n} 1\n" for n in range(4, 70_000)))
    write_side(folder / "train.de-en.de", [[8, 9, 2]])
    write_side(folder / "train.de-en.en", [[69_999, 65_536, 40_000, 2]], dtype="<i4")
    model = load_model(folder, None, None)
    pairs = read_data_bin(folder, model)
    store = Datastore.build(tmp_path / "s", pairs, model=model, raw_text=True, threads=1)

    hub = TransformerModel.from_pretrained(folder, store=store, **COPYING)
    assert hub.translate("hat an", beam=1, max_len_b=5) == "w69999 w65536 w40000"


def test_hypotheses_are_ordinary_dicts(hub):
    def fresh():
        return hub.generate(hub.encode("hat an"), beam=1)[0]

    for copy in [
        dict(fresh()),
        {**fresh()},
        dict(fresh().items()),
        pickle.loads(pickle.dumps(fresh())),
    ]:
        assert copy.keys() == {"tokens", "score", "attention", "alignment", "positional_scores"}
        assert copy["attention"].shape == (3, len(copy["tokens"]))


def test_samples_differ_between_calls_and_follow_torchs_seed(hub):
    def draw():
        return hub.sample(["hat an"] * 6, sampling=True, max_len_b=9)

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first != second and len(set(first)) > 1


def test_the_classes_refuse_what_they_cannot_honour(hub):
    class Custom(search.BeamSearch):
        pass

    sample = {"net_input": {"src_tokens": torch.tensor([[8, 2]])}}
    generator = SequenceGenerator(hub.models, hub.tgt_dict)
    for cause, call in {
        "len_penalty": lambda: hub.translate("hat", len_penalty=2),
        "lm_model": lambda: SequenceGenerator(hub.models, hub.tgt_dict, lm_model=object()),
        "Custom": lambda: SequenceGenerator(hub.models, hub.tgt_dict, search_strategy=Custom(None)),
        "constraints": lambda: generator.generate(None, sample, constraints=torch.ones(1, 3)),
        "pad": lambda: generator.generate(None, sample, prefix_tokens=torch.tensor([[1, 5]])),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()
