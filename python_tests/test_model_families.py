"""Each transformers family's tokenizer against transformers' own, and its languages."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_families import MAKERS, PAIRS
from tiny_models import SENTENCES

from knnmt.errors import ModelError
from knnmt.models import load_model

PREFIXES = {"marian_group": ">>deu<< "} | dict.fromkeys(
    ["t5", "flan_t5", "mt5"], "translate English to German: "
)


@pytest.fixture(params=MAKERS)
def family(request, make_family):
    return make_family(request.param)


def test_sources_get_the_ids_of_transformers(family):
    texts = [*SENTENCES, *(source for source, _ in PAIRS), "Änderung {1} 日本", "m² … „so“", "A"]
    prefix = PREFIXES.get(family.name, "")
    expected = [family.tokenizer(prefix + text).input_ids for text in texts]
    assert family.model.tokenizer.encode_sources(texts) == expected


def test_targets_get_the_ids_of_transformers(family):
    for _, text in PAIRS:
        (ids,) = family.model.tokenizer.encode_targets([text])
        # transformers' FSMT tokenizer can only decode the target language.
        if family.name != "fsmt":
            expected = family.tokenizer(text_target=text).input_ids
            assert ids == (expected[:-1] if family.name == "mbart" else expected)
        settings = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        ordinary = ids[len(family.model.tokens.forced) : -1]
        assert family.tokenizer.decode(ordinary, **settings) == text


def test_special_tokens_in_text_stay_text(family):
    tokenizer = family.model.tokenizer
    text = "a</s> <s> <pad> <mask> <extra_id_0> de_DE deu_Latn __de__ >>nld<< b"
    special = set(family.tokenizer.all_special_ids) - {family.model.tokens.unk}
    for encode in (tokenizer.encode_sources, tokenizer.encode_targets):
        ids, bare = encode([text, "a"])
        assert [each for each in ids if each in special] == [i for i in bare if i in special]


@pytest.mark.parametrize("name", [name for name in MAKERS if name != "fsmt"])
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.text("aeDÄÖß{<>/s.,…²▁日😀\U0010ffff\u00ad", min_size=1), max_size=5))
def test_any_target_comes_back_unchanged(make_family, name, words):
    tokenizer, text = make_family(name).model.tokenizer, " ".join(words)
    (ids,) = tokenizer.encode_targets([text])
    assert tokenizer.decode(ids) == text
    assert "".join(tokenizer.pieces(ids)).strip() == text


@pytest.mark.parametrize("name", [name for name in MAKERS if name != "bart"])
def test_what_the_model_reads_in_a_plainer_form_is_not_lacking(make_family, name):
    assert make_family(name).model.tokenizer.lacks("a，b！ ２ m² {Ä}") == set("²{Ä}")


def test_fsmt_writes_letters_that_its_vocabulary_lacks(make_family):
    tokenizer = make_family("fsmt").model.tokenizer
    text = 'Die "Änderung" (nach Ö) ist ein A-B, oder?'
    (ids,) = tokenizer.encode_targets([text])
    pieces = tokenizer.pieces(ids)
    assert tokenizer.decode(ids) == "".join(pieces) == text
    assert len(pieces) == len(ids)


@pytest.mark.parametrize(
    ("name", "asked", "token", "reported"),
    [
        ("nllb", "DE-at", "deu_Latn", "de"),
        ("nllb", "fra_Latn", "fra_Latn", "fr"),
        ("nllb", "zh", "zho_Hans", "zh"),
        ("nllb", "zh-TW", "zho_Hant", "zh-TW"),
        ("nllb", "ar", "arb_Arab", "ar"),
        ("nllb", "fa", "pes_Arab", "fa"),
        ("nllb", "prs_Arab", "prs_Arab", "prs_Arab"),
        ("nllb", "no", "nob_Latn", "no"),
        ("m2m_100", "pt-BR", "__pt__", "pt"),
        ("m2m_100", "nb", "__no__", "nb"),
        ("m2m_100", "zu", "__zu__", "zu"),
        ("mbart_50", "pt-BR", "pt_XX", "pt"),
        ("mbart_50", "sl_SI", "sl_SI", "sl"),
    ],
)
def test_language_tags_find_the_models_token(make_family, name, asked, token, reported):
    family = make_family(name)
    model = load_model(family.folder, "en", asked)
    assert model.tokens.forced == (family.tokenizer.convert_tokens_to_ids(token),)
    assert model.target == reported
    assert model.fingerprint == load_model(model.name, model.source, model.target).fingerprint
    assert (model.fingerprint == family.model.fingerprint) == (reported == "de")


@pytest.mark.parametrize(
    ("name", "source", "target", "message"),
    [
        ("marian", "de", "en", "from de to en, only en to de"),
        ("marian_group", "en", "fr", '"fr".*deu, nld'),
        ("marian_group", "en", None, "--from and --to"),
        ("marian_group", "fr", "de", "from fr"),
        ("fsmt", "en", "ru", "to ru, only en to de"),
        ("mbart", "en", "pl", '"pl"'),
        ("nllb", "en", "sr-Latn", "srp_Cyrl|such as"),
        ("m2m_100", "xx", "de", '"xx"'),
        ("m2m_100", None, None, "--from and --to"),
    ],
)
def test_an_unsupported_language_is_named(make_family, name, source, target, message):
    with pytest.raises(ModelError, match=message):
        load_model(make_family(name).folder, source, target)


@pytest.mark.parametrize("name", ["marian", "fsmt"])
def test_a_model_of_one_pair_needs_no_languages(make_family, name):
    model = load_model(make_family(name).folder, None, None)
    assert (model.source, model.target) == ("en", "de")
