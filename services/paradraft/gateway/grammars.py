"""Writes the grammar of a request's whole answer, for the verifier's llguidance."""

import json
from collections.abc import Mapping, Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from paradraft.core.errors import UserError
from paradraft.gateway.bodies.schema import Json, invalid
from paradraft.gateway.bodies.structure import Function, StructuredOutputs
from paradraft.gateway.message_parser import END_THINK, THINK, OutputFormat
from paradraft.gateway.schemas import check_width, pass_over_unenforceable
from paradraft.gateway.tool_formats import ToolFormat

MAX_GRAMMAR_LENGTH = 2**21
MAX_GBNF_RULES = 1000  # converting them takes quadratic time

# With free whitespace a model can stall for ever, and fewer tokens are forced.
_JSON_STYLE: Json = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_STYLE: Json = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}  # for JSON that the client began
_NO_PARAMETERS = {"additionalProperties": False}


def write_grammar(
    structure: StructuredOutputs | None,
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
    lark, answers, others = _Lark(added_ids), [], []
    if structure:
        answers.append("@structure")
        written = _structure_to_lark(structure, max_width, _ANY_STYLE if is_begun else _JSON_STYLE)
        others.append({"name": "structure", "lark_grammar": written})
    if tags := expected.tool_format:
        bodies = _calls_to_lark(functions, tags.arguments_key, max_width)
        lark.add_calls(tags, bodies, several=expected.may_call_several)
        answers.append("calls" if must_call or structure else lark.calls_or_text(tags))

    thought = ""
    if expected.is_thinking or expected.may_think:
        rest = f"{lark.text_through('thought', END_THINK)} /\\n{{0,2}}/"
        thought = rest if expected.is_thinking else f"({lark.marker(THINK)} {rest})?"
    lark.rules.append(f"start: {thought} ({' | '.join(answers)})")
    grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(lark.rules)}, *others]})
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise UserError(f"The schemas or choices exceed {MAX_GRAMMAR_LENGTH} characters in all.")
    return grammar


class _Lark:
    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self.rules = ["ANY: /(?s:.*)/"]
        self._added_ids = added_ids

    def marker(self, text: str) -> str:
        """A tag is one token in some vocabularies, and plain text in others."""
        return f"<[{self._added_ids[text]}]>" if text in self._added_ids else _quote(text)

    def text_through(self, name: str, tag: str) -> str:
        if tag in self._added_ids:
            self.rules.append(f"{name}: {self._text_without(name, tag)} {self.marker(tag)}")
        else:
            self.rules.append(f"{name}[lazy]: ANY {_quote(tag)}")
        return name

    def add_calls(self, tags: ToolFormat, bodies: Sequence[str], *, several: bool) -> None:
        self.rules.append(f"body: {' | '.join(bodies)}")
        opening = self.marker(tags.opening)
        if tags.closing:
            self.rules.append(f'opened_call: "\\n" body "\\n" {self.marker(tags.closing)}')
            first, more = f"{opening} opened_call", f'("\\n" {opening} opened_call)*'
        else:
            first, more = f"{opening}? body", '("; " body)*'
        self.rules.append(f"calls: {first} {more if several else ''}")

    def calls_or_text(self, tags: ToolFormat) -> str:
        if not tags.closing:
            return r"calls | /\s*[^\s{<](?s:.*)/"
        head = self.text_through("head", tags.opening)
        return f"({head} opened_call)* {self._text_without('tail', tags.opening)}"

    def _text_without(self, name: str, tag: str) -> str:
        """The parser would take a tag that is spelled out for the real one."""
        self.rules.append(f"{name.upper()}: ANY & ~(ANY {_quote(tag)} ANY)")
        return name.upper()


def _structure_to_lark(structure: StructuredOutputs, max_width: int, style: Json) -> str:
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
        return f"start: CHOICE\nCHOICE: {' | '.join(map(_quote, structure.choice))}"
    schema = {"type": "object"} if structure.json_schema is None else structure.json_schema
    check_width(schema, max_width)
    if not structure.is_strict:
        (schema,) = pass_over_unenforceable([schema])
    return f"start: {_schema_to_lark(schema, style, is_strict=structure.is_strict)}"


def _calls_to_lark(functions: Sequence[Function], arguments_key: str, max_width: int) -> list[str]:
    schemas = {f.name: {**(f.parameters or _NO_PARAMETERS), "type": "object"} for f in functions}
    for schema in schemas.values():
        check_width(schema, max_width)
    lenient = [function.name for function in functions if not function.strict]
    softened = pass_over_unenforceable([schemas[name] for name in lenient])
    schemas |= zip(lenient, softened, strict=True)
    bodies = []
    for function in functions:
        beginning = f'{{"name": {_quote(function.name)}, "{arguments_key}": '
        arguments = _schema_to_lark(schemas[function.name], _JSON_STYLE, is_strict=function.strict)
        bodies.append(f'{_quote(beginning)} {arguments} "}}"')
    return bodies


def _schema_to_lark(schema: Json, style: Json, *, is_strict: bool) -> str:
    """A keyword that llguidance cannot enforce is an error only in a strict schema."""
    options = style | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
