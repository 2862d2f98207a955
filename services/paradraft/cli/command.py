"""Reads a command's settings from its flags, the environment and a config file, in that order."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from paradraft.core.errors import UserError
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, flag
from paradraft.core.settings.values import suggest

VARIABLE_PREFIX = "PARADRAFT_"


class Command(NamedTuple):
    summary: str
    settings: type[Settings]
    run: Callable[[Any], None]
    examples: Sequence[str]  # its arguments
    is_service: bool = False  # being stopped is how it ends well
    reads_variables: bool = True  # not where a server's would mean something else


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.")


def read_settings(command: Command, arguments: Sequence[str]) -> Settings:
    kind, flags = command.settings, _read_flags(command.settings, arguments)
    path, from_file = flags.pop("config", None), {}
    variables = _read_variables(kind) if command.reads_variables else {}
    if path is not None:
        from paradraft.cli.config_file import read_config_file

        from_file = read_config_file(values.path(path or "."), kind)
    try:
        return kind.read(from_file | variables | flags)
    except UserError as error:
        name = str(error).partition(" ")[0].strip("-:").removeprefix("no-").replace("-", "_")
        if name in flags or name not in from_file | variables:
            raise
        origin = "the environment" if name in variables else path
        raise UserError(f"{str(error).rstrip('.')} (it is set in {origin}).") from error


def _read_flags(kind: type[Settings], arguments: Sequence[str]) -> dict[str, Any]:
    parser, known = _Parser(add_help=False, allow_abbrev=False), ["--config", "--help"]
    parser.add_argument("--config")
    for name, one in kind.declared().items():
        options: dict[str, Any] = {}
        if one.is_switch:
            options = {"action": argparse.BooleanOptionalAction}
        elif one.is_list:
            options = {"action": "extend", "nargs": "+" if one.form == "words" else 1}
        elif one.form == "positional":  # which is a flag too, as vLLM's --model is
            parser.add_argument(f"{name} alone", nargs="?")
        known += parser.add_argument(
            *filter(None, [one.short, flag(name)]), **options
        ).option_strings
    parsed, unknown = parser.parse_known_args(arguments)
    for word in unknown:
        if word.startswith("-"):
            typed = word.partition("=")[0]
            raise UserError(f"There is no flag {typed}.{suggest(typed, known)}")
    if unknown:
        raise UserError(f"{unknown[0]!r} is one argument too many.")
    given: dict[str, Any] = {}
    for key, value in vars(parsed).items():
        if (
            value is not None
            and given.setdefault(name := key.removesuffix(" alone"), value) != value
        ):
            raise UserError(f"{flag(name)} differs from the argument that also gives it.")
    return given


def _read_variables(kind: type[Settings]) -> dict[str, Any]:
    """A list has one value a line."""
    given: dict[str, Any] = {}
    for name, one in kind.declared().items():
        text = os.environ.get(VARIABLE_PREFIX + name.upper(), "")
        if one.is_switch and (opposite := os.environ.get(f"{VARIABLE_PREFIX}NO_{name.upper()}")):
            try:
                text = str(not values.switch(opposite))
            except ValueError as error:
                raise UserError(f"{VARIABLE_PREFIX}NO_{name.upper()} {error}.") from error
        # Kubernetes sets PARADRAFT_PORT to the URL of a Service with that name.
        if text.strip() and not (name == "port" and "://" in text):
            given[name] = (
                [*filter(None, map(str.strip, text.splitlines()))] if one.is_list else text
            )
    return given
