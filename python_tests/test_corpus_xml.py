"""TMX and XLIFF, read and filled."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

from knnmt.corpus import ReadReport, fill_document, read_pairs, write_pairs
from knnmt.errors import InputError
from knnmt.pair import Pair


def tmx(*units, doctype=""):
    return f'{doctype}<tmx version="1.4"><header/><body>\n' + "\n".join(units) + "\n</body></tmx>"


def tu(extra="", attributes="", **segments):
    variants = (
        f'<tuv xml:lang="{tag.replace("_", "-")}"><seg>{text}</seg></tuv>'
        for tag, text in segments.items()
    )
    return f"<tu {attributes}>{extra}{''.join(variants)}</tu>"


def xliff1(*units, languages='source-language="en-US" target-language="de-DE"'):
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" '
        'xmlns:sdl="http://sdl.com/FileTypes/SdlXliff/1.0" version="1.2">'
        f"<file {languages}><body>{''.join(units)}</body></file></xliff>"
    )


def unit1(source, rest="", attributes=""):
    return f'<trans-unit id="u"{attributes}><source>{source}</source>{rest}</trans-unit>'


def xliff2(*units):
    return (
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.0" srcLang="en" '
        f'trgLang="de"><file id="f">{"".join(units)}</file></xliff>'
    )


def unit2(source, rest="", state=""):
    return f'<unit id="u"><segment{state}><source>{source}</source>{rest}</segment></unit>'


def marks(**segments):
    return " ".join(f'<mrk mtype="seg" mid="{mid}">{text}</mrk>' for mid, text in segments.items())


def read(folder, name, text, languages=("en", "de")):
    (folder / name).write_text(text)
    report = ReadReport()
    return [pair[:2] for pair in read_pairs(folder / name, *languages, report)], report.skipped


def shout(texts, contexts):
    return [re.sub("<[^>]*>|([a-z])", lambda m: (m[1] or "").upper() or m[0], t) for t in texts]


def fill(folder, text, translate=shout):
    path = folder / "job.xlf"
    path.write_text(text)
    fill_document(path, path, "en", "de", translate)
    return path.read_text()


def test_tmx_languages(tmp_path):
    text = tmx(tu(fr="Oui", DE_CH="Jo", EN="Yes", de_DE="Ja"), tu(en="No"), tu(en="Hi", fr="Salut"))
    skipped = {"untranslated": 1, "in other languages": 1}
    assert read(tmp_path, "a.tmx", text) == ([("Yes", "Ja")], skipped)
    assert read(tmp_path, "a.tmx", text, ("de-CH", "fr"))[0] == [("Jo", "Oui")]
    with pytest.raises(InputError, match=r"from en to ro\. Its languages: DE-CH, EN, de-DE"):
        read(tmp_path, "a.tmx", text, ("en", "ro"))


def test_tmx_leaves_out_what_nobody_confirmed(tmp_path):
    machine, level = '<prop type="x-Origin">MT</prop>', '<prop type="x-ConfirmationLevel">{}</prop>'
    text = tmx(
        tu(attributes='creationid="MT!"', en="a", de="A"),
        tu(attributes='creationid="MT!" changeid="editor"', en="b", de="B"),
        tu(machine, en="c", de="C"),
        tu(machine + level.format("Translated"), en="d", de="D"),
        tu(level.format("Draft"), en="e", de="E"),
    )
    skipped = {"machine-translated": 2, "unconfirmed": 1}
    assert read(tmp_path, "a.tmx", text) == ([("b", "B"), ("d", "D")], skipped)


def test_inline_codes_look_the_same_in_every_format(tmp_path):
    spellings = {
        "a.tmx": ('<bpt i="7" x="9">&lt;b></bpt>{}<ept i="7">&lt;/b></ept>', "<ph>&lt;br></ph>"),
        "b.tmx": ("<hi>{}</hi>", '<it pos="begin">[</it>'),
        "c.xlf": ('<g id="pt5">{}</g>', '<x id="ph1"/>'),
        "d.xlf": ('<bx id="4" rid="r"/>{}<ex id="5" rid="r"/>', '<ph id="1">%s</ph>'),
        "angular.xlf": ('<x id="START_LINK_1"/>{}<x id="CLOSE_LINK"/>', '<x id="PH"/>'),
        "e.xliff": ('<pc id="b">{}</pc>', '<ph id="a"/>'),
        "f.xliff": ('<sc id="b"/>{}<ec startRef="b"/>', '<mrk id="m" translate="no">Acme</mrk>'),
    }
    expected = ('<g id="1">Tom</g> & <x id="2"/>', '<x id="2"/> & <g id="1">Tim</g>')
    for name, (pair, lone) in spellings.items():
        en, de = f"{pair.format('Tom')} &amp; {lone}", f"{lone} &amp; {pair.format('Tim')}"
        text = {
            "tmx": tmx(tu(en=en, de=de)),
            "xlf": xliff1(unit1(en, f"<target>{de}</target>")),
            "xliff": xliff2(unit2(en, f"<target>{de}</target>")),
        }[name.split(".")[1]]
        assert read(tmp_path, name, text)[0] == [expected], name
    write_pairs(tmp_path / "out.tmx", [Pair(*expected)], "en", "de")
    codes = etree.parse(tmp_path / "out.tmx").find(".//seg")
    assert [code.tag for code in codes] == ["bpt", "ept", "ph"]


def test_xliff_states(tmp_path):
    def unit(name, state="", attributes=""):
        return unit1(name, f"<target {state}>{name.upper()}</target>", attributes)

    text = xliff1(
        unit("a"),
        unit("b", 'state="signed-off" state-qualifier="leveraged-mt"'),
        unit("c", 'state="translated" state-qualifier="mt-suggestion"'),
        unit("d", 'state="needs-review-translation"'),
        unit("e", attributes=' approved="no"'),
        f'<group translate="no">{unit("f")}</group>',
        unit1("g", "<alt-trans><target>G</target></alt-trans>"),
        unit1("h", '<target state="new">h</target>'),
    )
    skipped = {"machine-translated": 1, "unconfirmed": 2, "not for translation": 1}
    assert read(tmp_path, "a.xlf", text) == (
        [("a", "A"), ("b", "B")],
        skipped | {"untranslated": 2},
    )
    assert read(tmp_path, "a.xlf", text, ("de", "en"))[0] == [("A", "a"), ("B", "b")]
    with pytest.raises(InputError, match="Its languages: de-DE, en-US"):
        read(tmp_path, "a.xlf", text, ("en", "fr"))
    states = ["", ' state="final"', ' state="initial"', ' state="translated" subState="x:mt"']
    text = xliff2(*(unit2(f"s{n}", f"<target>t{n}</target>", s) for n, s in enumerate(states)))
    assert read(tmp_path, "a.xlf", text)[0] == [("s0", "t0"), ("s1", "t1")]


def test_indentation_is_layout_unless_space_is_preserved(tmp_path):
    parts = ("\n   a \n   b\nc\n  ", "<target>\n\tA\n</target>")
    text = xliff1(unit1(*parts), unit1(*parts, ' xml:space="preserve"'))
    assert read(tmp_path, "a.xlf", text)[0] == [("a b\nc", "A\n"), (parts[0], "\n\tA\n")]


def test_trados_segments_go_by_their_ids(tmp_path):
    changed = '<mrk mtype="x-sdl-deleted">Alt</mrk><mrk mtype="x-sdl-added">Eins</mrk>'
    sources = marks(a="One", b="two", c="three", d="four", e_x0020_1="five")
    text = xliff1(
        unit1(
            "One two three four five",
            f"<seg-source>{sources}</seg-source>"
            f"<target>{marks(b='', a=changed, c='', d='vier', e_x0020_1='five')}</target>"
            '<sdl:seg-defs><sdl:seg id="a" conf="Translated" origin="mt"/><sdl:seg id="b"/>'
            '<sdl:seg id="c" locked="true"/><sdl:seg id="d" conf="Draft" origin="tm"/>'
            '<sdl:seg id="e 1" origin="source"/></sdl:seg-defs>',
        )
    )
    expected = [("One", "Eins")]
    assert read(tmp_path, "a.sdlxliff", text) == (expected, {"untranslated": 3, "unconfirmed": 1})
    filled = fill(tmp_path, text)
    assert marks(b="TWO", a=changed, c="", d="vier", e_x0020_1="FIVE") in filled.replace(
        'mid="c"/>', 'mid="c"></mrk>'
    )
    assert '<sdl:seg id="b" conf="Draft" origin="mt" origin-system="knnmt"/>' in filled
    skipped = {"machine-translated": 2, "untranslated": 1, "unconfirmed": 1}
    assert read(tmp_path, "a.sdlxliff", filled) == (expected, skipped)


@pytest.mark.parametrize(
    "target", ["", "<target/>", *(f"<target>{marks(**{n: n.upper()})}</target>" for n in "ab")]
)
def test_missing_segments_are_made(tmp_path, target):
    text = xliff1(unit1("a b", f"<seg-source>{marks(a='a', b='b')}</seg-source>{target}"))
    made = f'</seg-source><target state="needs-review-translation">{marks(a="A", b="B")}</target>'
    assert made in fill(tmp_path, text)


def test_filling_changes_only_open_units_and_never_comes_back_as_truth(tmp_path):
    kept = [
        "<!-- note -->",
        unit1("done", "<target><![CDATA[<b>fertig</b>]]></target>"),
        unit1("draft", '<target state="new">Entwurf</target>'),
        unit1("fixed", attributes=' translate="no"'),
        unit1("locked", attributes=' sdl:locked="true"'),
    ]
    source = 'a &lt; <g id="7" ctype="bold">b</g><ph id="8">&lt;br></ph>'
    target = 'A &lt; <g id="7" ctype="bold">B</g><ph id="8">&lt;br&gt;</ph>'
    text = xliff1(*kept, unit1(source, "<note>n</note>"), languages='source-language="en"')
    filled = fill(tmp_path, text, lambda texts, _: [texts[0].replace("a", "A").replace("b", "B")])
    mark = f'<target state="needs-review-translation">{target}</target><note>n</note>'
    expected = xliff1(
        *kept,
        unit1(source.replace("br>", "br&gt;"), mark),
        languages='source-language="en" target-language="de"',
    )
    assert filled == expected
    assert len(read(tmp_path, "a.xlf", filled)[0]) == 1
    assert len(read(tmp_path, "a.xlf", filled.replace("needs-review-translation", "final"))[0]) == 2
    assert fill(tmp_path, filled) == filled


def test_filling_xliff_2(tmp_path):
    source = '<pc id="p">a<cp hex="0001"/></pc><mrk id="m" translate="no">Acme</mrk>'
    filled = fill(tmp_path, xliff2(unit2(source)))
    state = ' state="initial" subState="knnmt:needs-review"'
    assert filled == xliff2(
        unit2(source, f"<target>{source.replace('>a<', '>A<')}</target>", state)
    )
    assert read(tmp_path, "a.xlf", filled) == ([], {"unconfirmed": 1})


def test_text_that_looks_like_a_code_stays_text(tmp_path):
    source = '&lt;x id="1"/&gt;<x id="a"/>&lt;g id="2"&gt;&lt;/g&gt;'
    assert f">{source}</target>" in fill(tmp_path, xliff1(unit1(source)))


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.sampled_from(["w", "</g>"])
        | st.integers(1, 6).map('<g id="{}">'.format)
        | st.integers(1, 6).map('<x id="{}"/>'.format)
    )
)
def test_any_translation_gets_each_source_code_once(tmp_path_factory, pieces):
    source = '<g id="a">x<g id="b">y</g></g><bx id="c"/><bx id="d"/>z<ex id="c"/><ex id="d"/>'
    filled = fill(
        tmp_path_factory.getbasetemp(), xliff1(unit1(source)), lambda *_: ["".join(pieces)]
    )
    target = etree.fromstring(filled).find(".//{*}target")
    codes = [etree.QName(code).localname + code.get("id") for code in target.iterdescendants()]
    assert sorted(codes) == ["bxc", "bxd", "exc", "exd", "ga", "gb"]
    assert all(codes.index(f"bx{name}") < codes.index(f"ex{name}") for name in "cd")
    assert "".join(target.itertext()) == "w" * pieces.count("w")


@pytest.mark.parametrize(
    ("declared", "encoding", "mark"),
    [
        ("UTF-8", "utf-8", "\ufeff"),
        ("UTF-16", "utf-16-be", "\ufeff"),
        ("ISO-8859-1", "latin-1", ""),
    ],
)
def test_filling_keeps_the_encoding_and_line_ends(tmp_path, declared, encoding, mark):
    head = f'{mark}<?xml version="1.0" encoding="{declared}"?>\r\n'
    path = tmp_path / "a.xlf"
    path.write_bytes((head + xliff1("\r\n", unit1("é")) + "\r\n").encode(encoding))
    fill_document(path, path, "en", "de", lambda *_: ["Ö€"])
    text = path.read_bytes().decode(encoding)
    assert text.startswith(head) and text.count("\r\n") == text.count("\n") == 3
    assert etree.parse(path).findtext(".//{*}target") == "Ö€"


def test_a_failed_or_overtaken_fill_leaves_the_file(tmp_path):
    def fail(texts, contexts):
        raise KeyboardInterrupt

    def edit(texts, contexts):
        (tmp_path / "job.xlf").write_text("saved meanwhile")
        return texts

    text = xliff1(unit1("a"))
    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path, text, fail)
    assert (tmp_path / "job.xlf").read_text() == text
    with pytest.raises(InputError, match="changed meanwhile"):
        fill(tmp_path, text, edit)
    assert (tmp_path / "job.xlf").read_text() == "saved meanwhile"
    with pytest.raises(InputError, match="Its languages: de to en"):
        fill(tmp_path, xliff1(unit1("a"), languages='source-language="de" target-language="en"'))


def test_malformed_xml_is_named_with_its_line(tmp_path):
    with pytest.raises(InputError, match=r"a\.tmx, line 3: not well-formed"):
        read(tmp_path, "a.tmx", tmx(tu(en="a", de="b"), tu(en="R&D", de="b")))
    with pytest.raises(InputError, match="not well-formed"):
        read(tmp_path, "a.xlf", "")
    with pytest.raises(InputError, match="expected <tmx>, got <xliff>"):
        read(tmp_path, "a.tmx", xliff1())


def test_only_the_files_own_entities_are_expanded(tmp_path):
    (tmp_path / "other.txt").write_text("outside")
    (tmp_path / "other.dtd").write_text('<!ENTITY e "outside">')
    unit = tu(en="a &e;", de="b")
    inner = '<!DOCTYPE tmx [<!ENTITY e "inside">]>'
    assert read(tmp_path, "a.tmx", tmx(unit, doctype=inner))[0] == [("a inside", "b")]
    growing = "".join(f'<!ENTITY e{n} "{f"&e{n + 1};" * 10}">' for n in range(7))
    for doctype in (
        f'<!DOCTYPE tmx [<!ENTITY e SYSTEM "{tmp_path}/other.txt">]>',
        f'<!DOCTYPE tmx SYSTEM "{tmp_path}/other.dtd">',
        f'<!DOCTYPE tmx [<!ENTITY % p SYSTEM "{tmp_path}/other.dtd"> %p;]>',
        f'<!DOCTYPE tmx [<!ENTITY e "&e0;">{growing}<!ENTITY e7 "long">]>',
    ):
        with pytest.raises(InputError, match="not well-formed"):
            read(tmp_path, "a.tmx", tmx(unit, doctype=doctype))
        with pytest.raises(InputError, match="not well-formed"):
            fill(tmp_path, doctype + xliff1(unit1("a &e;")))
