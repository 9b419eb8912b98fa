"""TextHandler with made-up translations: what the model sees, and what comes of any answer."""

import dataclasses
import re
import unicodedata
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knnmt.errors import InputError
from knnmt.text import MAX_LINE_LENGTH, TextHandler, normalize

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)

CODES = [
    *("%s", "%d", "%1$d", "%(name)s", "%(two words)d", "%-10.3f", "%.*s", "%llu", "%qD", "%1"),
    *(
        "%%",
        "%llu%%",
        "%#qT",
        "--dry-run",
        "%PRODUCTNAME",
        "%count%",
        "%@",
        "%<-O2%>",
        "~a",
        "{}",
        "{0}",
        "{name}",
        "{0:>8.2f}",
    ),
    *("{{ name }}", "{{user.name | upper}}", "{% endif %}", "{ $count }", "{0, number}", "${x}"),
    *("%{x}", "$(ARG1)", "$HOME", "$1", "&amp;", "&#160;", '<x id="2"/>', "<img src='a b.png'>"),
    *('<ph id="1">&lt;br&gt;</ph>', "<code>rm -r</code>", "<file>", "`ls -l`", "C:\\Users\\a.txt"),
    *("https://example.org/~a_b?c=1&d=%20", "www.example.org/a_(b)", "jo.doe@example.org", "X11"),
    *("😀", "👩‍👩‍👧", "文件", "Özil", "{", "~", "\\", "<", "\ufdd0", "0123456789abcdef" * 5),
]


@pytest.fixture(scope="module")
def handler(t5_small):
    return TextHandler(t5_small)


def answer(handler, line, *translations):
    return handler.prepare(line).restore(translations)


@pytest.mark.parametrize("code", CODES)
def test_a_code_is_hidden_and_comes_back(handler, code):
    prepared = handler.prepare(f"Please open {code} now.")
    assert prepared.sentences == ["Please open X1 now."]
    assert prepared.restore(["Bitte jetzt X1 öffnen."]) == f"Bitte jetzt {code} öffnen."


@pytest.mark.parametrize(
    "line",
    [
        "Set snake_case and user_name.",
        "The type time_t is signed.",
        "Raise MAX_SIZE first.",
        "Our R&D gets 50% of it.",
        "Use drag&drop or copy & paste.",
        "It is _very_ late.",
        "It cost $20 million, a 5%-Anteil.",
        "Dr. J. Smith of the U.S. Navy came at 3.30 p.m. on Jan. 5, e.g. by car.",
        'He asked "Why?" and left... for good.',
    ],
)
def test_ordinary_text_is_left_alone(handler, line):
    prepared = handler.prepare(line)
    assert prepared.sentences == [line]
    assert prepared.restore([line]) == line


@pytest.mark.parametrize(
    "line", ["", " \t", "42", "%s: %d", "<br/>", "😀", "https://a.org", "\r\n"]
)
def test_nothing_to_translate(handler, line):
    prepared = handler.prepare(line)
    assert prepared.sentences == []
    assert prepared.restore([]) == line


@pytest.mark.parametrize(
    ("line", "sentences"),
    [
        ("It rains. We stay! Do you?", ["It rains.", "We stay!", "Do you?"]),
        ('He said "Go." Then he left.', ['He said "Go."', "Then he left."]),
        ("1. Open it. 2. Close it.", ["Open it.", "Close it."]),
        ("cannot connect. try again", ["cannot connect.", "try again"]),
        ("  <b>Save all</b>…\r\n", ["Save all"]),
        ("<p>One thing</p><p>Another<br>thing</p>", ["One thing", "Another", "thing"]),
        ("Name:\tvalue\nNext\\n", ["Name:", "value", "Next"]),
        ("a sentence that is\nwrapped.\n\nMore", ["a sentence that is wrapped.", "More"]),
        ("See https://a.org/x. Then stop.", ["See X1.", "Then stop."]),
        ("Great! 😀 See you", ["Great!", "See you"]),
        ("👩‍👩‍👧 Family first 1️⃣❤️", ["Family first"]),
        ("Size %dx%d of <b>%s</b>", ["Size X1 of X2"]),
        ('Click <g id="1">Save</g> now', ["Click [Save] now"]),
        ("See [this page](a.md) now", ["See [this page] now"]),
        ("%sError in file%s", ["Error in file X1"]),
        ("{n, plural, one {# file} other {# files}}", ["X1 file", "X1 files"]),
    ],
)
def test_sentences_and_the_way_back(handler, line, sentences):
    prepared = handler.prepare(line)
    assert prepared.sentences == sentences
    assert prepared.restore(sentences) == line


def reading_everything(model, source, target):
    class Tokenizer:
        encode_sources = staticmethod(model.tokenizer.encode_sources)
        lacks = staticmethod(lambda text: set())

    return TextHandler(
        dataclasses.replace(model, source=source, target=target, tokenizer=Tokenizer)
    )


