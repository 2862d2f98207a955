"""All that turning a job into tokens needs of a model."""

import json
from functools import cache

import pydantic

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import TextSettings
from paradraft.core.settings.values import suggest
from paradraft.models.source import ModelSource
from paradraft.text.conversation import Conversation
from paradraft.text.formats.catalogue import HERMES, TOOL_FORMATS
from paradraft.text.formats.tool_format import ToolFormat
from paradraft.text.params import DrawFields
from paradraft.text.prompt_files import Chat
from paradraft.text.reasoning import describe_effort
from paradraft.text.schema import invalid
from paradraft.text.templates.fitting import render_whole
from paradraft.text.templates.habits import Habits
from paradraft.text.tokenizer import Tokenizer

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "continue_final_message"}


class _GenerationConfig(DrawFields):
    max_new_tokens: int | None = pydantic.Field(None, ge=1)


class ServedModel:
    def __init__(
        self,
        model: ModelSource,
        settings: TextSettings | None = None,
        *,
        has_one_party: bool = False,
    ) -> None:
        settings = settings or TextSettings()
        self.has_one_party = has_one_party
        self.source = model.name
        self.names = list(dict.fromkeys(settings.served_model_name)) or [model.name]
        self.tokenizer = Tokenizer(model, settings.chat_template)
        self.defaults = _read_defaults(model)
        self._habits_of = cache(Habits)
        self._tool_format = TOOL_FORMATS.get(settings.tool_call_parser or "")
        if settings.tool_call_parser and not self._tool_format:
            hint = suggest(settings.tool_call_parser, TOOL_FORMATS)
            raise UserError(f"--tool-call-parser is one of {', '.join(TOOL_FORMATS)}.{hint}")

    def check_name(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"The model {name!r} does not exist. This server has {self.names[0]!r}."
            raise UserError(message, param="model", code="model_not_found")

    def habits(self, chat: Conversation) -> Habits:
        has_calls = any(one.tool_calls or one.role == "tool" for one in chat.messages)
        template = self.tokenizer.template(with_tools=bool(chat.shown_tools) or has_calls)
        return self._habits_of(template)

    def tool_format(self, chat: Conversation) -> ToolFormat:
        if known := self._tool_format or self.habits(chat).tool_format:
            return known
        raise UserError(
            "The chat template has an unknown format for tool calls. If it is one of "
            f"{', '.join(TOOL_FORMATS)}, name it with --tool-call-parser.",
            param="tools",
        )

    def render(self, chat: Conversation) -> str:
        if reserved := _OWN_VARIABLES & chat.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"'{min(reserved)}' is a field of the request")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot go with 'add_generation_prompt'")
        habits = self.habits(chat)
        tools = [tool.for_template() for tool in chat.shown_tools]
        messages = [message.for_template() for message in chat.messages]
        opens_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
        variables = describe_effort(chat.reasoning_effort) | chat.chat_template_kwargs
        variables["add_generation_prompt"] = opens_turn
        if "enable_thinking" in variables and habits.switches_by_thinking:
            variables.setdefault("thinking", variables["enable_thinking"])
        template = habits.template
        render = template.render_unfinished if chat.continue_final_message else template.render
        # Only reading calls needs a known format, so prompts for training need none.
        form = self._tool_format or habits.tool_format or HERMES
        return render_whole(
            messages, tools, form, habits, lambda m, own: render(m, variables | own)
        )

    def encode_chat(self, chat: Chat) -> list[int]:
        """The prompt that a request with that chat would get."""
        text = self.render(Conversation.parse(json.dumps(chat.fields).encode()))
        return self.tokenizer.encode(text, add_special_tokens=False)


def _read_defaults(model: ModelSource) -> _GenerationConfig:
    config = model.generation_config
    known = {name: config.get(name) for name in _GenerationConfig.model_fields}
    try:
        return _GenerationConfig.model_validate(known)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"generation_config.json has a bad {problem['loc'][0]}: {problem['msg']}."
        ) from error
