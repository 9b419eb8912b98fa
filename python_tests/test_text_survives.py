"""Text through a real model and through every family, with and without a store."""

import lzma
import re

import pytest
from tiny_families import MAKERS

from bench.placeholders import PLACEHOLDER, keeps_placeholders
from knnmt import Datastore, Translator
from knnmt.text import TextHandler

LINES = [
    "Copied %d of %s to %(folder)s.",
    '  Click <g id="1">the <b>blue</b> button</g> to open <x id="2"/>.\n',
    "Hello {name} 😀, see https://example.org/a?b=1 or ask {{ admin }} about ${x}.",
    "First line\nSecond line with 文件",
]


@pytest.fixture(scope="module")
def translator(t5_small):
    with Translator(t5_small, threads=1) as translator:
        yield translator


def assert_survived(outputs):
    assert all(map(keeps_placeholders, LINES, outputs, strict=True)), outputs
    assert outputs[1].startswith("  ") and outputs[1].endswith("\n")
    assert re.findall(r"</?[gb](?: id=...)?>", outputs[1]) == ['<g id="1">', "<b>", "</b>", "</g>"]
    assert "😀" in outputs[2] and outputs[3].count("\n") == 1


def test_the_checker_can_fail():
    assert keeps_placeholders("a {0} %s {1} %d", "{1} %s b %d {0}")
    for output in ["%s", "%d %s", "%s %d %d", "%s % d", "<b>%s %d"]:
        assert not keeps_placeholders("%s of %d", output)


def test_t5_small(translator):
    outputs = translator.translate(LINES)
    assert_survived(outputs)
    assert "Zeile" in outputs[3] and "文件" in outputs[3]


@pytest.mark.parametrize("family", MAKERS)
def test_every_family_even_with_random_weights(make_family, family):
    with Translator(make_family(family).model, threads=1) as translator:
        assert_survived(translator.translate(LINES, beam=1, max_length=12))


def test_no_sentence_of_a_paragraph_is_dropped(translator):
    paragraph = " ".join(f"The house has {number} windows." for number in range(100, 130))
    (output,) = translator.translate([paragraph], beam=1)
    assert all(str(number) in output for number in range(100, 130))


def test_a_store_brings_its_letters_but_not_its_placeholders(t5_small, tmp_path):
    pairs = [("_Open the changes in %s", "Ä_nderungen in %s öffnen")]
    store = Datastore.build(tmp_path / "store", pairs, model=t5_small, source="en", target="de")
    with Translator(store=store, threads=1) as translator:
        lines = ["Open the changes in {0}", "Open the changes"]
        same, shorter = translator.translate(lines, k=1, knn_weight=0.9, knn_temperature=10)
    assert same == "Änderungen in {0} öffnen"
    assert shorter.startswith("Änderungen") and "%" not in shorter and "X1" not in shorter


def test_real_messages_keep_their_placeholders_when_every_stand_in_is_dropped(
    t5_small, shared_data
):
    handler = TextHandler(t5_small)
    lines = (
        lzma.decompress((shared_data / "debian-de/dev.en.xz").read_bytes()).decode().splitlines()
    )
    lines = [line for line in lines if PLACEHOLDER.search(line)]
    assert len(lines) > 200
    for line in lines:
        prepared = handler.prepare(line)
        output = prepared.restore(["Ein ganz anderer Satz."] * len(prepared.sentences))
        assert keeps_placeholders(line, output), (line, output)
