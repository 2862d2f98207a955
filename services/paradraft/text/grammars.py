"""Writes the grammar of a request's whole answer, for the verifier's llguidance."""

import json
from collections.abc import Mapping, Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.text.formats import think
from paradraft.text.json_schemas import check_width, pass_over_unenforceable
from paradraft.text.lark import Lark, quote
from paradraft.text.message_parser import OutputFormat
from paradraft.text.schema import invalid
from paradraft.text.structure import Function, StructuredOutputsParams

MAX_GRAMMAR_LENGTH = 2**21
MAX_GBNF_RULES = 1000  # converting them takes quadratic time

# With free whitespace a model can stall for ever, and fewer tokens are forced.
_JSON_STYLE: Json = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_STYLE: Json = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}  # for JSON that the client began
_NO_PARAMETERS = {"additionalProperties": False}


def write_grammar(
    structure: StructuredOutputsParams | None,
    expected: OutputFormat,
    functions: Sequence[Function],
    added_ids: Mapping[str, int],
    *,
    max_width: int,
    is_begun: bool,
) -> str:
    """Empty when the model may write anything. `is_begun` if the client wrote the first of it."""
    must_call = expected.must_call
    if not (structure or must_call or any(function.strict for function in functions)):
        return ""
    lark, answers, others = Lark(added_ids), [], []
    if structure:
        answers.append("@structure")
        written = _structure_to_lark(structure, max_width, _ANY_STYLE if is_begun else _JSON_STYLE)
        others.append({"name": "structure", "lark_grammar": written})
    if expected.tool_format:
        arguments, several = _arguments_to_lark(functions, max_width), expected.may_call_several
        or_text = not (must_call or structure)
        answers.append(
            expected.tool_format.grammar(lark, arguments, several=several, or_text=or_text)
        )
    thinks = expected.is_thinking or expected.may_think
    thought = think.grammar(lark, is_open=expected.is_thinking) if thinks else ""
    lark.rules.append(f"start: {thought} ({' | '.join(answers)})")
    grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(lark.rules)}, *others]})
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise UserError(f"The schemas or choices exceed {MAX_GRAMMAR_LENGTH} characters in all.")
    return grammar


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
    return f"start: {_schema_to_lark(schema, style, is_strict=structure.is_strict)}"


def _arguments_to_lark(functions: Sequence[Function], max_width: int) -> dict[str, str]:
    schemas = {f.name: {**(f.parameters or _NO_PARAMETERS), "type": "object"} for f in functions}
    for schema in schemas.values():
        check_width(schema, max_width)
    lenient = [function.name for function in functions if not function.strict]
    softened = pass_over_unenforceable([schemas[name] for name in lenient])
    schemas |= zip(lenient, softened, strict=True)
    return {
        f.name: _schema_to_lark(schemas[f.name], _JSON_STYLE, is_strict=f.strict) for f in functions
    }


def _schema_to_lark(schema: Json, style: Json, *, is_strict: bool) -> str:
    """A keyword that llguidance cannot enforce is an error only in a strict schema."""
    options = style | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"