def test_languages_without_spaces(t5_small):
    prepared = reading_everything(t5_small, "ja", "en").prepare("雨です。「行く？」はい！")
    assert prepared.sentences == ["雨です。", "「行く？」", "はい！"]
    assert prepared.restore(["Rain.", "Go?", "Yes!"]) == "Rain. Go? Yes!"
    chinese = reading_everything(t5_small, "en", "zh")
    assert answer(chinese, "It rains. We stay.", "下雨了。", "我们留下。") == "下雨了。我们留下。"
    assert answer(chinese, "&Save", "保存") == "保存(&S)"


def test_german_ordinals_end_no_sentence(t5_small):
    prepared = reading_everything(t5_small, "de", "en").prepare("Am 3. Mai kam er. Gut.")
    assert prepared.sentences == ["Am 3. Mai kam er.", "Gut."]


@pytest.mark.parametrize(
    ("line", "seen", "translation", "expected"),
    [
        ("_Save", "Save", "Speichern", "_Speichern"),
        ("&File", "File", "Datei", "&Datei"),
        ("Sa~ve", "Save", "Verwahren", "~Verwahren"),
        ("Sa_ve %s", "Save X1", "X1 aktiv halten", "%s akti_v halten"),
        ("Save _as…", "Save as", "Speichern unter", "_Speichern unter…"),
        ("E&xit &amp; go", "Exit X1 go", "Ende X1 los", "&Ende &amp; los"),
        ("Call _exit now", "Call exit now", "Erst exit rufen", "Erst _exit rufen"),
        ("_Open", "Open", "Ö_ffnen", "Ö_ffnen"),
    ],
)
def test_accelerators(handler, line, seen, translation, expected):
    prepared = handler.prepare(line)
    assert prepared.sentences == [seen]
    assert prepared.restore([translation]) == expected


@pytest.mark.parametrize(
    ("line", "translation", "expected"),
    [
        ("Put %s in %d", "In X2 kommt X1", "In %s kommt %d"),
        ("Put {0} in {1}", "In X2 kommt X1", "In {1} kommt {0}"),
        ("Put %1$s in %2$s", "In X2 kommt X1", "In %2$s kommt %1$s"),
        ("Open %s", "X1 und X1 öffnen", "%s und öffnen"),
        ("Open %s", "%d öffnen", "%s öffnen"),
        ("Open it", "<b>X1</b> Datei %s öffnen {0}", "Datei öffnen"),
        ("Ask Özil", "Özil fragen", "Özil fragen"),
        ("Open…", "Öffnen ...", "Öffnen…"),
        ("Open %s now", "", "Open %s now"),
        ("Use x11 at 20%", "X11 mit 20%iger Last", "X11 mit 20%iger Last"),
        ("Click <b>Save</b> now", "Auf ] Sichern [ klicken", "Auf <b>Sichern</b> klicken"),
        (
            "Put <b>this</b> in <i>that</i> box",
            "In X1 jene X2 Kiste [dies] tun",
            "In <i>jene</i> Kiste <b>dies</b> tun",
        ),
    ],
)
def test_a_careless_translation_is_put_right(handler, line, translation, expected):
    assert answer(handler, line, translation) == expected


def test_a_dropped_code_goes_where_attention_points(handler, t5_small):
    prepared = handler.prepare("one two three %s four")
    (source,) = t5_small.tokenizer.encode_sources(prepared.sentences)
    pieces = [" eins", *[" vi", "er"] * 3, ""]
    attention = np.zeros((len(pieces), len(source)), np.float32)
    attention[0, source.index(t5_small.tokenizer.encode_targets(["one"])[0][0])] = 1
    attention[1:, -2] = 1
    restored = prepared.restore(["eins vier vier vier"], lambda _: (pieces, attention))
    assert restored == "eins %s vier vier vier"


def test_alignment_is_not_asked_for_in_vain(handler):
    prepared = handler.prepare("Open %s now")
    assert prepared.restore(["X1 öffnen"], lambda _: pytest.fail("aligned")) == "%s öffnen"


WORDS = st.sampled_from(["open", "the", "File", "now.", "Then", "save,", "it!"])
ATOMS = ["%s", "%d", "{0}", "{name}", "%(n)s", '<x id="9"/>', "😀", "文", "\n", "https://a.org/b"]
CONTENT = st.recursive(
    WORDS | st.sampled_from(ATOMS),
    lambda inner: (
        st.lists(inner, min_size=2, max_size=5).map(" ".join)
        | st.builds("<{0}>{1}</{0}>".format, st.sampled_from(["b", "i", "g", "p"]), inner)
    ),
    max_leaves=14,
)
NOISE = st.sampled_from(["Wort", "und", "X1", "X2", "X3", "X9", "[", "]", "%u", "{9}", "</b>", "."])


def parents(text):
    root = ElementTree.fromstring(f"<root>{text}</root>")
    return Counter((a.tag, b.tag) for a in root.iter() for b in a if b.tag != "x")


