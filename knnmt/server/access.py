"""Who may do what."""

from enum import IntEnum
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from knnmt.server.settings import Settings


class Right(IntEnum):
    """Each includes those before it."""

    NONE = 0
    TRANSLATE = 1
    READ = 2
    EDIT = 3


class Access:
    """What one request may do, and why it may do no more."""

    def __init__(self, settings: Settings, headers: Headers, api_key: object = None) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer.strip() if scheme.lower() == "bearer" else None, api_key]
        if _is_among(settings.admin_key, keys):
            self.right, self._reason = Right.EDIT, ""
        elif _is_among(settings.api_key, keys):
            self.right, self._reason = Right.TRANSLATE, _needs_admin_key(settings)
        else:
            self.right, self._reason = _without_key(settings, headers)
        if settings.read_only and self.right == Right.EDIT:
            self.right, self._reason = Right.READ, "This server is read-only."

    def require(self, right: Right) -> None:
        if self.right < right:
            raise HTTPException(403, self._reason)


def _is_among(key: str | None, given: list[object]) -> bool:
    return key is not None and any(
        isinstance(each, str) and compare_digest(each.encode(), key.encode()) for each in given
    )


def _needs_admin_key(settings: Settings) -> str:
    if settings.admin_key:
        return "Reading or changing the memory takes the admin key."
    return "Reading or changing the memory takes an admin key. Start the server with --admin-key."


def _without_key(settings: Settings, headers: Headers) -> tuple[Right, str]:
    """A browser adds no key by itself, so only these rights could be borrowed by another site."""
    if settings.api_key:
        return Right.NONE, "Invalid API key. Send it as api_key, or as a Bearer token."
    is_proxied = "x-forwarded-for" in headers or "forwarded" in headers
    if is_proxied or not _names_this_machine(headers.get("host", ""), settings):
        return Right.NONE, "Without --api-key, this server answers only at localhost."
    if headers.get("origin") in settings.origins:
        return Right.TRANSLATE, "Another site's page cannot read or change the memory."
    if _is_from_another_site(headers):
        return Right.NONE, "This request came from another site's page. See --allow-origin."
    if settings.admin_key:
        return Right.TRANSLATE, _needs_admin_key(settings)
    return Right.EDIT, ""


def _names_this_machine(host: str, settings: Settings) -> bool:
    """A site that points its own name at 127.0.0.1 still sends that name."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", settings.host.lower()) or ip_address(name).is_loopback
    except ValueError:
        return False


def _is_from_another_site(headers: Headers) -> bool:
    """Another port counts as another site. Older browsers send only Origin."""
    own = f"http://{headers.get('host')}"
    site = headers.get("sec-fetch-site", "none")
    return site not in ("same-origin", "none") or headers.get("origin", own) != own
