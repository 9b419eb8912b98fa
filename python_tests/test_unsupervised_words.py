import pytest
import torch
import toy_languages
from hypothesis import given, settings
from hypothesis import strategies as st

from knnmt import InputError
from knnmt.unsupervised import matching, stages
from knnmt.unsupervised.corpus import Corpus, WrittenText
from knnmt.unsupervised.mapping import map_vectors, seed_pairs
from knnmt.unsupervised.preparing import Given, encode_text, match_words
from knnmt.unsupervised.settings import Settings, Shape
from knnmt.unsupervised.tokenizer import WordTokenizer
from knnmt.unsupervised.vectors import (
    Vectors,
    neighbor_counts,
    read_vectors,
    vectors_for,
    write_vectors,
)
from knnmt.unsupervised.vocabulary import EOS, RARE, START, spaced, split

TEXT = ["The man's dog sees Paris.", "L'homme (a man) sees the t-shirt, in Paris!"] * 3
SMALL = Settings(shape=Shape(16, 16))


def encoded(lines, merges=0):
    return WrittenText.read(lines).encode("en", 100, 2, merges, False)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.text("abÉ1'’-.,(“%中ि", min_size=1), min_size=1).map(" ".join))
def test_splitting_loses_nothing(text):
    assert "".join(spaced(split(text))) == text


def test_a_word_is_the_same_token_beside_any_mark():
    assert split("L'homme (homme), man's 3.5 t-shirt नमस्ते") == (
        ["L'￭", "homme", "(￭", "homme", "￭)", "￭,", "man", "￭'s", "3.5", "t-shirt", "नमस्ते"]
    )


@pytest.mark.parametrize("merges", [0, 12])
def test_case_comes_back(merges):
    words, corpus = encoded(TEXT, merges)
    assert [corpus[i].tolist() for i in (0, 1)] == [words.encode(line) for line in TEXT[:2]]
    assert any(len(words.pieces(word)) > 1 for word in split(TEXT[1])) == bool(merges)
    tokenizer = WordTokenizer(words, words)
    for line in [*TEXT[:2], "the dog sees Paris", "THE DOG SEES PARIS."]:
        (ids,) = tokenizer.encode_sources([line.lower()])
        assert tokenizer.translating(line).decode(ids) == line


def test_the_next_word_decides_between_two_cases():
    lines = ["Ein Junge rennt.", "Ein Junge sitzt.", "Zwei junge Männer."] * 2
    tokenizer = WordTokenizer(*[encoded(lines)[0]] * 2)
    assert list(map(tokenizer.decode, tokenizer.encode_targets(lines))) == lines


def test_unknown_words_and_numbers_are_copied_and_never_lost():
    words, _ = encoded([*TEXT, "12 12 12"])
    sees, dog, stop = words.encode("sees dog.")
    writer = WordTokenizer(words, words).translating("Ada sees 12 dog.")
    assert writer.decode([RARE, sees, dog, RARE, stop, EOS]) == "Ada sees dog 12."
    assert writer.decode([sees, RARE, dog, stop, EOS]) == "Ada sees 12 dog."
    assert writer.decode([sees, dog, stop, EOS]) == "Ada sees 12 dog."
    assert writer.decode([RARE, sees, RARE, dog, RARE, stop, EOS]) == "Ada sees 12 dog."


def test_a_store_can_spell_what_the_vocabulary_lacks():
    words, _ = encoded(TEXT)
    tokenizer = WordTokenizer(words, words)
    for text in ["Zoë sees l'Étang (50%) in «Lyon», the dog.", "The dog sees $5 Quux"]:
        (ids,) = tokenizer.encode_targets([text])
        assert RARE not in ids and tokenizer.decode(ids) == text


def test_neighbours_are_counted_within_sentences():
    counts = neighbor_counts(Corpus.of([[5, 6], [6]]), 7, [1, 0.5]).todok()
    expected = {(START, 5): 1, (5, 6): 1, (6, EOS): 2, (START, 6): 1.5, (5, EOS): 0.5}
    assert dict(counts) == expected | {(START, EOS): 0.5}


def test_csls_in_blocks_is_the_formula(monkeypatch):
    monkeypatch.setattr(matching, "_BLOCK", 200)
    torch.manual_seed(0)
    ours, theirs = torch.randn(37, 5), torch.randn(29, 5)
    dots = ours @ theirs.T
    expected = (
        2 * dots - dots.sort(1).values[:, -10:].mean(1)[:, None] - dots.sort(0).values[-10:].mean(0)
    )
    blocks = list(matching.csls(ours, theirs))
    assert max(each.numel() for each in blocks) <= 200
    torch.testing.assert_close(torch.cat(blocks), expected)


