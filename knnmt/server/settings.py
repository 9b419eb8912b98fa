"""How a server is set up. It is checked before anything loads."""

import re
from dataclasses import dataclass, field

from knnmt.errors import InputError

_KEY = re.compile(r"[!-~]+")  # what a header can carry
_ORIGIN = re.compile(r"[a-z][a-z\d+.-]*://[^\s/*A-Z]+")


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 5000
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    read_only: bool = False
    origins: tuple[str, ...] = ()  # other sites whose pages may translate
    max_body: int = 2**20  # bytes
    max_queue: int = 256  # requests accepted and not yet answered

    def __post_init__(self) -> None:
        for flag, key in [("--api-key", self.api_key), ("--admin-key", self.admin_key)]:
            if key is not None and not _KEY.fullmatch(key):
                raise InputError(f"{flag}: expected ASCII letters, digits or signs, with no space.")
        if self.api_key and self.api_key == self.admin_key:
            raise InputError("The admin key must differ from the API key, which only translates.")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(
                    "--allow-origin: expected one site in lower case and without a path, "
                    f"such as https://cat.example.org, got {origin!r}."
                )
