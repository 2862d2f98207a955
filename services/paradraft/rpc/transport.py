"""gRPC options and addresses, the same at both ends of every call."""

import re
from urllib.parse import unquote

MAX_MESSAGE_BYTES = 64 * 2**20
MAX_DETAILS = 600  # characters of an error, which travels in a header

_BOTH_ENDS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A fixed window. Tuning it takes pings, and each ping wakes threads in the middle of a step.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 * 2**20),
    ("grpc.enable_channelz", 0),
]
CHANNEL_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
SERVER_OPTIONS = [*_BOTH_ENDS, ("grpc.so_reuseport", 0)]  # or a taken port goes unnoticed


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(address: str) -> str:
    """Of HOST:PORT, also after a scheme as gRPC writes one."""
    address = re.sub(r"^(ipv4|ipv6|dns):/*", "", unquote(address))
    return address.rpartition(":")[0].strip("[]")