@seeded
@given(CONTENT, st.data())
def test_whatever_the_model_says_the_codes_survive(handler, line, data):
    prepared = handler.prepare(line)
    noise = st.lists(NOISE, max_size=8).map(" ".join)
    restored = prepared.restore([data.draw(noise) for _ in prepared.sentences])
    for atom in ATOMS:
        assert restored.count(atom) == line.count(atom)
    assert re.findall("%[sd]", restored) == re.findall("%[sd]", line)
    assert parents(restored) == parents(line)
    assert not re.search(r"X\d|%u|\{9", restored)


@seeded
@given(CONTENT)
def test_a_faithful_copy_gives_the_line_back(handler, line):
    prepared = handler.prepare(line)
    assert prepared.restore(prepared.sentences) == line
    assert handler.prepare_pair(line, line) == [(each, each) for each in prepared.sentences]


@seeded
@given(
    st.text(st.sampled_from([*"aX1 .%{}<>/\\$&_~`'[]\n\r\tÖé\u0301文😀\ufdd1\xa0", "X"]))
    | st.text()
)
def test_no_character_is_lost(handler, line):
    def visible(text):
        return Counter(unicodedata.normalize("NFD", "".join(text.split()).replace("\ufeff", "")))

    prepared = handler.prepare(line)
    assert visible(prepared.restore(prepared.sentences)) == visible(line)
    handler.prepare_pair(line, line[::-1])


def test_a_file_as_windows_or_a_mac_saves_it(handler):
    clean = "The café is in Zürich,\nand it is _open.\nÖzil is in.\n"
    saved = "\ufeff" + unicodedata.normalize("NFD", clean).replace("\n", "\r\n")
    prepared = handler.prepare(saved)
    assert prepared.sentences == handler.prepare(clean).sentences
    assert prepared.restore(prepared.sentences) == clean.replace("\n", "\r\n")
    assert normalize(saved) == clean


@pytest.mark.parametrize("unit", ["many words, ", "word ", "a-", "%s or ", "<b>very</b> "])
def test_a_long_sentence_is_split_to_fit(t5_small, unit):
    model = dataclasses.replace(t5_small, max_source_length=40, max_target_length=30)
    handler, line = TextHandler(model), (unit * 300).strip()
    prepared = handler.prepare(line)
    assert max(map(len, model.tokenizer.encode_sources(prepared.sentences))) <= 40
    assert prepared.restore(prepared.sentences) == line
    sources, targets = zip(*handler.prepare_pair(line, line), strict=True)
    assert max(map(len, model.tokenizer.encode_sources(sources))) <= 40
    assert max(map(len, model.tokenizer.encode_targets(targets))) <= 30


@pytest.mark.parametrize(
    "unit", ["a", "a ", ". ", "%", "{", "{{a ", "<a ", '<a b="', "a@", "\n", "<b>a"]
)
def test_the_longest_line_is_taken_and_a_longer_one_refused(handler, unit):
    line = (unit * MAX_LINE_LENGTH)[:MAX_LINE_LENGTH]
    prepared = handler.prepare(line)
    assert prepared.restore(prepared.sentences) == line
    with pytest.raises(InputError, match="100,000"):
        handler.prepare(line + "a")


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("_Open %s", "%s ö_ffnen", [("Open X1", "X1 öffnen")]),
        ("Open changes", "Ä_nderungen <b>Öffnen</b>", [("Open changes", "Änderungen Öffnen")]),
        ("_Set max_size", "max_size _setzen", [("Set max_size", "max_size setzen")]),
        ("Set max_size", "max_size setzen", [("Set max_size", "max_size setzen")]),
        ("Put {a} in {b}", "In {b} kommt {a}", [("Put X1 in X2", "In X2 kommt X1")]),
        ("Put %s in %s", "In %2$s kommt %1$s", [("Put X1 in X2", "In X2 kommt X1")]),
        ("Run `ls' on %s", "»ls« auf %s", [("Run X1 on X2", "X1 auf X2")]),
        ("Ask Özil", "Özil um Öl bitten", [("Ask X1", "X1 um Öl bitten")]),
        (
            "Click <b>Save</b> now",
            "<b>Sichern</b> wählen",
            [("Click [Save] now", "[Sichern] wählen")],
        ),
        (
            "One %s. Two %d.",
            "Eins %s. Zwei %d.",
            [("One X1.", "Eins X1."), ("Two X1.", "Zwei X1.")],
        ),
        (
            "It rains. We stay.",
            "Wir bleiben bei Regen.",
            [("It rains. We stay.", "Wir bleiben bei Regen.")],
        ),
        (
            "This comes first. It rains. We stay.",
            "Dies kommt zuerst. Wir bleiben bei Regen.",
            [
                ("This comes first.", "Dies kommt zuerst."),
                ("It rains. We stay.", "Wir bleiben bei Regen."),
            ],
        ),
        ("%s", "%s", []),
    ],
)
def test_stored_pairs(handler, source, target, expected):
    assert handler.prepare_pair(source, target) == expected
