"""LibreTranslate's API."""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import ConfigDict, Field

from knnmt.errors import InputError
from knnmt.options import Options
from knnmt.pair import Pair
from knnmt.server.access import Right
from knnmt.server.endpoints import Body, Call, Endpoint, SearchBody
from knnmt.server.markup import Part, Segment, cut_html, cut_text
from knnmt.server.pairs import ORIGIN
from knnmt.text import MAX_LINE_LENGTH

Source = Annotated[str, Field(max_length=40, description="The source language, or auto.")]
Target = Annotated[str | None, Field(max_length=40, description="The target language.")]


class Lenient(Body):
    """Clients send fields that only other servers know."""

    model_config = ConfigDict(extra="ignore")


class TranslateBody(SearchBody):
    model_config = ConfigDict(extra="ignore", json_schema_extra={"examples": [{"q": "Save all."}]})

    q: str | list[str] = Field(description="A text, or a list of them.")
    source: Source = ""
    target: Target = None
    format: Literal["text", "html"] = "text"
    alternatives: int = Field(0, ge=0, le=31, description="How many other translations to give.")
    use_memory: bool = Field(True, description="False gives the model's own translation.")


class DetectBody(Lenient):
    q: str


class SuggestBody(Lenient):
    q: str = Field(description="The source text.")
    s: str = Field(description="Its translation.")
    source: Source = ""
    target: Target = None


class Detected(TypedDict):
    language: str
    confidence: float


class Translated(TypedDict):
    translatedText: str | list[str]
    alternatives: NotRequired[list[str] | list[list[str]]]
    detectedLanguage: NotRequired[Detected | list[Detected]]


class Named(TypedDict):
    code: str
    name: str


class Offered(Named):
    targets: list[str]


class FrontendSettings(TypedDict):
    charLimit: int
    frontendTimeout: int
    apiKeys: bool
    keyRequired: bool
    suggestions: bool
    filesTranslation: bool
    supportedFilesFormat: list[str]
    language: dict[str, Named]


class Success(TypedDict):
    success: bool


def translate(call: Call, body: TranslateBody) -> Translated:
    """Translates a text, or a list of texts."""
    service = call.service
    service.require_languages(body.source, body.target)
    options = _options(call, body)
    stores = service.translator.stores if body.use_memory else []

    def are_stored(sources: list[str]) -> list[bool]:
        found = [store.lookup(sources) for store in stores]
        return [any(each[place] for each in found) for place in range(len(sources))]

    def cut(text: str) -> list[Part]:
        return list(cut_html(text)) if body.format == "html" else cut_text(text, are_stored)

    texts = [cut(text) for text in ([body.q] if isinstance(body.q, str) else body.q)]
    segments = [part.text for parts in texts for part in parts if isinstance(part, Segment)]
    results = service.translate(call.ticket, segments, options, body.context, stores)
    best, others = [], []
    for parts in texts:
        choices = [
            [part] if isinstance(part, str) else list(map(part.restore, next(results).texts))
            for part in parts
        ]
        first, *rest = dict.fromkeys(
            "".join(each[min(rank, len(each) - 1)] for each in choices)
            for rank in range(options.nbest)
        )
        best.append(first)
        others.append(rest)

    is_list = isinstance(body.q, list)
    reply: Translated = {"translatedText": best if is_list else best[0]}
    if options.nbest > 1:
        reply["alternatives"] = others if is_list else others[0]
    if body.source == "auto":
        reply["detectedLanguage"] = [_assumed(call)] * len(best) if is_list else _assumed(call)
    return reply


def _options(call: Call, body: TranslateBody) -> Options:
    options, given = call.service.translator.options, body.given_options(call.access)
    if body.alternatives:
        given["nbest"] = body.alternatives + 1
        given.setdefault("beam", max(options().beam, given["nbest"]))
    return options(**given)


def _assumed(call: Call) -> Detected:
    return {"language": call.service.source.code, "confidence": 0}


async def languages(call: Call, body: Lenient) -> list[Offered]:
    """The one pair of languages that this server translates."""
    source, target = call.service.source, call.service.target
    return [
        {"code": source.code, "name": source.name, "targets": [target.code]},
        {"code": target.code, "name": target.name, "targets": []},
    ]


async def detect(call: Call, body: DetectBody) -> list[Detected]:
    """Nothing is detected: this gives the server's source language, with confidence 0."""
    return [_assumed(call)]


def suggest(call: Call, body: SuggestBody) -> Success:
    """Adds one pair to the memory, as a correction."""
    call.service.require_languages(body.source, body.target)
    if not (body.q.strip() and body.s.strip()):
        raise InputError("Neither q nor s may be blank.")
    report = call.service.store.add([Pair(body.q, body.s, origin=ORIGIN)])
    call.service.metrics.added.inc(report.added)
    return {"success": True}


async def frontend_settings(call: Call, body: Lenient) -> FrontendSettings:
    """What LibreTranslate's clients ask before they start."""
    service, has_key = call.service, call.service.settings.api_key is not None
    pair = {"source": service.source, "target": service.target}
    return {
        "charLimit": MAX_LINE_LENGTH,
        "frontendTimeout": 500,
        "apiKeys": has_key,
        "keyRequired": has_key,
        "suggestions": call.access.right == Right.EDIT,
        "filesTranslation": False,
        "supportedFilesFormat": [],
        "language": {side: {"code": code, "name": name} for side, (code, name) in pair.items()},
    }


ENDPOINTS = [
    Endpoint("POST", "/translate", Right.TRANSLATE, translate, takes_forms=True),
    Endpoint("GET", "/languages", Right.NONE, languages),
    Endpoint("POST", "/detect", Right.TRANSLATE, detect, takes_forms=True),
    Endpoint("POST", "/suggest", Right.EDIT, suggest, takes_forms=True),
    Endpoint("GET", "/frontend/settings", Right.NONE, frontend_settings),
]
