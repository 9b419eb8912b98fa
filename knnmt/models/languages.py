"""Language codes as users write them, matched to a model's own."""

import re
from collections.abc import Collection, Mapping

from knnmt.errors import ModelError
from knnmt.languages import closest, language_tag

# For prompts: the English name, and the language's own, which shows the script that it needs.
NAMES = {
    "af": ("Afrikaans", "Afrikaans"),
    "ar": ("Arabic", "العربية"),
    "bg": ("Bulgarian", "български"),
    "bn": ("Bengali", "বাংলা"),
    "ca": ("Catalan", "català"),
    "cs": ("Czech", "čeština"),
    "da": ("Danish", "dansk"),
    "de": ("German", "Deutsch"),
    "el": ("Greek", "ελληνικά"),
    "en": ("English", "English"),
    "es": ("Spanish", "español"),
    "et": ("Estonian", "eesti"),
    "fa": ("Persian", "فارسی"),
    "fi": ("Finnish", "suomi"),
    "fr": ("French", "français"),
    "gl": ("Galician", "galego"),
    "he": ("Hebrew", "עברית"),
    "hi": ("Hindi", "हिन्दी"),
    "hr": ("Croatian", "hrvatski"),
    "hu": ("Hungarian", "magyar"),
    "id": ("Indonesian", "Indonesia"),
    "it": ("Italian", "italiano"),
    "ja": ("Japanese", "日本語"),
    "ko": ("Korean", "한국어"),
    "lt": ("Lithuanian", "lietuvių"),
    "lv": ("Latvian", "latviešu"),
    "nl": ("Dutch", "Nederlands"),
    "no": ("Norwegian", "norsk"),
    "pl": ("Polish", "polski"),
    "pt": ("Portuguese", "português"),
    "ro": ("Romanian", "română"),
    "ru": ("Russian", "русский язык"),
    "sk": ("Slovak", "slovenčina"),
    "sl": ("Slovenian", "slovenščina"),
    "sv": ("Swedish", "svenska"),
    "sw": ("Swahili", "Kiswahili"),
    "ta": ("Tamil", "தமிழ்"),
    "th": ("Thai", "ไทย"),
    "tr": ("Turkish", "Türkçe"),
    "uk": ("Ukrainian", "українська"),
    "vi": ("Vietnamese", "Tiếng Việt"),
    "zh": ("Chinese", "中文"),
}
# Languages that models know only under the code of one variety.
_VARIETIES = {"no": "nb", "nb": "no", "ps": "pbt", "qu": "quy", "ff": "fuv"}


def primary(code: str) -> str:
    """The language without its region or script: "en" for en-US, en_GB.UTF-8, EN, eng, English."""
    language = re.split(r"[-_.@]", code.strip())[0].lower()
    if len(language) <= 2:
        return language
    from babel.core import get_global

    if len(language) > 3:
        language = language_tag(language) or language
    return get_global("language_aliases").get(language, language).partition("_")[0]


def choose_pair(
    model: str,
    source: str | None,
    target: str | None,
    pairs: Collection[tuple[str, str]],
    advice: str = "Choose another model.",
) -> tuple[str, str]:
    """The one of a model's `pairs` that fits the languages given."""
    fitting = [
        pair
        for pair in pairs
        if all(
            not asked or primary(asked) == primary(known)
            for asked, known in zip((source, target), pair, strict=True)
        )
    ]
    if len(fitting) == 1:
        return fitting[0]
    known = ", ".join(f"{pair[0]} to {pair[1]}" for pair in pairs)
    if fitting:
        raise ModelError(f'"{model}" translates {known}. Choose with --from and --to.')
    asked = " ".join(f"{word} {code}" for word, code in [("from", source), ("to", target)] if code)
    raise ModelError(f'"{model}" does not translate {asked}, only {known}. {advice}')


def require_both(model: str, source: str | None, target: str | None) -> tuple[str, str]:
    if not source or not target:
        raise ModelError(f'"{model}" does not fix its languages. Give both --from and --to.')
    return source, target


def find_code(asked: str, codes: Collection[str]) -> str | None:
    """The model's code for a language: de_DE or deu_Latn for "de", zho_Hant for "zh-TW"."""
    for code in codes:
        if code.lower() == asked.lower().replace("-", "_"):
            return code
    # mBART's regions are placeholders (en_XX, ar_AR), whereas a script is meant.
    tags = {re.sub("_[A-Z]{2}$", "", code): code for code in reversed(list(codes))}
    ordered = list(reversed(tags))
    language = primary(asked)
    found = closest(asked, ordered) or closest(_VARIETIES.get(language, asked), ordered)
    return tags.get(found or language)


def language_token(model: str, asked: str, tokens: Mapping[str, int]) -> tuple[str, int]:
    """The shortest usual tag that names the same language token, and that token."""
    code = find_code(asked, tokens)
    if code is None:
        known = sorted(tokens)
        near = [each for each in known if each[:1] == asked[:1].lower()] or known
        listed = ", ".join(known) if len(known) <= 30 else f"such as {', '.join(near[:12])}"
        raise ModelError(
            f'"{model}" does not know the language "{asked}". Use one of its codes: {listed}.'
        )
    short = primary(asked)
    return short if find_code(short, tokens) == code else asked, tokens[code]
