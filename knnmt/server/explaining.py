"""A translation's evidence, by token and by word."""

import re
from dataclasses import dataclass

from pydantic import ConfigDict, Field

from knnmt.explain import Explainer, Explanation, TokenEvidence, token_span
from knnmt.server.access import Right
from knnmt.server.endpoints import Call, Endpoint, SearchBody

_NEIGHBORS = 3
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u9fff"  # Thai to Khmer, kana, Han
_STOPS = '.,;:!?…"“”„«»()'  # part of a word only inside it
_RUN = rf"[^\s{_UNSPACED}{_STOPS}]++"
_WORD = re.compile(rf"[{_UNSPACED}]|{_RUN}(?:[{_STOPS}]++{_RUN})*")


class ExplainBody(SearchBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"q": "Save all."}]})

    q: str = Field(max_length=5000, description="The text to translate.")
    neighbors: int | None = Field(
        None,
        ge=0,
        le=20,
        description=f"Stored sentences for each token. Default: {_NEIGHBORS}, or none for a "
        "client that may not read the memory.",
    )


@dataclass(frozen=True)
class Word:
    """translation[start:end], in code points."""

    start: int
    end: int
    tokens: list[int]  # numbered through all sentences
    memory_share: float  # the part of its tokens' probability that the neighbours gave


@dataclass(frozen=True)
class Explained(Explanation):
    words: list[Word]


def explain(call: Call, body: ExplainBody) -> Explained:
    """Translates a text, and gives each token's probabilities and stored sentences."""
    service, neighbors = call.service, body.neighbors
    if neighbors is None:
        neighbors = _NEIGHBORS if call.access.right >= Right.READ else 0
    if neighbors:
        call.access.require(Right.READ)
    translator, stores = service.translator, service.translator.stores
    options = translator.options(**body.given_options(call.access))
    (translation,) = service.translate(call.ticket, [body.q], options, body.context, stores)
    explainer = Explainer(translator.engine, service.text, stores, options, neighbors)
    (explanation,) = explainer.explain([body.q], [translation])
    return Explained(**vars(explanation), words=find_words(explanation))


def find_words(explanation: Explanation) -> list[Word]:
    text = explanation.translation
    tokens = [token for sentence in explanation.sentences for token in sentence.tokens]
    pieces = [token.text for token in tokens]
    owners: list[int | None] = [None] * len(text)  # each character's token
    for number, piece in enumerate(pieces):
        if piece.strip():
            start, end = token_span(pieces, number, text)
            owners[start:end] = [number] * (end - start)
    words = []
    for word in _WORD.finditer(text):
        own = [number for number in owners[word.start() : word.end()] if number is not None]
        share = sum(_memory_share(tokens[number]) for number in own) / max(len(own), 1)
        words.append(Word(*word.span(), sorted(set(own)), share))
    return words


def _memory_share(token: TokenEvidence) -> float:
    from_memory = token.knn_weight * token.knn_probability
    return min(from_memory / token.probability, 1) if token.probability else 0


ENDPOINTS = [Endpoint("POST", "/explain", Right.TRANSLATE, explain)]
