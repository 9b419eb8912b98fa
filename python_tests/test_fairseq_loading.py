import os
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import torch
from fairseq_oracle.checkpoints import SYMBOLS, TEXT, make_folder, write_side, write_split

from knnmt import Translator
from knnmt.errors import InputError, ModelError
from knnmt.fairseq import TransformerModel
from knnmt.fairseq.data import read_data_bin, read_split
from knnmt.models import load_model
from knnmt.text.dictionary import Dictionary


@pytest.fixture
def folder(tmp_path):
    return make_folder(tmp_path / "model")


def edit(folder, change):
    checkpoint = torch.load(folder / "model.pt", weights_only=False)
    change(checkpoint)
    torch.save(checkpoint, folder / "model.pt")


def test_a_folder_translates_as_the_hub_does_with_its_text_settings(folder):
    lines = [line for line in TEXT if line]
    hub = TransformerModel.from_pretrained(folder, tokenizer="moses", bpe="subword_nmt")
    ours = Translator(str(folder), precision="float32", threads=1)
    assert ours.translate(lines, exact=True, max_length=9) == hub.translate(lines, max_len_b=9)


def test_loading_imports_neither_torch_nor_fairseq(folder):
    code = (
        "import sys; from knnmt.fairseq import TransformerModel as T;"
        "T.from_pretrained(sys.argv[1]).translate('hat an');"
        "assert not {'torch', 'fairseq', 'omegaconf', 'hydra'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, folder], check=True)


def test_a_name_finds_the_same_model_from_anywhere(folder, tmp_path, monkeypatch):
    (tmp_path / "run 1").mkdir()
    shutil.copy(folder / "model.pt", tmp_path / "run 1" / "best.pt")
    monkeypatch.chdir(tmp_path)
    model = load_model("run 1/best.pt?data=model&moses_no_escape=true", None, None)
    monkeypatch.chdir("/")
    again = load_model(model.name, model.source, model.target)

    assert again.fingerprint == model.fingerprint == load_model(folder, "DE-at", "en").fingerprint
    assert again.tokenizer.source.encode("anna's") == "a@@ n@@ n@@ a ' s"


def test_numbered_checkpoints_are_an_ensemble(folder, tmp_path):
    (folder / "model.pt").rename(folder / "model1.pt")
    shutil.copy(make_folder(tmp_path / "other", "second") / "model.pt", folder / "model2.pt")
    assert len(load_model(folder, None, None).members) == 2
    (folder / "model2.pt").rename(folder / "older.pt")
    with pytest.raises(ModelError, match="Name one checkpoint"):
        load_model(folder, None, None)


@pytest.mark.parametrize(
    "setting",
    [
        {"arch": "fconv_iwslt_de_en"},
        {"arch": "transformer_lm"},
        {"arch": "levenshtein_transformer"},
        {"adaptive_softmax_cutoff": "10,20"},
        {"cross_self_attention": True},
        {"no_cross_attention": True},
        {"base_layers": 1},
        {"activation_fn": "relu_squared"},
        {"task": "translation_lev"},
        {"bpe": "gpt2"},
    ],
    ids=str,
)
def test_what_is_unsupported_is_refused_by_name(folder, setting):
    edit(folder, lambda checkpoint: vars(checkpoint["args"]).update(setting))
    ((name, value),) = setting.items()
    with pytest.raises(ModelError, match=f"{name}|{value}"):
        load_model(folder, None, None)


def test_an_unread_or_missing_weight_is_named(folder):
    name = "decoder.layers.0.adapter.weight"
    edit(folder, lambda checkpoint: checkpoint["model"].update({name: torch.ones(2)}))
    with pytest.raises(ModelError, match=name):
        load_model(folder, None, None)
    edit(folder, lambda checkpoint: checkpoint["model"].pop("encoder.layers.1.fc2.weight"))
    with pytest.raises(ModelError, match=r"lacks encoder.layers.1.fc2.weight"):
        load_model(folder, None, None)


def test_wrong_languages_and_dictionaries_are_refused(folder):
    with pytest.raises(ModelError, match="only de to en"):
        load_model(folder, "en", "de")
    (folder / "dict.en.txt").write_text("an 1\n")
    with pytest.raises(ModelError, match="27 target tokens, but the dictionary has 5"):
        load_model(folder, None, None)


def test_a_multilingual_model_takes_its_languages_from_the_caller(tmp_path):
    folder = make_folder(tmp_path, "language_prefix")
    with pytest.raises(ModelError, match="each one of de, en, fr"):
        load_model(folder, None, None)
    english, french = (load_model(folder, "de", target) for target in ("en-GB", "fr"))
    assert (english.tokens.forced, french.tokens.forced) == ((28,), (29,))
    assert english.fingerprint != french.fingerprint
    assert french.tokenizer.decode(french.tokenizer.encode_targets(["hat an"])[0]) == "hat an"


def test_a_checkpoint_with_a_foreign_callable_loads_without_running_it(folder, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    clean = load_model(folder, None, None).fingerprint
    edit(folder, lambda checkpoint: vars(checkpoint["args"]).update(hook=MakesFolder()))
    assert load_model(folder, None, None).fingerprint == clean
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["hat an, Öl-hat.", "anna's <pad> {x} 漢字", "Straße ☃"])
def test_targets_survive_characters_that_the_dictionary_lacks(folder, text):
    tokenizer = load_model(folder, None, None).tokenizer
    (ids,) = tokenizer.encode_targets([text])
    assert 3 not in ids and 1 not in ids
    assert "".join(tokenizer.pieces(ids)) == tokenizer.decode(ids)
    assert tokenizer.decode(ids).replace(" ", "") == text.replace(" ", "")
    assert tokenizer.lacks("hat ü, w{") == {"w", "{"}


def test_sentencepiece_ids_come_from_the_dictionary(folder):
    (folder / "code").unlink()
    with (folder / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT * 9), model_writer=file, vocab_size=23, model_type="bpe",
            minloglevel=2,
        )  # fmt: skip
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spm.model"))
    pieces = sorted(oracle.id_to_piece(index) for index in range(3, 23))
    for language, symbols in SYMBOLS.items():
        listed = pieces + [f"madeupword{n}" for n in range(len(symbols) - len(pieces))]
        (folder / f"dict.{language}.txt").write_text("".join(f"{each} 1\n" for each in listed))
    tokenizer = load_model(folder, None, None).tokenizer

    expected = [4 + pieces.index(piece) for piece in oracle.encode(TEXT[1], out_type=str)]
    assert tokenizer.encode_sources([TEXT[1]]) == [[*expected, 2]]
    assert tokenizer.decode(tokenizer.encode_targets(["Öl hat, anna"])[0]) == "Öl hat, anna"


