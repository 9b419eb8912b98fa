"""The page, in headless Chromium."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright
from server_helpers import PAIRS, metric, serving, tiny_translator

CHROMIUM = shutil.which("chromium")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "Show the tag.", f"😀 Datei <img src=x onerror=alert(1)> <b>Text</b> {'Ordner' * 9}"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def translator(tmp_path_factory, tiny_model):
    with tiny_translator(tmp_path_factory.mktemp("page"), tiny_model, [*PAIRS, MARKUP]) as made:
        yield made


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # A sanitizer's preloaded runtime is for Python; Chromium does not start under it.
        environment = os.environ | {"LD_PRELOAD": ""}
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE, env=environment)


@pytest.fixture
def page(browser):
    """Fails a test whose page throws, or asks for anything that is not on this machine."""
    errors, urls = [], []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)


def visit(page, client):
    page.goto(str(client.base_url))
    expect(page.locator("#source")).to_be_focused()  # autofocus may come after the load event


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def enter(page, text):
    press(page, "Control+a")
    page.keyboard.insert_text(text)
    press(page, "Enter")


def test_translate_inspect_correct_and_remove_by_keyboard(page, translator):
    (source, target), corrected = PAIRS[0], "Alle Seiten drucken."
    with serving(translator) as client:
        visit(page, client)
        expect(page.locator("#languages")).to_have_text("English to German")
        enter(page, source)
        expect(page.locator("#mixed")).to_have_text(target)
        expect(page.locator("#plain")).to_have_text(translator.translate([source], stores=[])[0])
        words = client.post("/explain", json={"q": source}).json()["words"]
        shades = page.locator("#mixed button").evaluate_all(
            "all => all.map(each => parseFloat(each.style.getPropertyValue('--share')))"
        )
        assert shades == pytest.approx([100 * word["memory_share"] for word in words], abs=0.51)

        press(page, "Tab", "Tab", "End", "ArrowLeft", "ArrowRight")
        expect(page.locator("#evidence-title")).to_contain_text("“Dokument”")
        first = page.locator("#neighbors li").first
        expect(first).to_contain_text(source)
        expect(first.locator("mark")).to_have_text("Dokument")

        press(page, *["Tab"] * (page.locator("#neighbors button").count() + 1))
        enter(page, corrected)
        expect(page.locator("#status")).to_contain_text("Saved")
        expect(page.locator("#mixed")).to_have_text(corrected)
        assert translator.translate([source]) == [corrected]

        press(page, "Tab", "Tab", "Enter", "Tab")
        expect(page.get_by_label(f"Remove: {corrected}")).to_be_focused()
        page.once("dialog", lambda dialog: dialog.dismiss())
        press(page, "Enter")
        assert translator.translate([source]) == [corrected]
        page.once("dialog", lambda dialog: dialog.accept())
        press(page, "Enter")
        expect(page.locator("#mixed")).to_have_text(target)
        assert translator.translate([source]) == [target]


def test_stored_markup_stays_text_on_a_narrow_screen(page, translator):
    page.set_viewport_size({"width": 320, "height": 640})
    with serving(translator) as client:
        visit(page, client)
        enter(page, MARKUP[0])
        expect(page.locator("#mixed")).to_have_text(MARKUP[1])
        page.locator("#mixed").get_by_role("button", name="Datei", exact=True).click()
        own = page.locator("#neighbors li", has_text=MARKUP[1])
        expect(own.locator("mark").first).to_have_text("Datei")
        page.get_by_label("Search the memory").fill("<IMG")
        press(page, "Enter")
        expect(page.locator("#found li")).to_contain_text([MARKUP[1]])
        assert page.locator("main img, main b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_keys_open_the_page_step_by_step(page, translator):
    with serving(translator, api_key="first", admin_key="second") as client:
        visit(page, client)
        enter(page, PAIRS[1][0])
        expect(page.locator("#status")).to_contain_text("Invalid API key")
        for key, may_edit in [("first", False), ("second", True)]:
            page.get_by_label("Key", exact=True).fill(key)
            press(page, "Enter")
            expect(page.locator("#key-note")).to_contain_text("change" if may_edit else "admin key")
            page.get_by_role("button", name="Translate").click()
            expect(page.locator("#mixed")).to_have_text(PAIRS[1][1])
            expect(page.locator("#correct-form")).to_be_visible(visible=may_edit)
            expect(page.locator("#memory")).to_be_visible(visible=may_edit)


@pytest.fixture
def other_site(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_another_sites_page_neither_reads_nor_changes_the_memory(page, translator, other_site):
    with serving(translator) as client:
        page.goto(other_site)
        outcomes = page.evaluate(
            """(url) => Promise.allSettled([
              fetch(`${url}/suggest?q=Planted&s=Gepflanzt`, { method: "POST", mode: "no-cors" }),
              fetch(`${url}/pairs`),
            ])""",
            str(client.base_url),
        )
        assert outcomes[1]["status"] == "rejected"
        for route in ("/suggest", "/pairs"):  # they arrived, so it is the server that refused
            assert metric(client, "knnmt_requests_total", route=route, status="403") == 1
    assert translator.store.lookup(["Planted"]) == [None]


def test_the_api_docs_need_no_network(page, translator):
    with serving(translator) as client:
        page.goto(f"{client.base_url}/docs")
        expect(page.locator('[data-path="/pairs/remove"]')).to_be_visible()
