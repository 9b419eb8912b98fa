"""Language codes as users write them, matched to a model's own."""

from __future__ import annotations

import re
from collections.abc import Collection

from knnmt.errors import ModelError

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


def primary(code: str) -> str:
    """The language without its region or script: "en" for en-US, en_GB.UTF-8 and EN."""
    return re.split(r"[-_.@]", code.strip())[0].lower()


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
