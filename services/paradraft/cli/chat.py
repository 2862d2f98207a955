"""`paradraft chat`: a conversation in the terminal, which shows what speculation does."""

import json
import os
import re
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from paradraft.cli.command import Command
from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.core.settings.base import setting
from paradraft.core.settings.engine import OfflineSettings
from paradraft.core.settings.prompts import Answering

if TYPE_CHECKING:
    from paradraft.runtime.offline import OfflineModel
    from paradraft.text.completion import ChoiceDelta

DRAFTED, FAINT = "32", "2"  # as a terminal names its styles
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not steer the terminal


@dataclass(frozen=True, kw_only=True)
class ChatSettings(Answering, OfflineSettings):
    system_prompt: str | None = setting(None, "that opens the conversation", metavar="TEXT")
    quick: str | None = setting(None, "answer this, and exit", metavar="TEXT", short="-q")


def _chat(settings: ChatSettings) -> None:
    from paradraft.runtime.offline import OfflineModel

    system = settings.system_prompt
    opening = [{"role": "system", "content": system}] if system else []
    with closing(OfflineModel(settings)) as model:
        if settings.quick:
            _answer(model, [*opening, {"role": "user", "content": settings.quick}], settings)
            return
        with suppress(ImportError):
            import_module("readline")  # which lets `input` edit a line
        legend = f"{_styled('Green', DRAFTED)} text was drafted and accepted. " * _has_colours()
        print(
            f"{legend}Ctrl-C stops an answer, /clear starts again, and /exit leaves.",
            file=sys.stderr,
        )
        messages = opening
        while (line := _read_line()) != "/exit":
            if line == "/clear":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    messages = [
                        *asked,
                        {"role": "assistant", "content": _answer(model, asked, settings)},
                    ]
                except UserError as error:
                    print(
                        f"{error} That message was dropped. /clear starts again.", file=sys.stderr
                    )


def _read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except (EOFError, KeyboardInterrupt):
        return "/exit"


def _answer(model: "OfflineModel", messages: list[Json], settings: ChatSettings) -> str:
    from paradraft.text.conversation import ChatPrompt
    from paradraft.text.job import Job
    from paradraft.text.params import SamplingParams

    prompt = ChatPrompt.parse(json.dumps({"messages": messages}).encode())
    plan = model.plan(
        Job(prompt, SamplingParams(**settings.request_fields), is_stream=True, counts_drafts=True)
    )
    deltas, times = [], [time.perf_counter()]
    with suppress(KeyboardInterrupt), closing(model.run([(0, plan)])) as running:
        for _, news in running:
            if isinstance(news, UserError):
                raise news
            if news:
                times.append(time.perf_counter())
                deltas.append(news)
                print(
                    _show(news, model.served.tokenizer.token_text(news.tokens[-1])),
                    end="",
                    flush=True,
                )
    print(flush=True)
    print(_styled(_describe_speed(deltas, times), FAINT), file=sys.stderr)
    return "".join(piece.delta.content for piece in deltas)


def _show(piece: "ChoiceDelta", last_token: str) -> str:
    """A step's tokens were all drafted, but for its last."""
    text = piece.delta.content
    drafted = text.removesuffix(last_token) if len(piece.tokens) > 1 else ""
    parts = (piece.delta.reasoning, FAINT), (drafted, DRAFTED), (text[len(drafted) :], "")
    return "".join(_styled(_CONTROLS.sub("", part), style) for part, style in parts)


def _describe_speed(deltas: list["ChoiceDelta"], times: list[float]) -> str:
    num_tokens, reason = (
        sum(len(piece.tokens) for piece in deltas),
        deltas and deltas[-1].finish_reason,
    )
    parts = [f"{num_tokens} tokens"]
    if len(deltas) > 1:
        parts.append(
            f"{(num_tokens - len(deltas[0].tokens)) / (times[-1] - times[1]):.0f} a second"
        )
    if deltas:
        parts += [
            f"{num_tokens - len(deltas)} from drafts",
            f"the first after {times[1] - times[0]:.2f} s",
        ]
    parts += ["cut by the token limit"] if reason == "length" else [] if reason else ["stopped"]
    return f"[{', '.join(parts)}]"


def _styled(text: str, style: str) -> str:
    return f"\x1b[{style}m{text}\x1b[0m" if text and style and _has_colours() else text


def _has_colours() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


CHAT = Command(
    "talk to a model in the terminal, and see its drafts",
    ChatSettings,
    _chat,
    ["", "HuggingFaceTB/SmolLM3-3B --system-prompt /no_think --temperature 0"],
)
