"""gettext catalogues, read and filled, with msgfmt as the judge."""

import gettext
import io
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knnmt.corpus import ReadReport, fill_document, read_pairs
from knnmt.errors import InputError

RUSSIAN = "nplurals=3; plural=n%10==1 && n%100!=11 ? 0 : n%10>=2 && n%10<=4 ? 1 : 2;"


def header(language="de", plural="nplurals=2; plural=(n != 1);", charset="UTF-8"):
    return (
        f'msgid ""\nmsgstr ""\n"Language: {language}\\n"\n'
        '"PO-Revision-Date: 2025-03-14 10:00+0100\\n"\n'
        f'"Content-Type: text/plain; charset={charset}\\n"\n"Plural-Forms: {plural}\\n"\n\n'
    )


def compiled(path):
    if not shutil.which("msgfmt"):
        pytest.skip("gettext's msgfmt is not installed")
    run = subprocess.run(["msgfmt", "-c", "--use-fuzzy", "-o-", path], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return gettext.GNUTranslations(io.BytesIO(run.stdout))


def fill(folder, text, translate=lambda texts, _: [f"ü{text}" for text in texts], target="de"):
    path = folder / "job.po"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    fill_document(path, path, "en", target, translate)
    return path


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_reading(tmp_path, end):
    text = header() + (
        '#no space\nmsgctxt "menu"\nmsgid "Open"\nmsgstr "\\303\\226ff"\n"nen\\a\u2028\\\\a"\n\n'
        '#,fuzzy\nmsgid "Close"\nmsgstr "Zu"\n\nmsgid "New"\nmsgstr ""\n\n'
        '#~ msgid "Old"\n#~ msgstr "Alt"\n\n'
        'msgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] "%d Datei"\nmsgstr[1] "%d Dateien"\n'
        "# the end"
    )
    path = tmp_path / "a.po"
    path.write_bytes(text.replace("\n", end).encode("utf-8-sig"))
    report = ReadReport()
    pairs = list(read_pairs(path, "en", "de", report))
    assert [pair[:3] for pair in pairs] == [
        ("Open", "Öffnen\a\u2028\\a", "menu"),
        ("%d file", "%d Datei", None),
        ("%d files", "%d Dateien", None),
    ]
    assert pairs[0].date.isoformat() == "2025-03-14T10:00:00+01:00"
    assert report.skipped == {"fuzzy": 1, "untranslated": 1, "obsolete": 1}
    assert list(read_pairs(path, "de", "en"))[1][:2] == ("%d Datei", "%d file")
    with pytest.raises(InputError, match="Its languages: en to de"):
        list(read_pairs(path, "en", "fr"))


@pytest.mark.parametrize(
    "fault", ['msgid "a"\nmsgstr "cut o', '\nmsgid "a"', 'msgid "a"\nmsgid "b"\nmsgstr ""', "\n?"]
)
def test_a_fault_is_named_with_its_line(tmp_path, fault):
    (tmp_path / "a.po").write_text(header() + fault)
    with pytest.raises(InputError, match=r"a\.po, line 9: not valid PO"):
        list(read_pairs(tmp_path / "a.po", "en", "de"))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_filling_changes_only_the_open_entries(tmp_path, end):
    before_and_after = [
        ('#: a.c:1   b.c:2\nmsgid  "Done"\nmsgstr ""\n"Fer"\n"tig"\n\n', None),
        ('#, fuzzy\nmsgid "Draft"\nmsgstr "Entwurf"\n\n', None),
        (
            '#. hint\n#| msgid "Ope"\nmsgctxt "menu"\nmsgid "Open"\nmsgstr ""\n""\n',
            '#. hint\n#, fuzzy\n#| msgid "Ope"\nmsgctxt "menu"\nmsgid "Open"\nmsgstr "üOpen"\n',
        ),
        (
            '#, c-format\nmsgid "%d a"\nmsgid_plural "%d b"\nmsgstr[0] "%d A"\nmsgstr[1] ""\n\n',
            '#, fuzzy, c-format\nmsgid "%d a"\nmsgid_plural "%d b"\n'
            'msgstr[0] "%d A"\nmsgstr[1] "ü%d b"\n\n',
        ),
        ('#~ msgid "Old"\n#~ msgstr ""\n', None),
    ]
    asked = []

    def translate(texts, contexts):
        asked.append((texts, contexts))
        return [f"ü{text}" for text in texts]

    text = header() + "".join(before for before, _ in before_and_after)
    expected = header() + "".join(after or before for before, after in before_and_after)
    path = fill(tmp_path, text.replace("\n", end), translate)
    assert path.read_bytes().decode() == expected.replace("\n", end)
    assert asked == [(["Open", "%d b"], ["menu", None])]
    assert compiled(path).pgettext("menu", "Open") == "üOpen"
    assert [pair.source for pair in read_pairs(path, "en", "de")] == ["Done"]


PLURAL = '#, c-format\nmsgid "One file"\nmsgid_plural "%d files"\nmsgstr[0] ""\nmsgstr[1] ""\n'


@pytest.mark.parametrize(
    ("target", "head", "for_one"),
    [
        ("de", header(), "üOne file"),
        ("ru", header("ru", RUSSIAN), "ü%d files"),
        ("ja", header("ja", "nplurals=1; plural=0;"), "ü%d files"),
        (
            "ro",
            "#, fuzzy\n" + header("", "nplurals=INTEGER; plural=EXPRESSION;", "CHARSET"),
            "üOne file",
        ),
        ("de", header(charset="ASCII"), "üOne file"),
        ("de", header(charset="ISO-8859-1"), "üOne file"),
        ("pl", "", "üOne file"),
    ],
)
def test_every_plural_form_is_filled_under_a_valid_header(tmp_path, target, head, for_one):
    catalog = compiled(fill(tmp_path, head + PLURAL, target=target))
    assert catalog.info()["language"] == target
    assert catalog.ngettext("One file", "%d files", 1) == for_one
    assert {catalog.ngettext("One file", "%d files", n) for n in (2, 5, 21, 100)} == {"ü%d files"}


def test_a_memory_gives_each_plural_form_back(tmp_path):
    forms = (
        'msgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] "{}"\nmsgstr[1] "{}"\nmsgstr[2] "{}"\n'
    )
    done = forms.format("%d файл", "%d файла", "%d файлов")
    (tmp_path / "ru.po").write_text(header("ru", RUSSIAN) + done)
    memory = {(p.source, p.context): p.target for p in read_pairs(tmp_path / "ru.po", "en", "ru")}
    empty = header("ru", RUSSIAN) + forms.format("", "", "")
    path = fill(tmp_path, empty, lambda *asked: [memory[k] for k in zip(*asked, strict=True)], "ru")
    assert path.read_text().endswith("#, fuzzy\n" + done)


def test_translations_are_made_to_pass_msgfmt(tmp_path):
    text = header() + '#, c-format\nmsgid "\\n%.1f percent of %s\\n"\nmsgstr ""\n'
    path = fill(tmp_path, text, lambda *_: ['%.1f % der "%s"\\ (in %).'])
    assert compiled(path).gettext("\n%.1f percent of %s\n") == '\n%.1f %% der "%s"\\ (in %%).\n'


entries = st.tuples(
    st.sampled_from(
        ["", "\n", "# note\n", "#: a.c:1\n#, no-wrap\n", "#, fuzzy\n", '#| msgid "x"\n']
    ),
    st.sampled_from(["", 'msgctxt "c"\n']),
    st.sampled_from(["", "done"]),
    st.booleans(),
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([header(), header("", charset="CHARSET"), ""]),
    st.lists(entries, min_size=1, max_size=4).filter(lambda all: not all[0][2]),
    st.text('a ä"\\\t\u2028-', min_size=70, max_size=160),
)
def test_any_layout_is_filled_as_msgfmt_reads_it(tmp_path_factory, head, entries, words):
    text, translation = head, f"<{words}>"
    for number, (comment, context, done, plural) in enumerate(entries):
        text += f'{comment}{context}msgid "m{number}"\n'
        forms = f'msgid_plural "p"\nmsgstr[0] "{done}"\nmsgstr[1] "{done}"\n'
        text += forms if plural else f'msgstr ""\n"{done}"\n'
    path = fill(tmp_path_factory.getbasetemp(), text, lambda texts, _: [translation] * len(texts))
    catalog = compiled(path)
    for number, (_, context, done, _) in enumerate(entries):
        found = catalog.pgettext("c", f"m{number}") if context else catalog.gettext(f"m{number}")
        assert found == (done or translation)
    assert {pair.target for pair in read_pairs(path, "en", "de")} <= {"done"}
