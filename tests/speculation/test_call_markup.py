"""How much of a first call is drafted, in each format, by a real tokenizer's tokens."""

import pytest

from paradraft.core.sampling import Sampling
from paradraft.speculation.interface import Brief, DraftInput
from paradraft.speculation.sources.markup import CallMarkup
from paradraft.text.call_drafts import outline_calls
from paradraft.text.formats.catalogue import TOOL_FORMATS
from paradraft.text.message_parser import OutputFormat
from paradraft.text.tokenizer import Tokenizer
from support.models import source_of

KEYS = {"file_path": {"type": "string"}, "first_line": {"type": "integer"}}
PARAMETERS = {
    "read_the_file": {"properties": KEYS, "required": ["file_path"]},
    "list_the_folder": {"properties": {"folder_name": {"type": "string"}}},
}


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(source_of(smollm))


def count_steps(tokens, outlines):
    source, length, num_steps = CallMarkup(), 1, 1
    while length < len(tokens):
        brief = Brief(0, call_outlines=outlines)
        (draft,) = source.propose(
            [DraftInput(0, tokens[:length], Sampling(), True, 32, None, brief=brief)], 32
        )
        agreed = [a == b for a, b in zip(draft.tokens, tokens[length:], strict=False)]
        length, num_steps = length + [*agreed, False].index(False) + 1, num_steps + 1
    return num_steps


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_call_takes_few_steps_beyond_its_values(tokenizer, name):
    form = TOOL_FORMATS[name]
    outlines = outline_calls(OutputFormat(tool_format=form, parameters=PARAMETERS), tokenizer)
    function = {"name": "read_the_file", "arguments": {"file_path": "main", "first_line": 3}}
    tokens = tokenizer.encode(form.write([{"function": function}]))
    assert count_steps(tokens, outlines) <= 9 < len(tokens) / 2
