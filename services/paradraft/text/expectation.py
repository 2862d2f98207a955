"""What a chat's answer may hold, given its tools and where its prompt ends."""

from collections.abc import Sequence
from typing import NamedTuple

from paradraft.text.conversation import ChatPrompt
from paradraft.text.job import TextPrompts
from paradraft.text.message_parser import MessageParser, OutputFormat
from paradraft.text.params import SamplingParams
from paradraft.text.reasoning import TOKENS_BY_EFFORT
from paradraft.text.schema import invalid
from paradraft.text.served_model import ServedModel
from paradraft.text.structure import Function, StructuredOutputsParams


class Answer(NamedTuple):
    expected: OutputFormat = OutputFormat()
    functions: Sequence[Function] = ()
    begun: str = ""  # by the client, of the text that must fit a format
    most_reasoning: int | None = None  # in tokens


def expect_chat(
    chat: ChatPrompt, params: SamplingParams, model: ServedModel
) -> tuple[TextPrompts, Answer]:
    structure = params.structured_outputs
    chat.check_tools(has_structure=bool(structure))
    text = model.render(chat)
    expected = _expect(chat, text, model, has_format=bool(structure))
    begun = _find_begun_answer(chat, structure, expected)
    most_reasoning = _choose_budget(chat, params.thinking_token_budget, model)
    if expected.is_thinking and most_reasoning == 0:
        text, expected = text + expected.layout.forced_end, expected.after_reasoning
    answer = Answer(expected, chat.callable_functions, begun, most_reasoning)
    return TextPrompts([text], chat.add_special_tokens), answer


def _expect(chat: ChatPrompt, prompt: str, model: ServedModel, *, has_format: bool) -> OutputFormat:
    habits, end, begun = model.habits(chat), prompt.rstrip(), chat.begun_text
    layout = habits.layout
    if begun.strip():
        is_thinking = begun.lstrip().startswith(layout.think) and layout.end_think not in begun
    else:
        is_thinking = end.endswith(layout.think)
    may_think = not (end.endswith(layout.end_think) or chat.continue_final_message)
    if has_format or chat.must_call:  # a model that never thinks must not be offered to
        may_think &= habits.knows_reasoning
    prefilled = layout.prefilled if end.endswith(layout.prefilled) else ""
    parameters = {one.name: one.parameters or {} for one in chat.callable_functions}
    return OutputFormat(
        layout,
        may_think and not prefilled,
        is_thinking,
        layout.text if chat.continue_final_message else prefilled,
        model.tool_format(chat) if parameters else None,
        parameters,
        chat.may_call_several,
        chat.must_call,
    )


def _choose_budget(chat: ChatPrompt, given: int | None, model: ServedModel) -> int | None:
    if chat.reasoning_effort == "none":
        return 0
    if given is not None or model.habits(chat).reads_effort:
        return given
    return TOKENS_BY_EFFORT.get(chat.reasoning_effort)


def _find_begun_answer(
    chat: ChatPrompt, structure: StructuredOutputsParams | None, expected: OutputFormat
) -> str:
    if expected.is_thinking:
        return ""
    _, thought, answer = chat.begun_text.partition(expected.layout.end_think)
    if not thought or chat.begun_text.lstrip().startswith(("{", "[")):  # there, a tag is text
        thought, answer = "", chat.begun_text
    if _ends_in_a_call(answer, expected):
        raise invalid("continue_final_message", "a tool call cannot be continued")
    if not structure:
        return ""
    if structure.json_object or structure.json_schema is not None:
        return answer.lstrip()
    return answer.lstrip("\n") if thought else answer


def _ends_in_a_call(text: str, expected: OutputFormat) -> bool:
    form = expected.tool_format
    if not (form and form.trigger and form.trigger in text):
        return False
    parser = MessageParser(expected._replace(may_call_several=True))
    parser.push(text[text.rindex(form.trigger) :])
    return not (parser.message.has_made_calls or parser.take().content)
