import pytest

from knnmt.languages import choose, closeness, direction, language_tag


@pytest.mark.parametrize(
    ("wanted", "found", "serves"),
    [
        ("en", "EN", True),
        ("en", "en-US", True),
        ("de", "ger", True),
        ("de_DE", "deu-de", True),
        ("pt-BR", "pt", True),
        ("he", "iw", True),
        ("zh-Hans", "zh-CN", True),
        ("pt-BR", "pt-PT", False),
        ("zh-Hans", "zh-TW", False),
        ("sr-Cyrl", "sr@latin", False),
        ("en", "de", False),
        ("fi", "fil", False),
        ("en", "", False),
    ],
)
def test_which_tags_serve(wanted, found, serves):
    assert bool(closeness(wanted, found)) == serves


def test_the_usual_variant_is_preferred_and_no_tag_serves_twice():
    assert choose("en", "de", ("de-CH", "en-GB", "de-DE", "en-US")) == ("en-US", "de-DE")
    assert choose("en", "zh", ("en", "zh-TW", "zh-CN")) == ("en", "zh-CN")
    assert choose("en", "en-GB", ("en-GB", "en-AU")) == ("en-AU", "en-GB")
    assert choose("en", "en-GB", ("en-GB",)) == (None, "en-GB")


def test_direction():
    assert direction("en", "de", "en-US", None) == 1
    assert direction("de", "en", "en-US", "de-DE") == -1
    assert direction("de", "en", "en-US", None) == 0
    assert direction("en", "fr", "en", "de") == 0


def test_labels():
    labels = ["German", "deutsch", "Text (de-AT)", "German (Austria)", "comment", ""]
    assert [language_tag(x, ["de"]) for x in labels] == ["de", "de", "de-AT", "de", None, None]
