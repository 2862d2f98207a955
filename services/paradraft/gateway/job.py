"""From a request's body to what the verifier must generate, and how to read that."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from paradraft.core.generation import MAX_OPTIONAL_PROPERTIES, LogitRules, Logprobs, Request
from paradraft.core.sampling import Sampling
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.bodies.chat import ChatBody
from paradraft.gateway.bodies.generation import SamplingFields
from paradraft.gateway.bodies.schema import invalid
from paradraft.gateway.bodies.text import CompletionBody
from paradraft.gateway.grammars import write_grammar
from paradraft.gateway.message_parser import END_THINK, THINK, OutputFormat
from paradraft.gateway.served_model import ServedModel
from paradraft.gateway.text_stream import Detokenizer
from paradraft.gateway.tokenizer import Tokenizer

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions; a chat may fill the context
MAX_HELD_LOGPROBS = 2**22  # of prompts and of replies that do not stream, with their alternatives

Body = ChatBody | CompletionBody


class Limits(NamedTuple):
    vocab_size: int
    max_model_len: int
    max_optional_properties: int = MAX_OPTIONAL_PROPERTIES["native"]


class Echo(NamedTuple):
    text: str = ""
    offsets: Sequence[int] = ()  # of each token


@dataclass
class Prompt:
    request: Request  # of its first choice, which fills in the last three fields
    echo: Echo
    num_cached_tokens: int = 0
    logprobs: list[Logprobs] = field(default_factory=list)
    has_run: asyncio.Event = field(default_factory=asyncio.Event)

    def request_for(self, choice: int) -> Request:
        if not choice:
            return self.request
        sampling = replace(self.request.sampling, choice=choice)
        return replace(self.request, sampling=sampling, num_prompt_logprobs=None)


class Job(NamedTuple):
    body: Body
    prompts: list[Prompt]
    expected: OutputFormat
    begins_text: bool = False  # otherwise its text goes on from the prompt's, or from a grammar

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.body.n

    def prompt_of(self, index: int) -> Prompt:
        return self.prompts[index // self.body.n]


def plan_job(body: Body, model: ServedModel, limits: Limits, api_key: str = "") -> Job:
    """Refuses all that can be refused without the verifier. It may take a while."""
    model.check_name(body.model)
    body.check_combinations()
    tokenizer, echoes = model.tokenizer, isinstance(body, CompletionBody) and body.echo
    inputs: Sequence[str | list[int]]
    if isinstance(body, ChatBody):
        inputs = [text := model.render(body)]
        expected, functions = _expect(body, text, model), body.callable_functions
        begun = _find_begun_answer(body, expected)
    else:
        inputs, expected, functions, begun = body.prompts, OutputFormat(), [], ""
    grammar = write_grammar(
        body.structure,
        expected,
        functions,
        tokenizer.added_ids,
        max_width=limits.max_optional_properties,
        is_begun=bool(begun),
    )

    counts = [body.prompt_logprobs, body.num_logprobs if echoes else None]
    num_prompt_logprobs = max((count for count in counts if count is not None), default=None)
    prompts, cache_owner = [], body.cache_owner(api_key)
    for given in inputs:
        tokens = given
        if isinstance(tokens, str):
            special = body.add_special_tokens
            tokens = tokenizer.encode(tokens, limits.max_model_len, add_special_tokens=special)
        request = replace(
            _make_request(body, tokens, grammar, begun, model, limits.max_model_len),
            num_prompt_logprobs=num_prompt_logprobs,
            cache_salt=cache_owner,
        )
        request.check(limits.vocab_size, limits.max_model_len)
        prompts.append(Prompt(request, _echo(body, given, tokenizer) if echoes else Echo()))

    if body.n * sum(_count_held_logprobs(one.request, body) for one in prompts) > MAX_HELD_LOGPROBS:
        raise ApiError(400, f"A reply has at most {MAX_HELD_LOGPROBS} logprobs. Ask for fewer.")
    opens_turn = isinstance(body, ChatBody) and not body.continue_final_message
    return Job(body, prompts, expected, begins_text=opens_turn and not body.structure)


def _count_held_logprobs(request: Request, body: Body) -> int:
    lengths = len(request.prompt), 0 if body.stream else request.max_tokens
    pairs = zip(lengths, (request.num_prompt_logprobs, request.num_logprobs), strict=True)
    return sum(length * (1 + num_top) for length, num_top in pairs if num_top is not None)


def _expect(body: ChatBody, prompt: str, model: ServedModel) -> OutputFormat:
    end, names = prompt.rstrip(), [function.name for function in body.callable_functions]
    begun = body.begun_text
    if begun.strip():
        is_thinking = begun.lstrip().startswith(THINK) and END_THINK not in begun
    else:
        is_thinking = end.endswith(THINK)
    may_think = not (end.endswith(END_THINK) or body.continue_final_message)
    if body.structure or body.must_call:  # a model that never thinks must not be offered to
        may_think &= END_THINK in model.tokenizer.template(with_tools=bool(names)).source
    tool_format = model.tool_format() if names else None
    return OutputFormat(
        may_think, is_thinking, tool_format, names, body.may_call_several, body.must_call
    )


def _find_begun_answer(body: ChatBody, expected: OutputFormat) -> str:
    """What the client has already written of the text that must fit the format."""
    if expected.is_thinking:
        return ""
    _, thought, answer = body.begun_text.partition(END_THINK)
    if not thought or body.begun_text.lstrip().startswith(("{", "[")):  # there, a tag is text
        thought, answer = "", body.begun_text
    tags = expected.tool_format
    if tags and tags.closing and tags.opening in answer.rpartition(tags.closing)[2]:
        raise invalid("continue_final_message", "a tool call cannot be continued")
    if not (structure := body.structure):
        return ""
    if structure.json_object or structure.json_schema is not None:
        return answer.lstrip()
    return answer.lstrip("\n") if thought else answer


def _make_request(
    body: Body, tokens: list[int], grammar: str, begun: str, model: ServedModel, max_model_len: int
) -> Request:
    given = body.model_fields_set & SamplingFields.model_fields.keys()
    chosen = model.defaults.model_copy(update={name: getattr(body, name) for name in given})
    return Request(
        prompt=tokens,
        max_tokens=_token_limit(body, len(tokens), max_model_len, chosen.max_new_tokens),
        sampling=Sampling(
            chosen.temperature,
            chosen.top_p,
            max(chosen.top_k, 0),
            seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
            min_p=chosen.min_p,
        ),
        rules=LogitRules(
            logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
            repetition_penalty=chosen.repetition_penalty,
            frequency_penalty=body.frequency_penalty,
            presence_penalty=body.presence_penalty,
            min_tokens=body.min_tokens,
            grammar=grammar,
            grammar_prefix=begun,
        ),
        is_seeded=body.seed is not None,
        num_logprobs=body.num_logprobs,
        stop_tokens=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
        speculation=body.speculation,
        recording="traffic" if body.learn and body.store is None else "none",
        counts_drafts=body.return_metrics,
    )


def _token_limit(body: Body, prompt_length: int, max_model_len: int, usual: int | None) -> int:
    is_chat, room = isinstance(body, ChatBody), max_model_len - prompt_length
    needed = 1 if body.max_tokens is None else body.max_tokens
    if room < needed:
        raise ApiError(
            400,
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"at least {prompt_length} and the completion needs {needed}.",
            param="messages" if is_chat else "prompt",
            code="context_length_exceeded",
        )
    if body.max_tokens is not None:
        return body.max_tokens
    usual = usual or (room if is_chat else DEFAULT_COMPLETION_TOKENS)
    return min(room, max(usual, body.min_tokens))


def _echo(body: Body, prompt: str | list[int], tokenizer: Tokenizer) -> Echo:
    if isinstance(prompt, str):
        special = body.add_special_tokens
        return Echo(prompt, tokenizer.find_offsets(prompt, add_special_tokens=special))
    texts = list(map(Detokenizer(tokenizer).push, prompt))
    return Echo("".join(texts), list(accumulate(map(len, texts[:-1]), initial=0)))
