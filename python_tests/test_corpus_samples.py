"""Real files from translation tools, against the Translate Toolkit's reading of them."""

import re
from collections import Counter

import pytest
from lxml import etree
from translate.storage import pypo, tmx, xliff, xliff2

from knnmt.corpus import read_pairs, write_pairs
from knnmt.errors import InputError

TMX = [
    "compliance-kit-2a-utf16.en-fr.tmx",
    "omegat-instant-start.en-fr.tmx",
    "omegat-website.en-fr.tmx",
    "toolkit-v11.en-ca.tmx",
    "trados-sample.en-de.tmx",
    "trados-workbench-utf16.en-de.tmx",
]
XLIFF = [
    "bolt-validators-v2.en-de.xlf",
    "linotp-angular.en-de.xlf",
    "ocelot-v2.en-fr.xlf",
    "symfony-validators.en-de.xlf",
    "trados-photoprinter.en-de.sdlxliff",
]
PO = ["allauth.en-de.po", "allauth.en-ro.po"]


def languages(name):
    return name.split(".")[-2].split("-")


def words(text):
    """Without what readers spell in their own ways: inline codes and layout."""
    return " ".join(re.sub('<g id="\\d+">|</g>|<x id="\\d+"/>|\x01', "", text).split())


def without_native_codes(path):
    """The Toolkit would give the content of a code as text."""
    tree = etree.parse(path)
    for code in tree.xpath(
        "//bpt | //ept | //ph | //it | //*[local-name()='mrk'][@translate='no']"
    ):
        code.text = None
    return etree.tostring(tree)


def toolkit_pairs(path):
    if path.suffix == ".po":
        for unit in pypo.pofile.parsestring(path.read_bytes()).units:
            if unit.istranslated():
                sources = unit.source.strings if unit.hasplural() else [unit.source]
                targets = unit.target.strings if unit.hasplural() else [unit.target]
                yield from ((sources[min(n, 1)], text) for n, text in enumerate(targets))
    elif path.suffix == ".tmx":
        for unit in tmx.tmxfile.parsestring(without_native_codes(path)).units:
            nodes = {
                (node.get("lang") or node.xpath("string(@xml:lang)"))[:2].lower(): node
                for node in unit.getlanguageNodes()
            }
            yield [unit.getNodeText(nodes[language]) for language in languages(path.name)]
    else:
        reader = xliff2.Xliff2File if "-v2." in path.name else xliff.xlifffile
        for unit in reader.parsestring(without_native_codes(path)).units:
            if unit.xmlelement.find("{*}target[@state='new']") is None:
                yield unit.source or "", unit.target or ""


@pytest.mark.parametrize("name", TMX + XLIFF + PO)
def test_pairs_are_those_of_an_independent_reader(shared_data, name):
    path = shared_data / "tm-files" / name
    expected = [(words(source), words(target)) for source, target in toolkit_pairs(path)]
    found = [(words(p.source), words(p.target)) for p in read_pairs(path, *languages(name))]
    assert found
    assert found == [pair for pair in expected if all(pair)]


@pytest.mark.parametrize("name", TMX + XLIFF + PO)
def test_pairs_survive_an_export(shared_data, tmp_path, name):
    pairs = list(read_pairs(shared_data / "tm-files" / name, *languages(name)))
    for export in (tmp_path / "a.tmx", tmp_path / "a.tsv"):
        write_pairs(export, pairs, *languages(name))
        assert list(read_pairs(export, *languages(name))) == pairs
    assert len(tmx.tmxfile.parsefile(str(tmp_path / "a.tmx")).units) == len(pairs)


def test_the_truncated_sample_is_named_with_its_line(shared_data):
    path = shared_data / "tm-files" / "dgt-utf16-truncated.de-nl.tmx"
    with pytest.raises(InputError, match=r"de-nl\.tmx, line 1000: not well-formed"):
        list(read_pairs(path, "de", "nl"))
