"""Readers of flags' values, for argparse's `type`."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

from paradraft.generation import MAX_DRAFT_TOKENS


def integer(low: int, high: float = math.inf) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}")
        return int(text)

    return whole_number


draft_length = integer(1, MAX_DRAFT_TOKENS)


concurrency = integer(1, 1024)


def byte_size(text: str) -> int:
    if text == "0":
        return 0
    size = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?)B?|B)", text.upper())
    if size is None:
        raise argparse.ArgumentTypeError("must be a number and a unit, such as 500MB or 20GiB")
    power = " KMGT".index(size[2] or " ")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** power)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise argparse.ArgumentTypeError("must be cpu, cuda or cuda:N")
    return text


def addresses(text: str) -> list[str]:
    found = [address.strip() for address in text.split(",")]
    for address in found:
        if not re.fullmatch(r".+:\d{1,5}", address) or int(address.rpartition(":")[2]) > 65535:
            raise argparse.ArgumentTypeError(f"{address!r} is not HOST:PORT")
    return found


def template_source(text: str) -> str:
    if "{{" in text or "{%" in text:
        return text
    try:
        source = Path(text).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error}") from error
    if "messages" not in source or source.lstrip().startswith('{"') or '"chat_template":' in source:
        raise argparse.ArgumentTypeError(f"{text} is not a Jinja template that shows `messages`")
    return source


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("must be above 0 and at most 1")
    return float(text)


def not_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text
