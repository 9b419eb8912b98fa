"""Lines, aligned files, TSV, CSV and JSON Lines, and exports that read back the same."""

import csv
import gzip
import io
import lzma
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knnmt.corpus import ReadReport, read_lines, read_pairs, write_pairs
from knnmt.errors import InputError
from knnmt.pair import Pair

PAIRS = [("Open the file.", "Öffnen Sie die Datei."), ("Close, then save", "Zu, dann sichern")]


def save(path, text):
    data = text if isinstance(text, bytes) else text.encode()
    pack = {".gz": gzip.compress, ".xz": lzma.compress}.get(path.suffix, bytes)
    path.write_bytes(pack(data))
    return path


def texts(*paths, report=None):
    return [pair[:2] for pair in read_pairs(paths, "en", "de", report)]


@pytest.mark.parametrize("name", ["a.txt", "a.gz", "a.xz"])
def test_only_line_feeds_and_returns_end_a_line(tmp_path, name):
    path = save(tmp_path / name, "\ufeffa\u2028b\x0cc\x85d\r\n\re\nf")
    assert list(read_lines(path)) == ["a\u2028b\x0cc\x85d", "", "e", "f"]


def test_a_pipe_gives_each_line_as_it_arrives():
    echo = "from knnmt.corpus import read_lines\nfor x in read_lines('-'): print(x, flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", echo], **pipes, bufsize=0) as process:
        for line in (b"a", b"second"):
            process.stdin.write(line + b"\r\n")
            assert process.stdout.readline() == line + b"\n"


def test_reading_lines_imports_no_parser():
    check = "import sys, knnmt.corpus; assert not {'lxml', 'polib', 'babel'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_unreadable_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.en, line 3: not UTF-8"):
        list(read_lines(save(tmp_path / "a.en", "a\nb\nÖl\n".encode("latin-1"))))
    for name in ("cut.tsv.gz", "cut.tsv.xz", "cut.tmx.gz"):
        path = save(tmp_path / name, "a\tb\n" * 50)
        path.write_bytes(path.read_bytes()[:20])
        with pytest.raises(InputError, match=f"{name}: cannot be unpacked"):
            texts(path)
    with pytest.raises(InputError, match=r"absent\.tmx: No such file"):
        next(read_pairs([save(tmp_path / "a.tsv", "a\tb"), tmp_path / "absent.tmx"], "en", "de"))
    with pytest.raises(InputError, match=r"\.xlsx files are not read"):
        texts(save(tmp_path / "a.xlsx", "PK"))


def test_aligned_files(tmp_path):
    english = save(tmp_path / "train.en.gz", "One\n\nThree\nFour\n\n\n")
    german = save(tmp_path / "train.de", "Eins\r\nZwei\r\n \r\nVier")
    report = ReadReport()
    assert texts(english, german, report=report) == [("One", "Eins"), ("Four", "Vier")]
    assert str(report) == "Read 2 pairs; skipped 2 (1 empty, 1 untranslated)."
    assert texts(german, english) == texts(english, german)  # the names say which is which
    assert texts(save(tmp_path / "a.src", "x"), save(tmp_path / "a.tgt", "y")) == [("x", "y")]
    with pytest.raises(InputError, match="named as en and fr"):
        texts(english, save(tmp_path / "train.fr", "Un\n"))
    with pytest.raises(InputError, match="come in twos"):
        texts(english, german, english)


