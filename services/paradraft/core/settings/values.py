"""Readers of settings' values. Each takes text, and says what is wrong with a ValueError."""

import difflib
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path

from paradraft.core.generation import MAX_DRAFT_TOKENS


def integer(low: int, high: float = math.inf) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\s*[-+]?\d[\d_]*\s*", text):
            raise ValueError(f"must be a whole number, not {text!r}")
        if not low <= int(text) <= high:
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise ValueError(f"must be {bounds}")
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
        raise ValueError("must be a number and a unit, such as 500MB or 20GiB")
    power = " KMGT".index(size[2] or " ")
    return int(Fraction(size[1]) * (1024 if size[3] else 1000) ** power)


def cache_size(text: str) -> int:
    if not (size := byte_size(text, least_without_unit=1)):
        raise ValueError("must be above 0")
    return size


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError("must be above 0")
    return float(text)


def temperature(text: str) -> float:
    if not 0 <= float(text) <= 2:
        raise ValueError("must be between 0 and 2")
    return float(text)


def device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise ValueError("must be cpu, cuda or cuda:N")
    return text


def addresses(text: str) -> list[str]:
    found = [address.strip() for address in text.split(",")]
    for address in found:
        if not re.fullmatch(r".+:\d{1,5}", address) or int(address.rpartition(":")[2]) > 65535:
            raise ValueError(f"{address!r} is not HOST:PORT")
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
            raise ValueError(f"{name!r} is not * or {form}")
    return names


def template_source(text: str) -> str:
    if "{{" in text or "{%" in text:
        return text
    try:
        source = path(text).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {text}: {error}") from error
    if "messages" not in source or source.lstrip().startswith('{"') or '"chat_template":' in source:
        raise ValueError(f"{text} is not a Jinja template that shows `messages`")
    return source


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError("must be above 0 and at most 1")
    return float(text)


def path(text: str) -> Path:
    return Path(os.path.expanduser(not_empty(text)))  # noqa: PTH111 (Path's fails on an unknown user)


def folder(text: str) -> str:
    return str(path(text).absolute())


def one_of(*choices: str) -> Callable[[str], str]:
    def choice(text: str) -> str:
        if text not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}.{suggest(text, choices)}")
        return text

    return choice


def switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("must be true or false")
    return text.lower() in ("true", "yes", "on", "1")


def suggest(typed: str, known: Iterable[str]) -> str:
    """A sentence to append, if something is close."""
    known = list(known)
    close = difflib.get_close_matches(typed.lower(), known, n=1, cutoff=0.7)
    close = close or [name for name in known if len(typed) > 3 and name.startswith(typed)]
    return f" Did you mean {close[0]}?" if close else ""


def not_empty(text: str) -> str:
    if not text:
        raise ValueError("must not be empty")
    return text
