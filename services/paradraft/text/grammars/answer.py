"""The grammar of a whole answer: its reasoning, and then a format's text or tool calls."""

import json
from collections.abc import Mapping, Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from paradraft.core.files import Json
from paradraft.text.grammars.calls import CallRules
from paradraft.text.grammars.lark import JSON_STYLE, Lark, check_length, json_rule, quote
from paradraft.text.json_schemas import check_width, pass_over_unenforceable
from paradraft.text.message_parser import OutputFormat
from paradraft.text.schema import invalid
from paradraft.text.structure import Function, StructuredOutputsParams

MAX_GBNF_RULES = 1000  # converting them takes quadratic time

_ANY_STYLE: Json = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}  # for JSON that the client began


def write_grammar(
    structure: StructuredOutputsParams | None,
    expected: OutputFormat,
    functions: Sequence[Function],
    tags: Mapping[str, int],
    *,
    max_width: int,
    is_begun: bool,
) -> str:
    """Empty when the model may write anything. `is_begun` if the client wrote the first of it."""
    if not (structure or expected.must_call or any(function.strict for function in functions)):
        return ""
    lark, layout, answers, others = Lark(tags), expected.layout, [], []
    opening = lark.literal(layout.text.removeprefix(expected.prefilled))
    closing = f"({lark.literal(layout.end_text)})?" if layout.end_text else ""
    if structure:
        answers.append(f"{opening} @structure {closing}")
        written = _structure_to_lark(structure, max_width, _ANY_STYLE if is_begun else JSON_STYLE)
        others.append({"name": "structure", "lark_grammar": written})
    if expected.tool_format:
        calls = CallRules(lark, expected.tool_format, functions, max_width)
        several, is_free = expected.may_call_several, not (expected.must_call or structure)
        if is_free:
            answers.append(f"{opening} {calls.calls_among_text(several=several)} {closing}")
        if opening or not is_free:
            answers.append(calls.only_calls(expected.prefilled, several=several))
    reasoning = _reasoning_rule(lark, expected)
    lark.define("start", f"{reasoning} ({' | '.join(answers)})")
    grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(lark.lines)}, *others]})
    check_length(len(grammar))
    return grammar


def _reasoning_rule(lark: Lark, expected: OutputFormat) -> str:
    if not (expected.is_thinking or expected.may_think):
        return ""
    layout = expected.layout
    rest = rf"{lark.text_through(layout.end_think)} /\n{{0,2}}/ {lark.literal(layout.next_part)}"
    return rest if expected.is_thinking else f"({lark.literal(layout.think)} {rest})?"


def _structure_to_lark(structure: StructuredOutputsParams, max_width: int, style: Json) -> str:
    if structure.grammar:
        if structure.grammar.count("::=") > MAX_GBNF_RULES:
            raise invalid("structured_outputs.grammar", f"it has more than {MAX_GBNF_RULES} rules")
        try:
            return any_to_lark(structure.grammar)
        except Exception as error:  # the converter raises nothing narrower
            reason = f"it is neither Lark nor GBNF: {str(error)[:300]}"
            raise invalid("structured_outputs.grammar", reason) from error
    if structure.regex:
        return f"start: /{regex_to_lark(structure.regex)}/"
    if structure.choice:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quote, structure.choice))}"
    schema = {"type": "object"} if structure.json_schema is None else structure.json_schema
    check_width(schema, max_width)
    if not structure.is_strict:
        (schema,) = pass_over_unenforceable([schema])
    return f"start: {json_rule(schema, style, is_strict=structure.is_strict)}"
