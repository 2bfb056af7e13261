"""Who may use the server: the API key, and the checks that keep other sites' pages out.

Any page that a user opens can make their browser send requests to a loopback address. So:

- A request that the browser says comes from another origin is refused, and no response carries a CORS header.
- Without a key, the Host header must name this machine. Otherwise a site could point its own name at 127.0.0.1 (DNS
  rebinding) and become the same origin. With a key any name will do, since such a site does not know the key.
"""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from capkit.serve.answers import error_response

KEY_VARIABLE = "CAPKIT_API_KEY"


def is_loopback(address: str) -> bool:
    """Say whether this is a loopback IP address. A name is not, since it can be pointed anywhere."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _digest(key: str) -> bytes:
    """Hash a key, so that comparing two takes the same time whatever their lengths."""
    return hashlib.sha256(key.encode()).digest()


def _is_from_another_site(headers: Headers) -> bool:
    site = headers.get("sec-fetch-site")
    if site is not None:
        return site not in ("same-origin", "none")
    # Over plain HTTP to another machine, a browser sends only Origin. Other clients send neither.
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


class AccessMiddleware:
    """Refuses a request by its headers, before any of its body is read.

    Args:
        host: The name or address that the server was told to listen on.
        open_paths: Those that need no key.
    """

    def __init__(self, app: ASGIApp, host: str, api_key: str | None, open_paths: Collection[str]) -> None:
        self._app = app
        self._own_names = {"localhost", host.lower()}
        self._key_digest = None if api_key is None else _digest(api_key.strip())
        self._open_paths = open_paths

    def _names_this_machine(self, host_header: str) -> bool:
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
        except ValueError:
            return False
        return name in self._own_names or is_loopback(name)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        opens_the_page = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"  # by a link, say
        if _is_from_another_site(headers) and not opens_the_page:
            raise HTTPException(403, "Another site's page may not use this server.")

        if self._key_digest is None:
            if not self._names_this_machine(headers.get("host", "")):
                raise HTTPException(
                    403, f"Without an API key, this server answers only as localhost. Start it with {KEY_VARIABLE} set."
                )
        elif scope["path"] not in self._open_paths:
            scheme, _, given_key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(_digest(given_key.strip()), self._key_digest)
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send the header: Authorization: Bearer KEY"
                raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope)
        except HTTPException as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)
