"""Two made-up languages that share a grammar's meanings, no word, and not quite their order."""

import random

COUNTS = {"D": 3, "A": 10, "N": 24, "V": 14, "P": 5}


def _names(consonants, seed):
    rng = random.Random(seed)
    names = rng.sample(
        [a + b + c + d for a in consonants for b in "aeiou" for c in consonants for d in "aeiou"],
        56,
    )
    return {(kind, i): names.pop() for kind, count in COUNTS.items() for i in range(count)}


NAMES = {"eo": _names("bdfgk", 1), "la": _names("lmnrs", 2)}
DICTIONARY = {word: NAMES["la"][key] for key, word in NAMES["eo"].items()}


def _draw(rng, kind, company=None):
    """Words are unequally common, and each prefers its own company."""
    weights = [1 / (i + 2) for i in range(COUNTS[kind])]
    if company:
        liking = random.Random(str((kind, company)))
        weights = [each * liking.random() ** 3 for each in weights]
    return kind, rng.choices(range(COUNTS[kind]), weights)[0]


def _phrase(rng, company=None):
    noun = _draw(rng, "N", company)
    article, adjective = _draw(rng, "D", noun), [_draw(rng, "A", noun)] * (rng.random() < 0.4)
    return noun, [article, *adjective, noun], [article, noun, *adjective]


def pairs(count, seed):
    """In "la" an adjective follows its noun."""
    rng, made = random.Random(seed), []
    for _ in range(count):
        noun, *orders = _phrase(rng)
        link = _draw(rng, "V", noun)
        for _ in range(1 + (rng.random() < 0.3)):
            noun, *more = _phrase(rng, link)
            orders = [[*order, link, *rest] for order, rest in zip(orders, more, strict=True)]
            link = _draw(rng, "P", noun)
        texts = (
            " ".join(map(names.get, order))
            for names, order in zip(NAMES.values(), orders, strict=True)
        )
        made.append(tuple(f"{text.capitalize()}." for text in texts))
    return made


def texts(count=1500):
    """Each language's own sentences: none translates another."""
    return [first for first, _ in pairs(count, 1)], [second for _, second in pairs(count, 2)]
