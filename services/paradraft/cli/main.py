"""`paradraft COMMAND`. Commands import late, so that the gateway never loads torch."""

import signal
import sys
from collections.abc import Sequence

from paradraft import __version__
from paradraft.cli import (
    bench,
    chat,
    check,
    doctor,
    export,
    learn,
    run_batch,
    serve,
    services,
    train,
    tune,
)
from paradraft.cli.command import Command, read_settings
from paradraft.cli.help import describe_command, describe_commands
from paradraft.cluster import child
from paradraft.core import logs
from paradraft.core.errors import UserError
from paradraft.core.settings.base import Settings
from paradraft.core.settings.values import suggest

EXIT_USER_ERROR = 2
COMMANDS: dict[str, Command] = {
    "serve": serve.SERVE,
    "chat": chat.CHAT,
    "run-batch": run_batch.RUN_BATCH,
    "tune": tune.TUNE,
    "train": train.TRAIN,
    "export": export.EXPORT,
    "bench": bench.BENCH,
    "check": check.CHECK,
    "doctor": doctor.DOCTOR,
    **{f"learn {action}": command for action, command in learn.ACTIONS.items()},
    "replica": serve.REPLICA,
    **services.COMMANDS,
}


def parse(arguments: Sequence[str]) -> tuple[Command, Settings]:
    name = _name_in(arguments)
    if not (command := COMMANDS.get(name)):
        hint = suggest(name, COMMANDS) or " See `paradraft --help`."
        raise UserError(f"There is no command {name!r}.{hint}")
    if child.is_child():
        return command, child.receive_settings(command.settings)
    return command, read_settings(command, arguments[len(name.split()) :])


def main() -> None:
    arguments, command = sys.argv[1:], None
    if answer := _answer_at_once(arguments):
        print(answer)
        return
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        logs.set_up(arguments[0])
        command, settings = parse(arguments)
        command.run(settings)
    except (UserError, OSError) as error:
        if not child.tell_parent(error):
            print(f"paradraft {arguments[0]}: error: {error}", file=sys.stderr)
        sys.exit(EXIT_USER_ERROR)
    except KeyboardInterrupt:
        sys.exit(0 if command and command.is_service else 128 + signal.SIGINT)


def _name_in(arguments: Sequence[str]) -> str:
    return " ".join(arguments[: 2 if arguments[0] == "learn" else 1])


def _answer_at_once(arguments: Sequence[str]) -> str:
    if arguments == ["--version"]:
        return __version__
    if arguments not in ([], ["learn"]) and {"-h", "--help"}.isdisjoint(arguments):
        return ""
    if arguments and (command := COMMANDS.get(name := _name_in(arguments))):
        return describe_command(name, command)
    return describe_commands(COMMANDS)
