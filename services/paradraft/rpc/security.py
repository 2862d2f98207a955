"""Who may call a worker. It is set in the environment, which `ps` does not show."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from paradraft.core.errors import UserError
from paradraft.rpc.transport import CHANNEL_OPTIONS, join_address

TOKEN_VARIABLE = "PARADRAFT_WORKER_TOKEN"
TLS_VARIABLE = "PARADRAFT_WORKER_TLS"
CERTIFIED_NAME = "paradraft-worker"  # workers are dialled by address, so they share one name

Metadata = tuple[tuple[str, str], ...]

_REFUSAL = grpc.StatusCode.UNAUTHENTICATED, f"{TOKEN_VARIABLE} is missing or wrong."
_TLS_OPTIONS = [*CHANNEL_OPTIONS, ("grpc.default_authority", CERTIFIED_NAME)]


def call_metadata() -> Metadata:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"{TOKEN_VARIABLE} must be printable ASCII.")
    return (("authorization", f"Bearer {token}"),) if token else ()


def ensure_token() -> None:
    """For a process that starts its own workers. Other users can reach loopback too."""
    os.environ[TOKEN_VARIABLE] = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(32)


def open_channel(address: str) -> grpc.Channel:
    if authority := _read_tls("ca.crt"):
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(authority), _TLS_OPTIONS)
    return grpc.insecure_channel(address, CHANNEL_OPTIONS)


def open_async_channel(address: str) -> grpc.aio.Channel:
    if authority := _read_tls("ca.crt"):
        credentials = grpc.ssl_channel_credentials(authority)
        return grpc.aio.secure_channel(address, credentials, _TLS_OPTIONS)
    return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)


def check_client() -> None:
    """For a service that dials its workers only later."""
    call_metadata()
    _read_tls("ca.crt")


def check_host(host: str) -> None:
    if not (call_metadata() or is_loopback(host)):
        raise UserError(
            f"A worker listens on {host} only with a token. "
            f"Set {TOKEN_VARIABLE} to one secret for the gateway and all its workers."
        )


def listen(server: grpc.Server | grpc.aio.Server, host: str, port: int) -> str:
    """Binds the server and returns its address. Port 0 takes a free one."""
    check_host(host)
    address, key = join_address(host, port), _read_tls("tls.key")
    with suppress(RuntimeError):
        if not key:
            return join_address(host, server.add_insecure_port(address))
        credentials = grpc.ssl_server_credentials([(key, _read_tls("tls.crt"))])
        return join_address(host, server.add_secure_port(address, credentials))
    causes = "the port is taken, or the host is not this one"
    causes += ", or tls.key is not the key of tls.crt" if key else ""
    raise UserError(f"Cannot listen on {address}: {causes}.")


class TokenCheck(grpc.ServerInterceptor):
    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        if _has_token(handler_call_details):
            return continuation(handler_call_details)
        return grpc.unary_unary_rpc_method_handler(lambda _, context: context.abort(*_REFUSAL))


class AsyncTokenCheck(grpc.aio.ServerInterceptor):
    async def intercept_service(
        self,
        continuation: Callable[[Any], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        async def refuse(_: bytes, context: Any) -> None:
            await context.abort(*_REFUSAL)

        if _has_token(handler_call_details):
            return await continuation(handler_call_details)
        return grpc.unary_unary_rpc_method_handler(refuse)


def _has_token(call: grpc.HandlerCallDetails) -> bool:
    given = dict(call.invocation_metadata or ())
    return all(
        secrets.compare_digest(str(given.get(name)).encode(), value.encode())
        for name, value in call_metadata()
    )


def _read_tls(name: str) -> bytes:
    """Empty without TLS."""
    if not (folder := os.environ.get(TLS_VARIABLE)):
        return b""
    try:
        content = Path(folder, name).read_bytes()
    except OSError as error:
        raise UserError(f"{TLS_VARIABLE} names a folder without {name}: {error}") from error
    if b"-----BEGIN " not in content:
        raise UserError(f"{Path(folder, name)} is not in the PEM format.")
    return content


def is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}: {error}.") from error
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
