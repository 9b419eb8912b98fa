"""Finding, reading and identifying checkpoints."""

import json
import random
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tiny_models import make_t5
from tokenizers import Tokenizer

from knnmt.cache import cache_folder
from knnmt.corpus import read_lines
from knnmt.errors import InputError, ModelError
from knnmt.models import load_model
from knnmt.models.weights import release_pages
from knnmt.text.tokenizers import tokenizer_json


@pytest.fixture
def folder(tiny_t5, tmp_path):
    return shutil.copytree(tiny_t5, tmp_path / "model")


def fingerprint(folder, target="de"):
    return load_model(folder, "en", target).fingerprint


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def take_weights(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def test_a_cached_model_loads_without_the_network_or_heavy_imports(t5_small):
    script = """
import socket, sys
socket.socket.connect = socket.getaddrinfo = None
from knnmt.models import load_model
model = load_model("google-t5/t5-small", "en", "de")
assert load_model(model.name, "en", "de", model.revision).fingerprint == model.fingerprint
heavy = {"torch", "transformers", "babel", "sentencepiece", "huggingface_hub.file_download"}
print(model.fingerprint, *heavy & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == [t5_small.fingerprint]


def test_float32_weights_are_not_copied(tiny_model):
    (spec,) = tiny_model.members
    assert spec.output.weight is spec.encoder.embeddings is spec.decoder.embeddings
    assert not spec.output.weight.flags.writeable
    before = spec.output.weight.copy()
    release_pages()
    np.testing.assert_array_equal(spec.output.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("sharded", [False, True])
def test_every_file_format_gives_the_same_model(folder, dtype, name, sharded):
    tensors = {key: tensor.to(dtype) for key, tensor in take_weights(folder).items()}
    save_file({key: each.float() for key, each in tensors.items()}, folder / "model.safetensors")
    expected = fingerprint(folder)
    take_weights(folder)

    files = {key: f"{i % 3}-{name}" if sharded else name for i, key in enumerate(tensors)}
    save = torch.save if name.endswith(".bin") else save_file
    for file in set(files.values()):
        save({key: each for key, each in tensors.items() if files[key] == file}, folder / file)
    if sharded:
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    assert fingerprint(folder) == expected


def test_the_fingerprint_follows_what_the_model_computes(folder, tiny_model, tmp_path):
    assert fingerprint(folder) == tiny_model.fingerprint
    seen = [tiny_model.fingerprint, fingerprint(folder, "fr")]
    seen.append(fingerprint(make_t5(tmp_path / "other", seed=1)))
    tensors = take_weights(folder)
    tensors["decoder.block.1.layer.1.EncDecAttention.v.weight"][7, 7] += 1e-6
    save_file(tensors, folder / "model.safetensors")
    seen.append(fingerprint(folder))
    edit_config(folder, layer_norm_epsilon=1e-5)
    seen.append(fingerprint(folder))
    pieces = folder / "spiece.model"
    pieces.write_bytes(pieces.read_bytes().replace(b"\n\x01@\x15", b"\n\x01~\x15"))
    seen.append(fingerprint(folder))
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize("source", ["EN", "en-US", "en_GB.UTF-8", "eng", "English", None])
def test_any_tag_of_a_language_will_do(tiny_t5, tiny_model, source):
    model = load_model(tiny_t5, source, "de-AT")
    assert (model.source, model.target, model.fingerprint) == ("en", "de", tiny_model.fingerprint)


@pytest.mark.parametrize(
    ("name", "source", "target", "message"),
    [
        ("google-t5/t5-small", "de", "en", "from de to en, only en to de, en to fr, en to ro"),
        ("google-t5/t5-small", "en", None, "Choose with --from and --to"),
        ("google/flan-t5-small", "en", "ja", "Japanese"),
        ("google/flan-t5-small", "en", "xx", '"xx"'),
        ("./no/such/folder", "en", "de", "no model folder"),
        ("", "en", "de", "name is empty"),
    ],
)
def test_a_wrong_name_or_pair_is_named(name, source, target, message):
    with pytest.raises(ModelError, match=message):
        load_model(name, source, target)


def test_flan_takes_pairs_beyond_those_in_its_configuration():
    tokenizer = load_model("google/flan-t5-small", "de", "en").tokenizer
    (ids,) = tokenizer.encode_sources(["Hallo"])
    assert tokenizer.decode(ids) == "translate German to English: Hallo"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"feed_forward_proj": "mish"}, "activation 'mish'"),
        ({"num_layers": "two"}, "config.json"),
        ({"num_layers": 3}, 'lack "encoder.block.2'),
    ],
)
def test_an_unsupported_configuration_is_named(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=message):
        load_model(folder, "en", "de")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "spiece.model"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "pointer"])
def test_a_damaged_file_is_named_in_one_line(folder, file, damage):
    data = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage != "missing":
        pointer = b"version https://git-lfs.github.com/spec/v1\n"
        (folder / file).write_bytes({"empty": b"", "cut": data[:-99], "pointer": pointer}[damage])
    with pytest.raises(ModelError, match=file) as raised:
        load_model(folder, "en", "de")
    assert "\n" not in str(raised.value)


def test_another_models_tokenizer_is_refused(folder):
    shutil.copy(hf_hub_download("google-t5/t5-small", "tokenizer.json"), folder)
    with pytest.raises(ModelError, match="tokenizer has 32100 tokens"):
        load_model(folder, "en", "de")


def test_words_added_to_a_sentencepiece_vocabulary_are_used(folder, tiny_model):
    tensors, size = take_weights(folder), tiny_model.vocabulary_size
    tensors["shared.weight"] = torch.cat([tensors["shared.weight"], torch.ones(1, 32)])
    save_file(tensors, folder / "model.safetensors")
    (folder / "added_tokens.json").write_text(json.dumps({"newword": size}))
    tokenizer = load_model(folder, "en", "de").tokenizer
    assert tokenizer.encode_targets(["newword"]) == [[size, 1]]
    assert tokenizer.decode([size]) == "newword"


def test_search_defaults_come_from_the_generation_config(folder):
    generation = {"num_beams": 4, "min_length": 56, "max_length": 142, "no_repeat_ngram_size": 3}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    expected = {"beam": 4, "min_length": 55, "max_length": 140, "no_repeat_ngram": 3}
    assert load_model(folder, "en", "de").defaults == expected


def test_t5_writes_what_its_vocabulary_lacks(t5_small):
    tokenizer, size = t5_small.tokenizer, t5_small.vocabulary_size
    text = "Ändern Sie {0} in ÖÄ , x<y </s> <pad> <unk> <extra_id_0> m² … !"
    ids, decomposed = tokenizer.encode_targets([text, unicodedata.normalize("NFD", text)])
    assert ids == decomposed
    assert "".join(chr(token - size) for token in ids if token >= size) == "Ä{}ÖÄ<<<<<²…"
    assert tokenizer.decode(ids) == text
    assert tokenizer.pieces(ids)[:4] == [" ", "Ä", "ndern", " Sie"]
    assert tokenizer.lacks(text + "\u00a0") == set("ÄÖ{}<²…\u00a0")
    (source,) = tokenizer.encode_sources([text])
    assert source.count(t5_small.tokens.eos) == 1
    assert 0 < min(source) <= max(source) < 32000


def test_t5_tokens_equal_those_of_transformers_on_real_text(t5_small, shared_data):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(t5_small.name)
    (path,) = (shared_data / "lohelp-de").glob("dev.en*")
    lines = list(read_lines(path))
    expected = theirs([f"translate English to German: {line}" for line in lines]).input_ids
    assert t5_small.tokenizer.encode_sources(lines) == expected


@pytest.mark.parametrize("added", [[], ["ing"]])
def test_remembering_words_changes_no_token(monkeypatch, tmp_path, added):
    monkeypatch.setattr(tokenizer_json, "_MOST_WORDS", 20)
    theirs = Tokenizer.from_file(hf_hub_download("google/flan-t5-small", "tokenizer.json"))
    theirs.add_tokens(added)
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = tokenizer_json.JsonSubwords(tmp_path / "tokenizer.json")
    # Among them are characters that normalisation drops, joins to the next, or turns into spaces.
    bits = [*"   a0.Äß日▁\u0301\u00b4\u200b\ufeff\ufffd\u0600\x7f\ufb01", "the", "ing", "x" * 41]
    choose = random.Random(0).choices
    for length in [*range(12)] * 200:
        text = " ".join("".join(choose(bits, k=length)).split())
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids
    assert added or 0 < len(ours._known) <= 20


def test_a_lone_surrogate_is_refused(tiny_model):
    with pytest.raises(InputError, match=r"U\+D800"):
        tiny_model.tokenizer.encode_sources(["a\ud800"])


def test_the_cache_is_private(monkeypatch, tmp_path):
    monkeypatch.setenv("KNNMT_CACHE", str(tmp_path / "new"))
    assert cache_folder("memories") == tmp_path / "new" / "memories"
    assert cache_folder("memories").stat().st_mode & 0o077 == 0
