"""gRPC options and addresses, the same at both ends of every call."""

from contextlib import suppress

import grpc

from paradraft.errors import UserError

MAX_MESSAGE_BYTES = 64 * 2**20

_LIMITS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
CHANNEL_OPTIONS = [
    *_LIMITS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
SERVER_OPTIONS = [*_LIMITS, ("grpc.so_reuseport", 0)]  # or two workers could share a port unnoticed


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(server: grpc.Server | grpc.aio.Server, host: str, port: int) -> str:
    """Binds the server and returns its address. Port 0 takes a free one."""
    address = join_address(host, port)
    with suppress(RuntimeError):
        return join_address(host, server.add_insecure_port(address))
    raise UserError(f"Cannot listen on {address}: the port is taken, or the host is not this one.")