def test_unequal_aligned_files_are_refused_before_the_first_pair(tmp_path):
    paths = [save(tmp_path / "t.en", "a\nb\nc\n"), save(tmp_path / "t.de", "a\nb\n")]
    with pytest.raises(InputError, match=r"t\.en has 3 lines but .*t\.de has 2"):
        next(read_pairs(paths, "en", "de"))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("name", "separator"), [("a.tsv", "\t"), ("a.csv", ","), ("A.CSV", ";"), ("a.csv.gz", "\t")]
)
def test_tables_as_spreadsheets_save_them(tmp_path, name, separator, quoting, end):
    pairs = [*PAIRS, ('Say "yes"', '"Ja" sagen'), ("Two\nlines", "Zwei\nZeilen")]
    layouts = [
        pairs,
        [("", *pair, "") for pair in pairs],
        [("Source", "Target"), *pairs, (), ("", "")],
        [("Glossary",), (), ("ID", " DE-de", "English"), *(("7", de, en) for en, de in pairs)],
        [("Source (en)", "Deutsch", "Note"), *pairs],
    ]
    for rows in layouts:
        text = io.StringIO()
        csv.writer(text, delimiter=separator, quoting=quoting).writerows(rows)
        saved = text.getvalue().replace("\r\n", "\n").replace("\n", end)
        assert texts(save(tmp_path / name, "\ufeff" + saved)) == pairs


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hello"', '"Hallo"')],
        [('"Hello," he said.', '"Hallo", sagte er.'), ("'-' is odd", "'-' ist seltsam")],
        [('"He left', "Er ging"), ('and stayed."', "und blieb.")],
        [("Plain", "Schlicht"), ('"%s"', '"%s"'), ('"A"', '"B"'), ("C:\\new", "C:\\neu")],
        [('Use ""', 'Nimm ""')],
    ],
)
def test_quotes_in_plain_tsv_are_text(tmp_path, pairs):
    assert texts(save(tmp_path / "a.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs))) == pairs


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", "a\tb\n\nno tab\n", "line 3: expected a source and a target, got one"),
        ("a.tsv", "a\tb\nc\td\te\n", "line 2: expected a source and a target, got 3"),
        ("a.tsv", "en\tfr\nYes\tOui\n", "Its languages: en, fr"),
        ("a.csv", "en,de\nYes, please,Ja\n", "line 2: expected 2 cells"),
        ("a.csv", 'en,de\na,b\n"open,b\nc,d\n', "line 3: a quoted cell"),
        ("a.csv", "Yes, please;Ja bitte\n", "could be the separator"),
        ("a.csv", "en,de,date\na,b,03/04/2025\n", "line 2: the date '03/04/2025' is unclear"),
        ("a.csv", "en,de,date\na,b,March 2025\n", "is unclear"),
        ("a.jsonl", '["a", "b"]\n{"en": "a",\n', "line 2: not JSON"),
        ("a.jsonl", '{"en": "a", "fr": "b"}', "Its languages: en, fr"),
        ("a.jsonl", '{"question": "a", "answer": "b"}', 'got "answer", "question"'),
        ("a.jsonl", '{"en": "a", "de": ["b"]}', "line 1: expected text for the target"),
        ("a.jsonl", '{"en": "a", "de": "\\ud800"}', "surrogate"),
        pytest.param("a.jsonl", "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_malformed_files_name_the_place(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        texts(save(tmp_path / name, text))


@pytest.mark.parametrize(
    "date", ["2025-03-14", "14.03.2025", "3/14/2025", "2025/3/14", "14 Mar 2025"]
)
def test_unambiguous_dates(tmp_path, date):
    path = save(
        tmp_path / "a.csv", f"sep=;\nsource;target;Date;fuzzy\na;b;{date};False\nc;d;;True\n"
    )
    assert [pair.date for pair in read_pairs(path, "en", "de")] == [
        datetime(2025, 3, 14, tzinfo=UTC)
    ]


def test_json_lines(tmp_path):
    lines = [
        '{"source": "a", "target": "b", "context": "menu"}',
        "",
        '{"id": 3, "translation": {"de": "d", "en": "c"}}',
        '["e", "f"]',
        '{"EN-us": "g", "de": null}',
    ]
    report = ReadReport()
    pairs = read_pairs(save(tmp_path / "a.jsonl", "\n".join(lines)), "en", "de", report)
    assert [pair[:3] for pair in pairs] == [("a", "b", "menu"), ("c", "d", None), ("e", "f", None)]
    assert report.skipped == {"untranslated": 1}


AWKWARD = [*"\"'=+-@\t\r\n ,;\\<>&%\x00\x1b\x85\u2028\ufeff\uffffa", "en", "de", "]]>"]
AWKWARD += ['<g id="1">', '<g id="2">', "</g>", '<x id="1"/>', '<x id="3"/>']
awkward = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), min_size=1).map("".join)
zones = st.sampled_from([UTC, timezone(timedelta(hours=5, minutes=30))])
any_pair = st.builds(
    Pair,
    awkward.filter(str.strip),
    awkward.filter(str.strip),
    st.none() | awkward,
    st.none() | st.datetimes(datetime(1970, 1, 2), datetime(2100, 1, 1), timezones=zones),
    awkward,
    st.booleans(),
)


@pytest.mark.parametrize("name", ["a.tmx", "a.tsv", "a.csv", "a.jsonl", "a.tmx.gz"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(pairs=st.lists(any_pair, max_size=4))
def test_exports_read_back_the_same(tmp_path_factory, name, pairs):
    path = tmp_path_factory.getbasetemp() / name
    assert write_pairs(path, iter(pairs), "en", "de") == len(pairs)
    assert list(read_pairs(path, "en", "de")) == pairs


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_no_exported_cell_is_a_formula(tmp_path, name, separator):
    pairs = [Pair(text, text, text, origin=text) for text in ("=1+1", "+1", "-h", "@x", " =A1")]
    write_pairs(tmp_path / name, pairs, "en", "de")
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file, delimiter=separator))
    assert rows[1:] == [[*[f"'{p.source}"] * 3, "", f"'{p.source}", ""] for p in pairs]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    def failing():
        yield Pair("a", "b")
        raise KeyboardInterrupt

    path = save(tmp_path / "old.tsv", "old\talt\n")
    with pytest.raises(KeyboardInterrupt):
        write_pairs(path, failing(), "en", "de")
    assert path.read_text() == "old\talt\n"
    assert not list(tmp_path.glob(".knnmt*"))
    with pytest.raises(InputError, match=r"ends in \.tmx"):
        write_pairs(tmp_path / "a.docx", [], "en", "de")
    with pytest.raises(InputError, match="Cannot write"):
        write_pairs(tmp_path / "absent" / "a.tmx", [], "en", "de")
