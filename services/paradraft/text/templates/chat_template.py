"""A chat template, rendered in a sandbox. Transformers would do it, but it imports torch."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paradraft.core.errors import UserError

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._defaults = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            **special_tokens,
        }
        environment = _make_environment()
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise UserError(f"Cannot read the chat template: {error}") from error

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._defaults, **variables, "messages": messages})
        except Exception as error:  # it is a program, run on a client's data
            raise UserError(f"The chat template refused the messages: {error}") from error

    def render_unfinished(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """Up to the end of the last message's content, so that the model goes on with it."""
        *earlier, last = messages
        mark = secrets.token_hex(16)
        if isinstance(content := last["content"], str):
            content += mark
        else:
            content = [*content, {"type": "text", "text": mark}]
        marked = [*earlier, {**last, "content": content}]
        text, found, _ = self.render(marked, variables).partition(mark)
        if not found:
            raise UserError("The chat template leaves out the message that is to be continued.")
        return text


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders it unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _make_environment() -> jinja2.Environment:
    """Templates are written for the one that Transformers gives them."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
