"""Readers of flags' values, for argparse's `type`."""

import argparse
import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

from paradraft.core.generation import MAX_DRAFT_TOKENS


def integer(low: int, high: float = math.inf) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not low <= int(text) <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}")
        return int(text)

    return whole_number


draft_length = integer(1, MAX_DRAFT_TOKENS)


concurrency = integer(1, 1024)


def byte_size(text: str, least_without_unit: int = 10**6) -> int:
    """A bare number is bytes, unless it is so small that its unit must have been forgotten."""
    if text.isdecimal() and not 0 < int(text) < least_without_unit:
        return int(text)
    size = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?)B?|B)", text.upper())
    if size is None:
        raise argparse.ArgumentTypeError("must be a number and a unit, such as 500MB or 20GiB")
    power = " KMGT".index(size[2] or " ")
    return int(Fraction(size[1]) * (1024 if size[3] else 1000) ** power)


def cache_size(text: str) -> int:
    if not (size := byte_size(text, least_without_unit=1)):
        raise argparse.ArgumentTypeError("must be above 0")
    return size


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


def origins(text: str) -> list[str]:
    found = [re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", one) for one in _names(text)]
    return _all_like(r"[a-z][a-z0-9+.-]*://[^/*\s]+", found, "SCHEME://HOST[:PORT]")


def hosts(text: str) -> list[str]:
    return _all_like(r"(\*\.)?[\w.-]+", _names(text), "a name without a port, or *.DOMAIN")


def _names(text: str) -> list[str]:
    """Between commas, or in JSON as for vLLM."""
    listed = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    return [str(name).strip().lower().removesuffix("/") for name in listed]


def _all_like(pattern: str, names: list[str], form: str) -> list[str]:
    for name in names:
        if name != "*" and not re.fullmatch(pattern, name):
            raise argparse.ArgumentTypeError(f"{name!r} is not * or {form}")
    return names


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
