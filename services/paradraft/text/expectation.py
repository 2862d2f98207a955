"""What a chat's answer may hold, given its tools and where its prompt ends."""

from paradraft.text.conversation import ChatPrompt
from paradraft.text.message_parser import MessageParser, OutputFormat
from paradraft.text.reasoning import TOKENS_BY_EFFORT
from paradraft.text.schema import invalid
from paradraft.text.served_model import ServedModel
from paradraft.text.structure import StructuredOutputsParams


def expect(chat: ChatPrompt, prompt: str, model: ServedModel, *, has_format: bool) -> OutputFormat:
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


def choose_budget(chat: ChatPrompt, given: int | None, model: ServedModel) -> int | None:
    """Of reasoning tokens."""
    if chat.reasoning_effort == "none":
        return 0
    if given is not None or model.habits(chat).reads_effort:
        return given
    return TOKENS_BY_EFFORT.get(chat.reasoning_effort)


def find_begun_answer(
    chat: ChatPrompt, structure: StructuredOutputsParams | None, expected: OutputFormat
) -> str:
    """What the client has already written of the text that must fit the format."""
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
