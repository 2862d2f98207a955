"""The events of a streamed completion, from any HTTP client."""

import json
from collections.abc import Iterable, Iterator
from typing import Any


def read_events(body: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Takes bytes, since httpx's lines also end at U+2028 and the like, which JSON may hold."""
    unfinished = b""
    for received in body:
        *lines, unfinished = (unfinished + received).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data" and value.strip() != b"[DONE]":
                yield json.loads(value)
