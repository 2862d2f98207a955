"""Who may call the gateway: keys, and the names and pages by which a browser may reach it.

Any web page can make a browser post to loopback, and can give its own name a local address.
"""

import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.dialects import dialect_of
from paradraft.gateway.web import error_response

MAX_QUOTED = 200  # characters of a header

# Nobody can register these.
_LOCAL_NAMES = ("localhost", "*.localhost", "*.local", "*.internal")
_LOOPBACK_ORIGIN = re.compile(r"https?://(([\w-]+\.)*localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


def require_key(keys: Sequence[str], kind: str) -> Any:
    async def check_key(request: Request) -> None:
        given = key_of(request).encode("latin-1")
        if not any(secrets.compare_digest(given, key.encode()) for key in keys):
            raise ApiError(401, f"The {kind} key is missing or wrong.", code="invalid_api_key")

    return Depends(check_key)


def key_of(request: Request) -> str:
    return dialect_of(request.scope["path"]).read_key(request.headers)


class BrowserGuard:
    def __init__(self, app: ASGIApp, hosts: Sequence[str], origins: Sequence[str]) -> None:
        """Both lists may hold `*`, and the first also `*.DOMAIN`."""
        self._app, self._origins = app, origins
        self._hosts = [name.lower() for name in (*_LOCAL_NAMES, socket.gethostname(), *hosts)]
        self._for_pages = CORSMiddleware(
            app,
            allow_origin_regex=".*",  # the others have been refused by then
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", "x-should-retry"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        app = self._for_pages if "origin" in headers else self._app
        if not self._is_own_host(host := headers.get("host", "").lower()):
            app = _refuse("host", host, scope)
        elif "origin" in headers and not self._is_welcome(headers):
            app = _refuse("origin", headers["origin"], scope)
        await app(scope, receive, send)

    def _is_own_host(self, host: str) -> bool:
        name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")
        with suppress(ValueError):
            ipaddress.ip_address(name)
            return True
        return not name or any(
            name.endswith(own[1:]) if own.startswith("*") else name == own for own in self._hosts
        )

    def _is_welcome(self, headers: Headers) -> bool:
        origin = headers["origin"].lower()
        return bool(
            _LOOPBACK_ORIGIN.fullmatch(origin)
            or origin.partition("://")[2] == headers.get("host", "").lower() != ""
            or headers.get("sec-fetch-site") == "same-origin"  # behind a proxy. No page can set it
            or {origin, "*"}.intersection(self._origins)
        )


def _refuse(kind: str, name: str, scope: Scope) -> ASGIApp:
    message = f"The {kind} {name[:MAX_QUOTED]!r} is not allowed. Name it in --allowed-{kind}s."
    return error_response(ApiError(403, message, code=f"forbidden_{kind}"), scope["path"])
