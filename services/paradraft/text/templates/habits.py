"""What a template does with a conversation, found by rendering made-up ones and reading them."""

from contextlib import suppress
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.text.formats.catalogue import HERMES, TOOL_FORMATS
from paradraft.text.formats.layouts import LAYOUTS, THINK_TAGS, Layout
from paradraft.text.formats.markup import squeeze
from paradraft.text.formats.tool_format import ToolFormat
from paradraft.text.formats.values import read_json
from paradraft.text.message_parser import MessageParser, OutputFormat
from paradraft.text.templates import samples
from paradraft.text.templates.call_shapes import SHAPES, CallShape
from paradraft.text.templates.chat_template import ChatTemplate
from paradraft.text.templates.samples import ANSWER, CALLS, THOUGHT, TOOL, USER, with_calls


class ShownCalls(NamedTuple):
    shape: CallShape
    takes_several: bool  # in one message
    tool_format: ToolFormat | None  # if it is a known one


class Habits:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    @cached_property
    def lists_tools(self) -> bool:
        return TOOL["function"]["name"] in self._render([USER], tools=[TOOL])

    @cached_property
    def needs_list_of_tools(self) -> bool:
        """Even an empty one."""
        with suppress(UserError):
            return not self.template.render([USER], {})
        return True

    @cached_property
    def calls(self) -> ShownCalls | None:
        """None if the template drops them."""
        unknown = None
        for shape in SHAPES:
            for calls in (CALLS, CALLS[:1]):
                text = self._render_answer(shape.apply(with_calls(calls)))
                if all(call["function"]["arguments"]["city"] in text for call in calls):
                    if known := self._find_format(text, shape, calls):
                        return ShownCalls(self._choose_blank(shape), len(calls) > 1, known)
                    unknown = unknown or ShownCalls(shape, len(calls) > 1, None)
                    break
        return unknown

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """A template with no tools of its own gets Hermes' format, and the model is told so."""
        if self.calls:
            return self.calls.tool_format
        if not self.lists_tools:
            return HERMES
        prompt = squeeze(self._render([USER], tools=[TOOL]))
        announcing = (one for one in TOOL_FORMATS.values() if one.announcement)
        return next((one for one in announcing if squeeze(one.announcement) in prompt), None)

    @cached_property
    def shows_results(self) -> bool:
        """As such. One that knows no tools may print their role, but its model never saw that."""
        user, calling, result = with_calls(CALLS[:1])
        if self.calls:
            return self._shows(self._shape([user, calling, result]))
        chat, as_users = [user, ANSWER, result], [user, ANSWER, result | {"role": "user"}]
        is_marked = self._render(chat) != self._render(as_users)
        return self.lists_tools and is_marked and self._shows(chat)

    @cached_property
    def keeps_text_before_calls(self) -> bool:
        rendered = self._render(self._shape(with_calls(CALLS[:1], content=ANSWER["content"])))
        return CALLS[0]["function"]["arguments"]["city"] in rendered.partition(ANSWER["content"])[2]

    @cached_property
    def takes_text_beside_reasoning(self) -> bool:
        """In a message with calls."""
        chat = with_calls(CALLS[:1], content=ANSWER["content"], **samples.REASONING)
        return not self.calls or bool(self._render(self._shape(chat)))

    @cached_property
    def takes_system(self) -> bool:
        return self._allows("system", "user")

    @cached_property
    def takes_later_systems(self) -> bool:
        return self._allows("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def takes_system_before_results(self) -> bool:
        chat = self._shape([*samples.chat_of("system"), *with_calls(CALLS[:1])])
        return not (self.calls and self.shows_results) or self._shows(chat)

    @cached_property
    def takes_any_order(self) -> bool:
        return self._allows("assistant", "user", "user", "assistant", "assistant", "user")

    @cached_property
    def takes_stray_results(self) -> bool:
        """One that comes late, one that never comes, and one whose call is gone."""
        user, calling, result = with_calls(CALLS[:1])
        (later,) = samples.chat_of("user")
        chats = [user, calling, later, result], [user, calling, later], [user, result]
        return not self.shows_results or all(self._shows(self._shape(chat)) for chat in chats)

    @cached_property
    def takes_empty_answers(self) -> bool:
        return bool(self._render([USER, ANSWER | {"content": ""}, USER]))

    @cached_property
    def layout(self) -> Layout:
        shown = squeeze(self._thoughts + self._render([USER, samples.THINKING_PARTS]))
        for layout in LAYOUTS.values():
            if layout.text and squeeze(layout.text + ANSWER["content"]) in shown:
                return layout
        thinking = (one for one in LAYOUTS.values() if one.think + THOUGHT + one.end_think in shown)
        return next(thinking, THINK_TAGS)

    @cached_property
    def takes_reasoning_as_part(self) -> bool:
        as_part = squeeze(self._render([USER, samples.THINKING_PARTS]))
        return THOUGHT not in self._thoughts and self.layout.think + THOUGHT in as_part

    @cached_property
    def knows_reasoning(self) -> bool:
        """If it writes the tags, or takes them out of an earlier answer."""
        layout = self.layout
        inline = ANSWER | {"content": layout.think + THOUGHT + layout.end_think + ANSWER["content"]}
        earlier = self._render([USER, inline, USER])
        prompts = [self._render([USER], enable_thinking=choice) for choice in (False, True)]
        return (
            self.takes_reasoning_as_part
            or any(layout.think in text for text in [self._thoughts, *prompts])
            or (ANSWER["content"] in earlier and THOUGHT not in earlier)
        )

    @cached_property
    def switches_by_thinking(self) -> bool:
        """DeepSeek's name for `enable_thinking`. To Granite's template it means more."""
        prompts = (self._render([USER], thinking=choice) for choice in (False, True))
        return len({prompt.partition(USER["content"])[2] for prompt in prompts}) > 1

    @cached_property
    def reads_effort(self) -> bool:
        return len({self._render([USER], reasoning_effort=one) for one in ("low", "high")}) > 1

    @cached_property
    def _thoughts(self) -> str:
        """Some show reasoning only in the last message, and some only beside a call."""
        last = self._render([USER, ANSWER | samples.REASONING], add_generation_prompt=False)
        return last + self._render(with_calls(CALLS[:1], **samples.REASONING))

    def _find_format(self, text: str, shape: CallShape, calls: list[Json]) -> ToolFormat | None:
        """Of two that differ only in their spacing, the one that writes what the template does."""
        written = CallShape(ids=shape.ids).apply(with_calls(calls))[1]["tool_calls"]
        fitting = [one for one in TOOL_FORMATS.values() if self._reads_back(one, text, calls)]
        return max(fitting, key=lambda one: one.write(written) in text, default=None)

    def _reads_back(self, tool_format: ToolFormat, text: str, calls: list[Json]) -> bool:
        """With nothing unknown before the calls or between them. The turn's end follows them."""
        parameters = {TOOL["function"]["name"]: TOOL["function"]["parameters"]}
        expected = OutputFormat(self.layout, True, tool_format=tool_format, parameters=parameters)
        parser, last = (
            MessageParser(expected),
            text.find(calls[-1]["function"]["arguments"]["city"]),
        )
        parser.push(text[:last])
        if parser.message.delta.content.strip():
            return False
        parser.end(text[last:])
        with suppress(ValueError):
            found = [(one.name, read_json(one.arguments)) for one in parser.take().calls.values()]
            return found == [tuple(call["function"].values()) for call in calls]
        return False

    def _render_answer(self, chat: list[Json]) -> str:
        """From where the assistant's first message begins, which is where text would."""
        before = self._render([USER, ANSWER, USER]).partition(ANSWER["content"])[0]
        before, rendered = before.removesuffix(self.layout.text), self._render(chat)
        before, rendered = (text.partition(USER["content"])[2] for text in (before, rendered))
        return rendered.removeprefix(commonprefix([before, rendered]))  # noqa: RUF071

    def _choose_blank(self, shape: CallShape) -> CallShape:
        """Some give an empty text a turn of its own, and others print `None`."""
        shapes = shape, shape._replace(no_content=None)
        texts = {one: self._render(one.apply(with_calls(CALLS[:1]))) for one in shapes}
        return min(filter(texts.get, shapes), key=lambda one: len(texts[one]), default=shape)

    def _shape(self, chat: list[Json]) -> list[Json]:
        return self.calls.shape.apply(chat) if self.calls else chat

    def _allows(self, *roles: str) -> bool:
        """A template that does not even show an ordinary chat is left to do what it means to."""
        is_ordinary = self._shows(samples.chat_of("user", "assistant", "user"))
        return not is_ordinary or self._shows(samples.chat_of(*roles))

    def _shows(self, chat: list[Json]) -> bool:
        rendered = self._render(chat)
        return all(message["content"] in rendered for message in chat if message["content"])

    def _render(self, chat: list[Json], **variables: Any) -> str:
        """Empty if the template refuses it. Some refuse tools, and some a chat without them."""
        for tools in ([TOOL], None):
            with suppress(UserError):
                return self.template.render(chat, {"tools": tools} | variables)
        return ""
