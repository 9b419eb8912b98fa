"""Real files from translation tools, read as the Translate Toolkit reads them, and filled."""

import os
import re
import shutil
import subprocess
from collections import Counter

import pytest
from lxml import etree
from translate.storage import pypo, tmx, xliff, xliff2

from knnmt import Translator
from knnmt.corpus import fill_document, read_pairs, write_pairs
from knnmt.errors import InputError
from knnmt.models import load_model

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


def fill(path, name):
    """Greedy search and no screen to fit keep this quick; neither changes how codes are kept."""
    model = load_model("google-t5/t5-small", *languages(name))
    with Translator(model, precision="float32") as translator:
        report = fill_document(
            path,
            path,
            *languages(name),
            lambda texts, contexts: translator.translate(texts, contexts=contexts, beam=1),
        )
    assert report.filled


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="gettext's msgfmt is not installed")
@pytest.mark.parametrize("name", PO)
def test_an_emptied_catalogue_is_filled_and_passes_msgfmt(shared_data, tmp_path, name):
    path = tmp_path / name
    empty = ["msgfilter", "--keep-header", "-i", shared_data / "tm-files" / name, "-o", path]
    subprocess.run([*empty, "sed", "d"], check=True)
    fill(path, name)
    check = ["msgfmt", "-c", "--use-fuzzy", "--statistics", "-o", tmp_path / "out.mo", path]
    run = subprocess.run(check, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    assert (run.returncode, run.stderr) == (0, "0 translated messages, 376 fuzzy translations.\n")
    assert not list(read_pairs(path, *languages(name)))


def codes(element):
    return Counter((code.tag, *code.attrib.items()) for code in element.iterdescendants())


@pytest.mark.parametrize("name", [name for name in XLIFF if "validators" not in name])
def test_emptied_xliff_is_filled_with_the_inline_codes_of_its_sources(shared_data, tmp_path, name):
    path, tree = tmp_path / name, etree.parse(shared_data / "tm-files" / name)
    for target in list(tree.iter("{*}target")):
        if len(target):  # those with codes
            target.getparent().remove(target)
    tree.write(path)
    fill(path, name)
    filled = etree.parse(path)
    for source in filled.xpath("//*[local-name()='source'][*][not(../@translate)]"):
        unit = source.getparent()
        original, target = next(unit.iter("{*}seg-source"), source), unit.find("{*}target")
        assert codes(target) == codes(original)
        assert bool("".join(target.itertext()).strip()) == bool("".join(source.itertext()).strip())
