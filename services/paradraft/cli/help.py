"""`--help`: examples first, and then a line for each flag."""

import shutil
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import MISSING

from paradraft.cli.command import VARIABLE_PREFIX, Command
from paradraft.core.settings.base import Declaration, Settings, flag

MAX_WIDTH, MAX_INDENT = 110, 34


def describe_commands(commands: Mapping[str, Command]) -> str:
    shown = ("serve", "chat", "run-batch", "train")
    examples = [f"{name} {commands[name].examples[0]}" for name in shown]
    rows = _columns((name, command.summary) for name, command in commands.items())
    ending = "`paradraft COMMAND --help` describes a command's flags."
    return "\n".join([*_list_examples(examples), "Commands:", *rows, "", ending])


def describe_command(name: str, command: Command) -> str:
    groups: dict[str, list[tuple[str, str]]] = {Settings.title: []}
    for setting, one in sorted(
        command.settings.declared().items(), key=lambda p: p[1].form != "positional"
    ):
        groups.setdefault(_title_of(command.settings, setting), []).append(_describe(setting, one))
    groups[Settings.title].append(("--config FILE", "any of these flags, in YAML"))
    lines = _list_examples([f"{name} {arguments}" for arguments in command.examples])
    lines += [f"{command.summary[0].upper()}{command.summary[1:]}.", ""]
    first, *others = groups  # a dataclass lists its last base's fields first
    for title in (first, *reversed(others)):
        lines += [f"{title}:", *_columns(groups[title])]
    if command.reads_variables:
        lines += [
            "",
            f"But for --config, each may be a variable: --some-flag is {VARIABLE_PREFIX}SOME_FLAG.",
        ]
    return "\n".join(lines)


def _list_examples(examples: Iterable[str]) -> list[str]:
    lines = [f"  paradraft {example}".rstrip() for example in examples]
    return ["Examples:", *lines, ""] if lines else []


def _title_of(kind: type[Settings], name: str) -> str:
    """That of the group which first declares it, and not of a command that mixes groups."""
    groups = (one for one in reversed(kind.__mro__) if issubclass(one, Settings))
    owner = next(one for one in groups if name in one.declared())
    return owner.title if len(owner.__bases__) == 1 else Settings.title


def _describe(name: str, one: Declaration) -> tuple[str, str]:
    if one.is_switch:
        return flag(f"no_{name}" if one.default else name), one.help
    usage = one.metavar if one.form == "positional" else f"{flag(name)} {one.metavar}"
    usage = f"{one.short}, {usage}" if one.short else usage
    usage += " ..." * (one.form == "words")
    if one.default is MISSING:
        return usage, f"{one.help} (required)"
    if one.default in (None, ()) or "(default" in one.help:
        return usage, one.help
    return usage, f"{one.help} (default: {one.default[0] if one.is_list else one.default})"


def _columns(rows: Iterable[tuple[str, str]]) -> list[str]:
    width = min(MAX_WIDTH, max(60, shutil.get_terminal_size((MAX_WIDTH, 0)).columns))
    return [
        textwrap.fill(
            text,
            width,
            initial_indent=f"  {usage}  ".ljust(MAX_INDENT),
            subsequent_indent=" " * MAX_INDENT,
        )
        for usage, text in rows
    ]
