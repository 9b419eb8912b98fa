import json
import math
import os
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict

import pytest

from knnmt import Datastore, InputError, Pair, Translator
from knnmt.explain import token_span

BOARDS = [
    Pair("Open the board.", "Öffne die Pinnwand.", origin="boards.tmx"),
    Pair("Close the board.", "Schließe die Pinnwand.", origin="boards.tmx"),
]
CARDS = [
    Pair("Delete the card %s.", "Lösche den Zettel %s.", "menu", origin="cards.po"),
    Pair("Print [bold]it[/bold] :smile:", "Drucke [bold]es[/bold] :smile: \x1b[2J\x9b0m"),
]
PAPER = {"k": 8, "knn_temperature": 100.0, "knn_weight": 0.7}


@pytest.fixture(scope="module")
def stores(tmp_path_factory, t5_small):
    folder = tmp_path_factory.mktemp("explain")
    for name, pairs in (("boards", BOARDS), ("cards", CARDS)):
        with closing(Datastore.build(folder / name, pairs, model=t5_small, threads=1)):
            pass
    return [folder / "boards", folder / "cards"]


@pytest.fixture(scope="module")
def translator(stores, t5_small):
    with Translator(t5_small, store=stores, precision="float32", threads=1) as translator:
        yield translator


def tokens_of(explanation):
    return [token for sentence in explanation.sentences for token in sentence.tokens]


@pytest.mark.parametrize("options", [{}, PAPER])
def test_the_figures_are_those_of_the_search(translator, options):
    lines = ["Delete the board. Open the card %s.", ""]
    explanation, blank = translator.explain(lines, neighbors=1024, **options)
    result = next(translator.results(lines, **options))
    assert (explanation.translation, blank.sentences) == (result.text, [])
    scores = [score for each in result.sentences for score in each.hypotheses[0].token_scores]
    for token, score in zip(tokens_of(explanation), scores, strict=True):
        weight = token.knn_weight
        mixed = weight * token.knn_probability + (1 - weight) * token.model_probability
        assert token.probability == pytest.approx(mixed, abs=1e-4)
        assert token.probability == pytest.approx(math.exp(score), abs=1e-3)
        votes = [neighbor.weight for neighbor in token.neighbors]
        assert sum(votes) == pytest.approx(token.knn_probability, abs=1e-4)
        assert votes == sorted(votes, reverse=True)
        assert token.knn_preferred is None or token.knn_probability < 0.5


def test_each_token_is_marked_in_its_stored_sentence_whichever_store_has_it(translator):
    (explanation,) = translator.explain(["Delete the board."], **PAPER)
    stored = {pair.target: pair for pair in BOARDS + CARDS}
    origins = set()
    for token in tokens_of(explanation):
        for neighbor in token.neighbors:
            pair = stored[neighbor.target]
            assert neighbor.target[neighbor.start : neighbor.end].strip() == token.text.strip()
            assert (neighbor.source, neighbor.context) == (pair.source, pair.context)
            assert neighbor.store.endswith("boards" if pair in BOARDS else "cards")
            origins.add(neighbor.origin)
    assert {"boards.tmx", "cards.po"} <= origins


def test_a_stored_translation_is_said_to_be_reused_and_points_at_itself(translator):
    (explanation,) = translator.explain([BOARDS[0].source])
    assert (explanation.reused, explanation.translation) == (True, BOARDS[0].target)
    assert "".join(token.text for token in tokens_of(explanation)).strip() == BOARDS[0].target
    assert {token.neighbors[0].source for token in tokens_of(explanation)} == {BOARDS[0].source}


def test_without_a_store_the_model_decides(tiny_model):
    with Translator(tiny_model, threads=1) as plain:
        tokens = tokens_of(plain.explain(["Open it."], max_length=4)[0])
        with pytest.raises(InputError, match="neighbors"):
            plain.explain(["Open it."], neighbors=-1)
    assert tokens
    for token in tokens:
        assert (token.probability, token.knn_weight) == (token.model_probability, 0)


def test_spans_step_over_what_the_model_never_saw():
    pieces, text = [" Die", " ", "X1", " Da", "tei", " geht", ""], "<b>Die %(name)s Da_tei geht</b>"
    spans = [token_span(pieces, position, text) for position in range(len(pieces))]
    assert [text[slice(*span)] for span in spans] == [
        "Die",
        " ",
        "%(name)s",
        "Da",
        "tei",
        "geht",
        "",
    ]
    assert spans[-1][0] == text.index("</b>")


def test_a_digit_after_a_code_is_not_taken_for_the_stand_ins():
    assert token_span([" X", "1", " 1", " ist", " leer"], 2, "%R1 ist leer") == (2, 3)


def test_spans_in_a_long_text_with_a_code_in_every_clause():
    pieces = [" Die", " Da", "tei", " X", " fehlt", ","] * 40
    text = "Die Da_tei %s fehlt, " * 40
    spans = [token_span(pieces, position, text) for position in range(len(pieces))]
    assert [text[slice(*span)] for span in spans] == ["Die", "Da", "tei", "%s", "fehlt", ","] * 40


def test_lines_explained_together_are_as_each_alone(translator):
    lines = ["Open the card. Close it.", "", BOARDS[1].source, "Delete the board %s."]
    together = translator.explain(lines)
    assert together == [translator.explain([line])[0] for line in lines]
    assert [each.to_json() for each in together] == list(map(asdict, together))


def run(*arguments, **settings):
    command = [sys.executable, "-m", "knnmt", "explain", "--threads", "1", *arguments]
    environment = os.environ | {"COLUMNS": "120", "NO_COLOR": "1", "TERM": "dumb"}
    output = subprocess.check_output(command, encoding="utf-8", env=environment, **settings)
    assert all(char.isprintable() for char in output.replace("\n", ""))
    return output


def test_the_command_shows_stored_text_as_text(stores):
    table = run("--store", stores[1], CARDS[1].source)
    assert r"Drucke [bold]es[/bold] :smile: \x1b[2J\x9b0m" in table
    assert "#1 [Druck]e" in table
    lines = run("--store", stores[1], "--json", input=f"{CARDS[1].source}\n\n").splitlines()
    first, blank = map(json.loads, lines)
    assert first["sentences"][0]["tokens"][0]["neighbors"][0]["target"] == CARDS[1].target
    assert blank["sentences"] == []