def test_dictionary_lines(tmp_path):
    path = tmp_path / "dict.txt"
    path.write_bytes("\ufeffa 5\r\n\u2028 4\r\nb c 3\r\na 2 #fairseq:overwrite\r\n\r\n".encode())
    dictionary = Dictionary.load(path)
    assert dictionary.symbols[4:] == ["a", "\u2028", "b c", "a"]
    assert dictionary.ids("a\u00a0x") == [7, 3, 2]
    for text, cause in [("a 1\na 1\n", "line 2: 'a' is listed twice"), ("a\n", "line 1")]:
        path.write_text(text)
        with pytest.raises(ModelError, match=cause):
            Dictionary.load(path)


@pytest.mark.parametrize("older", [False, True])
def test_a_data_bin_gives_pairs_with_the_same_ids(folder, older):
    written = [write_split(folder, name, n, older) for name, n in [("train", 60), ("train1", 9)]]
    model = load_model(folder, None, None)
    pairs = list(read_data_bin(folder, model))

    sources, targets = ([*written[0][side], *written[1][side]] for side in ("de", "en"))
    assert model.tokenizer.encode_sources([pair.source for pair in pairs]) == sources
    assert model.tokenizer.encode_targets([pair.target for pair in pairs]) == targets
    assert {pair.synthetic for pair in pairs} == {False, True}
    assert not any("@@" in pair.target for pair in pairs if not pair.synthetic)


def test_bad_binarised_data_is_refused(folder):
    task = load_model(folder, None, None).tokenizer.task
    write_side(folder / "big.en-de.de", [[70_000, 2]], dtype="<i4")
    with pytest.raises(InputError, match="outside the model's dictionary"):
        read_split(folder, "big", task)[0][0]
    for name in ("test.de-en.en.bin", "test.de-en.de.idx"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-4])
        with pytest.raises(InputError, match="damaged"):
            read_split(folder, "test", task)
