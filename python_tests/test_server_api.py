"""What the server answers, against the Python API and a LibreTranslate client."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from libretranslatepy import LibreTranslateAPI
from server_helpers import PAIRS, metric, serving, tiny_translator
from store_helpers import make_pairs

from knnmt.options import Options
from knnmt.server.markup import Segment, cut_html, cut_text

LINES = ["Save all pages.", "Open the window.", PAIRS[0][0], "", "Print %s, größer & schöner."]
LANGUAGES = {"source": "en", "target": "de"}


@pytest.fixture(scope="module")
def translator(tmp_path_factory, tiny_model):
    with tiny_translator(tmp_path_factory.mktemp("api"), tiny_model) as translator:
        yield translator


@pytest.fixture(scope="module")
def client(translator):
    with serving(translator) as client:
        yield client


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def translate(client, q, **more):
    return post(client, "/translate", q=q, **LANGUAGES, **more)["translatedText"]


@pytest.mark.parametrize("q", [LINES[-1], LINES])
@pytest.mark.parametrize("how", ["json", "data", "params", "multipart"])
def test_every_kind_of_body_gives_the_python_translation(client, translator, how, q):
    body = {"q": q, "format": "text", "api_key": "", "secret": "x", "beam": 2, **LANGUAGES}
    lines = q if isinstance(q, list) else [q]
    if how == "multipart":
        parts = [("q", line) for line in lines] + [("beam", "2"), *LANGUAGES.items()]
        response = client.post("/translate", files=[(name, (None, text)) for name, text in parts])
    else:
        response = client.post("/translate", **{how: body})
    expected = translator.translate(lines, beam=2)
    assert response.json() == {"translatedText": expected if q is lines else expected[0]}


def test_a_libretranslate_client_works_unchanged(translator, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(translator, api_key="first") as client:
        api = LibreTranslateAPI(str(client.base_url), "first")
        assert api.translate(LINES[0], "en", "de") == translator.translate(LINES[:1])[0]
        assert api.translate(PAIRS[1][0], "auto", "de") == PAIRS[1][1]
        assert api.detect("Hello") == [{"language": "en", "confidence": 0}]
        assert api.languages() == [
            {"code": "en", "name": "English", "targets": ["de"]},
            {"code": "de", "name": "German", "targets": []},
        ]


def test_alternatives_and_auto_follow_the_shape_of_q(client, translator):
    (expected,) = translator.results(LINES[:1], nbest=7, beam=7)
    best, *others = dict.fromkeys(expected.texts)
    body = {"source": "auto", "target": "de-DE", "alternatives": 6}
    one = {
        "translatedText": best,
        "alternatives": others,
        "detectedLanguage": {"language": "en", "confidence": 0},
    }
    assert others
    assert post(client, "/translate", q=LINES[0], **body) == one
    assert post(client, "/translate", q=LINES[:1], **body) == {k: [v] for k, v in one.items()}


def test_a_long_list_and_many_clients_get_their_own_lines(client, translator):
    lines = [source for source, _ in make_pairs(200)]
    expected = translator.translate(lines, max_length=4)
    assert translate(client, lines, max_length=4) == expected
    with ThreadPoolExecutor(32) as pool:
        answers = pool.map(lambda line: translate(client, line, max_length=4), lines[:64])
        assert list(answers) == expected[:64]


def test_the_memory_can_be_left_out(client, translator):
    (alone,) = translator.translate([PAIRS[0][0]], stores=[])
    assert translate(client, PAIRS[0][0], use_memory=False) == alone != PAIRS[0][1]


def test_stored_lines_inside_a_text_are_reused(client, translator):
    wrapped = "Save all pages of\nthe document."
    text = f"{PAIRS[0][0]}\r\n\r\n{wrapped}\n{PAIRS[1][0]}\n"
    (middle,) = translator.translate([wrapped])
    assert translate(client, text) == f"{PAIRS[0][1]}\r\n\r\n{middle}\n{PAIRS[1][1]}\n"


def test_html_keeps_its_markup_and_gains_none(client):
    pairs = [
        {"source": "Cut & paste", "target": "<script>x</script> & so"},
        {"source": "Click <b>OK</b> &lt;now&gt;", "target": "<b>OK</b> <i>klicken</i> &lt;"},
    ]
    post(client, "/pairs", pairs=[pair | {"origin": "html"} for pair in pairs])
    page = (
        '<!DOCTYPE html><P title="a>b">\n Save the\n document. </P><script>if (a<b) Open()</script>'
        "<ul><li>Cut &amp; paste<li>Click <b>OK</b> &lt;now&gt;</ul>"
        '<div translate="no">Open <div>the</div> file.</div><!-- Open the file. -->'
    )
    expected = (
        page.replace("Save the\n document.", PAIRS[0][1])
        .replace("Cut &amp; paste", "&lt;script&gt;x&lt;/script&gt; &amp; so")
        .replace(pairs[1]["source"], "<b>OK</b> &lt;i&gt;klicken&lt;/i&gt; &lt;")
    )
    assert translate(client, page, format="html") == expected
    kept = ['<a href="a<b">', "</a>", "<code>open <i>it</i></code>", "<img\nalt=x>"]
    searched = translate(client, "Open {}the file{} with {} or {}.".format(*kept), format="html")
    assert [searched.count(piece) for piece in kept] == [1] * 4
    assert translate(client, f"&#{'1' * 5000};", format="html") == "\ufffd"
    assert post(client, "/pairs/remove", origin="html")["removed"] == 2


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_cutting_loses_nothing(data):
    def echo(parts):
        return "".join(p.restore(p.text) if isinstance(p, Segment) else p for p in parts)

    def text_of(*pieces):
        return "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=12)))

    text = text_of("a", " b", "\n", "\r\n", "\r")
    assert echo(cut_text(text, lambda lines: [data.draw(st.booleans()) for _ in lines])) == text
    tags = "<p>", "</p>", "<b>", "</b>", "<br/>", "<a x='>'>", "<code>", "</code>", "<!-- <p> -->"
    page = text_of("word", "two words", "&amp;", "&lt;", "&gt;", "&amp;lt;", "<![if x]>", *tags)
    assert echo(cut_html(page)) == page


@pytest.mark.parametrize(
    ("request_parts", "status", "cause"),
    [
        ({"json": LANGUAGES}, 400, "q"),
        ({"json": {"q": 3}}, 400, "q"),
        ({"json": ["a"]}, 400, "object"),
        ({"json": {"q": "a", "source": "en", "target": "fr"}}, 400, "translates en to de"),
        ({"json": {"q": "a", "source": "de", "target": "de"}}, 400, "translates en to de"),
        ({"json": {"q": "a", "format": "pdf"}}, 400, "format"),
        ({"json": {"q": "a", "beam": 256}}, 400, "32"),
        ({"json": {"q": "a", "nbest": 3, "beam": 2}}, 400, "nbest"),
        ({"json": {"q": "a" * 100_001}}, 400, "100,000"),
        ({"data": {"q": "a", "temperature": "nan"}}, 400, "temperature"),
        ({"content": b"q=%ff"}, 400, "utf-8"),
        ({"content": b'{"q": "\\ud800"}', "type": "application/json"}, 400, "Cannot read"),
        ({"content": b"[" * 100_000, "type": "application/json"}, 400, "Cannot read"),
        ({"content": b"q", "type": "multipart/form-data; boundary=b"}, 400, ""),
        ({"files": {"q": ("a.txt", b"a")}}, 400, "files"),
        ({"content": b"q=a", "type": "text/plain"}, 415, "application/json"),
    ],
)
def test_a_bad_request_is_told_why(client, request_parts, status, cause):
    parts = dict(request_parts)
    headers = {"Content-Type": parts.pop("type")} if "type" in parts else {}
    response = client.post("/translate", headers=headers, **parts)
    assert response.status_code == status
    assert cause in response.json()["error"]


def test_a_pair_is_added_found_used_and_removed(client, translator):
    source, before = PAIRS[2]
    pair = {"source": source, "target": "Große Luke zu.", "date": "2030-01-02T03:04:05Z"}
    report = post(client, "/pairs", pairs=[pair, {"source": " ", "target": "leer"}])
    assert (report["added"], report["replaced"], report["blank"]) == (1, 1, 1)
    assert translate(client, source) == pair["target"]
    stored = pair | {"context": None, "origin": "server", "synthetic": False}
    assert client.get("/pairs", params={"q": "GROSSE"}).json() == {"pairs": [stored], "more": False}
    assert client.get("/pairs", params={"q": before}).json()["pairs"] == []

    removal = {"pairs": [{"source": source, "target": pair["target"]}]}
    gone = {"removed": 1, "pairs": [stored]}
    assert post(client, "/pairs/remove", dry_run=True, **removal) == gone
    assert post(client, "/pairs/remove", **removal) == gone
    assert translate(client, source) == before
    assert client.post("/pairs/remove", json={}).status_code == 400
    assert client.post("/pairs/remove", json={"origin": "a", "dryrun": True}).status_code == 400


def test_a_suggestion_is_a_correction(client):
    assert client.post("/suggest", data={"q": "Hi", "s": "Moin", **LANGUAGES}).json()["success"]
    assert translate(client, "Hi") == "Moin"
    assert client.post("/suggest", data={"q": "Hi", "s": "Salut", "target": "fr"}).is_client_error
    assert post(client, "/pairs/remove", sources=["Hi"])["removed"] == 1


def test_pages_of_a_search_cover_the_store(client, translator, monkeypatch):
    monkeypatch.setattr("knnmt.store.inspection._SEARCH_BLOCK", 3)
    pages = [client.get("/pairs", params={"limit": 3, "offset": at}).json() for at in (0, 3)]
    found = [pair["source"] for page in pages for pair in page["pairs"]]
    assert found == [pair.source for pair in translator.store.pairs()][::-1]
    assert [page["more"] for page in pages] == [True, False]


@pytest.mark.parametrize("line", [LINES[0], PAIRS[1][0]])
def test_an_explanation_is_pythons_with_words(client, translator, line):
    answer = post(client, "/explain", q=line, knn_weight=0.9)
    words = answer.pop("words")
    assert answer == translator.explain([line], knn_weight=0.9)[0].to_json()
    text, tokens = answer["translation"], answer["sentences"][0]["tokens"]
    expected = [word for each in text.split() if (word := each.strip(".,;:!?"))]
    assert [text[word["start"] : word["end"]] for word in words] == expected
    for word in words:
        own = [tokens[number] for number in word["tokens"]]
        assert (
            "".join(token["text"] for token in own).strip(" .") == text[word["start"] : word["end"]]
        )
        shares = [1 - 0.1 * token["model_probability"] / token["probability"] for token in own]
        assert min(shares) - 1e-3 <= word["memory_share"] <= max(shares) + 1e-3


def test_metrics_count_what_was_done(client):
    def counts():
        names = "knnmt_segments_total", "knnmt_reused_segments_total"
        answered = metric(client, "knnmt_requests_total", route="/translate", status="200")
        return answered, *(metric(client, name) for name in names)

    before = counts()
    translate(client, LINES[:3])
    assert [after - each for each, after in zip(before, counts(), strict=True)] == [1, 3, 1]
    assert client.get("/my-secret").json() == {"error": "Not Found"}
    assert "secret" not in client.get("/metrics").text
    assert client.get("/health").json() == {"status": "ok"}


def test_the_description_has_every_option_with_its_help(client):
    operation = client.get("/openapi.json").json()["paths"]["/translate"]["post"]
    described = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    for option in fields(Options):
        assert described[option.name]["description"] == option.metadata["help"]
        assert described[option.name].get("default") == option.default


def test_schemathesis_finds_no_server_error(tmp_path, tiny_model):
    with tiny_translator(tmp_path, tiny_model) as translator, serving(translator) as client:
        command = [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{client.base_url}/openapi.json",
        ]
        command += ["--checks=not_a_server_error,response_schema_conformance", "--seed=1"]
        command += ["--phases=examples,fuzzing", "--max-examples=5"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert metric(client, "knnmt_requests_total", route="/translate", status="200")
