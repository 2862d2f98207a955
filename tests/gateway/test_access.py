"""Who may call the gateway, what they share, and how long they may keep it waiting."""

import resource
import socket
import sys
import time
from contextlib import ExitStack

import pytest

from paradraft.core.errors import UserError
from support.processes import TEXT, Server, parse, running, serving

# With the limits on time cut short.
IMPATIENT = """
from paradraft.cli.main import main
from paradraft.gateway import connections
connections.SILENCE_SECONDS, connections.REQUEST_SECONDS = 3, 5
main()
"""
HALF = b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = [
        "--allowed-origins=https://Chat.example/,app://obsidian.md",
        "--allowed-hosts=*.corp.test",
    ]
    flags += ["--allowed-hosts", '["llm.example"]', "--api-key=one", "--api-key=two"]
    with serving(tiny_model, *flags, program=[sys.executable, "-c", IMPATIENT]) as server:
        server.http.headers["authorization"] = "Bearer one"
        yield server


def connect(server, opening=b""):
    host, port = server.process.address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    connection.sendall(opening)
    return connection


def is_closed(connection):
    try:
        return connection.recv(1000) == b""
    except ConnectionResetError:
        return True


def is_healthy(connection):
    connection.sendall(HEALTH)
    return read_reply(connection).startswith(b"HTTP/1.1 200")


def read_reply(connection):
    reply = b""
    while part := not reply.endswith(b"}") and connection.recv(1000):
        reply += part
    return reply


@pytest.mark.parametrize(
    "headers",
    [
        {},
        *({"host": name} for name in ["localhost:1", "[::1]:80", "10.0.0.1", "LLM.example."]),
        *({"host": name} for name in ["a.corp.test", "host.docker.internal", socket.gethostname()]),
        *(
            {"origin": one}
            for one in ["http://localhost:3000", "https://127.0.0.1", "http://[::1]"]
        ),
        *({"origin": one} for one in ["https://chat.example", "app://obsidian.md"]),
        {"host": "llm.example", "origin": "https://llm.example"},
        {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"},
    ],
    ids=str,
)
def test_programs_and_welcome_pages_are_served(server, headers):
    response = server.http.post("/tokenize", content='{"prompt": "a"}', headers=headers)
    assert response.json()["count"] == 1
    assert response.headers.get("access-control-allow-origin") == headers.get("origin")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("origin", one) for one in ["https://other.example", "null", "http://chat.example"]),
        *(
            ("origin", one)
            for one in ["http://localhost.other.example", "http://127.0.0.1.example"]
        ),
        *(("host", one) for one in ["other.example:8000", "localhost.example", "notcorp.test"]),
    ],
)
def test_others_are_told_which_flag_would_let_them_in(server, name, value):
    for method, path in [("POST", TEXT), ("OPTIONS", TEXT), ("GET", "/metrics")]:
        response = server.http.request(method, path, headers={name: value})
        assert (response.status_code, f"--allowed-{name}s" in response.text) == (403, True)
        assert "access-control-allow-origin" not in response.headers


def test_a_preflight_needs_no_key_and_an_error_can_be_read(server):
    page = {"origin": "http://localhost:3000", "authorization": ""}
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-any"}
    response = server.http.options(TEXT, headers=page | asked)
    assert (response.status_code, response.headers["access-control-allow-headers"]) == (
        200,
        "x-any",
    )
    refusal = server.http.post(TEXT, headers=page)
    assert (refusal.status_code, "access-control-allow-origin" in refusal.headers) == (401, True)


@pytest.mark.parametrize(
    "flag", ["--allowed-origins=a.example", "--allowed-hosts=http://a", "--allowed-hosts=["]
)
def test_a_name_that_could_never_match_is_refused(flag):
    with pytest.raises(UserError, match=flag.partition("=")[0] + ":"):
        parse("serve", flag)


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ({}, {}, True),
        ({"user": "alice"}, {"user": "alice", "prompt_cache_key": "a label"}, True),
        ({"user": "alice"}, {"user": "bob"}, False),
        ({"user": "alice"}, {}, False),
        ({"user": "alice"}, {"cache_salt": "alice"}, False),
        ({"safety_identifier": "alice"}, {"safety_identifier": "bob"}, False),
        ({"user": "alice", "cache_salt": "team"}, {"user": "bob", "cache_salt": "team"}, True),
        ({}, {"key": "two"}, False),
        ({"cache_salt": "team"}, {"cache_salt": "team", "key": "two"}, False),
    ],
    ids=str,
)
def test_only_one_party_shares_cached_prefixes(server, first, second, is_shared):
    def count_cached(key="one", **fields):
        body = {"prompt": f"{first} {second}".ljust(70), "max_tokens": 1, **fields}
        response = server.http.post(TEXT, json=body, headers={"authorization": f"Bearer {key}"})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    count_cached(**first)
    assert (count_cached(**second) > 0) == is_shared


def test_unfinished_requests_time_out_and_a_used_connection_is_kept(server):
    openings = [b"", HALF, HALF + b"authorization: Bearer one\r\ncontent-length: 9\r\n\r\n{"]
    with ExitStack() as stack:
        kept, dripping, *stalled = (
            stack.enter_context(connect(server, one)) for one in [b"", HALF + b"a: ", *openings]
        )
        kept.sendall(HALF + b"content-length: 2\r\n\r\n")
        assert read_reply(kept).startswith(b"HTTP/1.1 401")
        kept.sendall(b"{}")
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(60):
                dripping.sendall(b"a")
                time.sleep(0.5)
        time.sleep(2)  # with that, longer than uvicorn would keep it
        assert [*map(is_closed, stalled)] == [True] * 3
        assert is_healthy(kept)


def test_endless_headers_are_refused(server):
    with connect(server, HALF + b"a: " + b"a" * 70_000) as connection:
        assert b"headers are larger than 65536" in connection.recv(1000)


def test_idle_connections_beyond_the_limit_lock_nobody_out(tiny_model):
    def with_few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))
    with ExitStack() as stack:
        nobody = stack.enter_context(socket.socket())
        nobody.bind(("127.0.0.1", 0))
        flags = ["--port=0", f"--verifier-address=127.0.0.1:{nobody.getsockname()[1]}"]
        gateway = running("gateway", tiny_model, *flags, preexec_fn=with_few_files)
        server = Server(stack.enter_context(gateway))
        idle = [stack.enter_context(connect(server, HALF * (n % 2))) for n in range(4200)]
        assert server.http.get("/health").status_code == 200
        assert is_healthy(idle[-2])
        assert 4096 <= server.process.num_fds() < 4196
