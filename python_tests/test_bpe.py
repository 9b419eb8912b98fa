import io
import random

import pytest
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

from knnmt.errors import ModelError
from knnmt.text.bpe import Bpe


def random_lines(seed, count=200):
    rng = random.Random(seed)
    word = lambda: "".join(rng.choices("aaabbcä@", k=rng.randint(1, 9)))  # noqa: E731
    return [" ".join(word() for _ in range(5)) for _ in range(count)]


def learn(shuffled):
    codes = io.StringIO()
    learn_bpe(io.StringIO("\n".join(random_lines(0))), codes, 80)
    merges = codes.getvalue().splitlines()[1:]
    if shuffled:  # so that a merge can make a pair that outranks it
        random.Random(0).shuffle(merges)
    return merges


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("layout", ["subword-nmt", "headerless", "fastBPE", "windows"])
def test_pieces_match_subword_nmt(tmp_path, layout, shuffled):
    merges = learn(shuffled)
    codes = "\n".join(["#version: 0.2", *merges])
    if layout == "headerless":
        codes = "\n".join(["a </w>", "b a</w>", *merges])
    saved = {
        "fastBPE": "".join(f"{merge} 7\n" for merge in merges),
        "windows": "\ufeff" + codes.replace("\n", "\r\n") + "\r\n\r\n",
    }.get(layout, codes)
    (tmp_path / "codes").write_bytes(saved.encode())
    ours, theirs = Bpe.read(tmp_path / "codes"), BPE(io.StringIO(codes))

    for line in random_lines(1):
        assert ours.encode(line) == theirs.process_line(line)


def test_decoding_joins_pieces():
    assert Bpe([]).decode("Gr@@ üß@@ e an al@@") == "Grüße an al"


@pytest.mark.parametrize(("text", "cause"), [("a b\nc\n", "line 2"), ("", "no merges")])
def test_bad_codes_are_refused(tmp_path, text, cause):
    (tmp_path / "codes").write_text(text)
    with pytest.raises(ModelError, match=cause):
        Bpe.read(tmp_path / "codes")