@pytest.mark.parametrize("seed", ["identical", "numerals", "none", "dictionary"])
def test_the_mapping_undoes_a_noisy_rotation(seed):
    torch.manual_seed(0)
    table = torch.randn(12, 16)[torch.randint(12, [120])] + torch.randn(120, 16) * 0.6
    order = (torch.arange(120) + 10 * torch.rand(120)).argsort()
    rotated = (table + 0.03 * torch.randn(120, 16))[order] @ torch.linalg.qr(torch.randn(16, 16)).Q
    names = [
        [str(i) if i % 9 == 0 else f"x{i}" if i < 30 else f"{side}{i}" for i in range(120)]
        for side in "ab"
    ]
    first, second = Vectors(names[0], table), Vectors([names[1][i] for i in order], rotated)
    right = list(zip(*names, strict=True))
    pairs = seed_pairs(first, second, right[-20:] if seed == "dictionary" else seed)
    assert len(pairs) == {"identical": 40, "numerals": 14, "none": 0, "dictionary": 20}[seed]
    mapping = map_vectors(first, second, pairs)
    found = stages.induce(mapping.first, mapping.second, hints=False)
    assert stages.precision(found, second.words, right).share > 0.95


def test_words_are_matched_from_a_few_and_unlike_text_is_noticed():
    def match(first, second):
        torch.manual_seed(0)
        both = [encode_text(WrittenText.read(lines), "", SMALL) for lines in (first, second)]
        return match_words(both, Given(dictionary=seed), SMALL), *(words for words, _ in both)

    first, second = toy_languages.texts()
    seed = list(toy_languages.DICTIONARY.items())[::5]
    matched, ours, theirs = match(first, second)
    best = matched.lexicons[0].candidates[:, 0]
    found = {word: theirs.form(int(best[place])) for word, place in ours.ids.items()}
    assert stages.precision(found, theirs.words, toy_languages.DICTIONARY.items()).share > 0.9
    words = " ".join(second).split()
    words = [words[i] for i in torch.randperm(len(words))]
    jumbled = [" ".join(words[i : i + 7]) for i in range(0, len(words), 7)]
    assert match(first, jumbled)[0].likeness < 0.3 < matched.likeness


def test_skip_gram_puts_words_of_a_kind_together():
    chosen = Settings(embeddings="skip-gram", shape=Shape(16, 16))
    lines = [" ".join(f"{topic}{letter}" for letter in "abcdefghijkl") for topic in "xy"] * 200
    vectors = stages.embed(lines, chosen)
    unit = torch.nn.functional.normalize(vectors.table)
    nearest = (unit @ unit.T).fill_diagonal_(-1).argmax(1)
    assert [word[0] for word in vectors.words] == [vectors.words[i][0] for i in nearest]
    assert torch.equal(stages.embed(lines, chosen).table, vectors.table)


def test_skip_gram_looks_no_further_than_its_sentence():
    """A word that always stands alone is never trained, so it stays as small as it began."""
    lines = ["alone", " ".join("abcdefghijklmnopqrstuvwx")] * 200
    vectors = stages.embed(lines, Settings(embeddings="skip-gram", shape=Shape(16, 16)))
    largest = dict(zip(vectors.words, vectors.table.abs().amax(1), strict=True))
    assert largest.pop("alone") <= 1 / 16 < min(largest.values())


@pytest.mark.parametrize(
    "text",
    [
        "2 2\ncat 1 2\n\xa0 3 4.5\n",
        "\ufeffCat 1 2 \r\n\r\ncat 9 9\r\n\xa0 3 4.5",
        "cat\t1\t2\n\xa0\t3e0\t4.5\n\n",
    ],
)
def test_vec_files_as_programs_write_them(tmp_path, text):
    (tmp_path / "a.vec").write_bytes(text.encode())
    write_vectors(read_vectors(tmp_path / "a.vec", 10), tmp_path / "b.vec.gz")
    vectors = read_vectors(tmp_path / "b.vec.gz", 10)
    assert (vectors.words, vectors.table.tolist()) == (["cat", "\xa0"], [[1, 2], [3, 4.5]])


@pytest.mark.parametrize("line", ["dog 1", "dog 1 x", "dog 1 nan", "dog 1 1e99", "dog 1,5 2,5"])
def test_a_bad_vector_names_its_line(tmp_path, line):
    (tmp_path / "a.vec").write_text(f"cat 1 2\n{line}\n")
    with pytest.raises(InputError, match="line 2: expected a word and 2 numbers"):
        read_vectors(tmp_path / "a.vec", 10)


def test_a_word_without_a_vector_takes_its_neighbours(tmp_path):
    (tmp_path / "a.vec").write_text("a 3 0\nc 0 3\n. 0 0\n")
    vectors = vectors_for(*encoded(["a b c"] * 2 + ["c."] * 2), tmp_path / "a.vec")
    assert vectors.table[vectors.words.index("b")].tolist() == [1.5, 1.5]
    with pytest.raises(InputError, match="vectors for only 0%"):
        vectors_for(*encoded(["x y z"] * 2), tmp_path / "a.vec")


@pytest.mark.parametrize(
    "text",
    [
        "a b\nc d\n",
        "a\tb\r\n\r\nc\td",
        "a;b\n;\nc;d\n",
        "a, b\nc,d\n",
        'Words\n"a"\t"b"\t0.9\nc\td\t1',
    ],
)
def test_dictionaries_as_users_save_them(tmp_path, text):
    (tmp_path / "words").write_bytes(text.encode())
    assert stages.read_dictionary(tmp_path / "words") == [("a", "b"), ("c", "d")]
