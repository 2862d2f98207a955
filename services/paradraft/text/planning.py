"""From a job to what the verifier must generate, and how to read that."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from paradraft.core.errors import UserError
from paradraft.core.generation import MAX_OPTIONAL_PROPERTIES, LogitRules, Logprobs, Request
from paradraft.core.sampling import Sampling
from paradraft.text.call_drafts import outline_calls, predict_quotes
from paradraft.text.conversation import ChatPrompt
from paradraft.text.expectation import Answer, expect_chat
from paradraft.text.grammars.answer import write_grammar
from paradraft.text.job import Job
from paradraft.text.message_parser import OutputFormat
from paradraft.text.params import DrawFields, SamplingParams
from paradraft.text.reasoning import Budget
from paradraft.text.schema import invalid
from paradraft.text.served_model import ServedModel
from paradraft.text.text_stream import Detokenizer
from paradraft.text.tokenizer import Tokenizer

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions; a chat may fill the context
MAX_HELD_LOGPROBS = 2**22  # of prompts and of replies that do not stream, with their alternatives


class Limits(NamedTuple):
    vocab_size: int
    max_model_len: int
    max_optional_properties: int = MAX_OPTIONAL_PROPERTIES["native"]


class Echo(NamedTuple):
    text: str = ""
    offsets: Sequence[int] = ()  # of each token


@dataclass
class Prompt:
    request: Request  # of its first choice, which fills in the last two fields
    echo: Echo
    num_cached_tokens: int = 0
    logprobs: list[Logprobs] = field(default_factory=list)

    def request_for(self, choice: int) -> Request:
        if not choice:
            return self.request
        sampling = replace(self.request.sampling, choice=choice)
        return replace(self.request, sampling=sampling, num_prompt_logprobs=None)


class JobPlan(NamedTuple):
    job: Job
    prompts: list[Prompt]
    expected: OutputFormat
    begins_text: bool = False  # otherwise its text goes on from the prompt's, or from a grammar
    budget: Budget | None = None

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.job.params.n

    def prompt_of(self, index: int) -> Prompt:
        return self.prompts[index // self.job.params.n]


def plan_job(job: Job, model: ServedModel, limits: Limits) -> JobPlan:
    """Refuses all that can be refused without the verifier. It may take a while."""
    params, tokenizer = job.params, model.tokenizer
    if isinstance(job.prompt, ChatPrompt):
        prompt, answer = expect_chat(job.prompt, params, model)
    elif params.thinking_token_budget is None:
        prompt, answer = job.prompt, Answer()
    else:
        raise invalid("thinking_token_budget", "only a chat has reasoning")
    grammar, budget = _write_rules(answer, params, tokenizer, limits)
    counts = [params.prompt_logprobs, params.logprobs if prompt.echo else None]
    num_prompt_logprobs = max((count for count in counts if count is not None), default=None)
    outlines = outline_calls(answer.expected, tokenizer) if params.speculation else []
    prediction = _predict(job, answer, tokenizer, limits.max_model_len)
    prompts, special = [], prompt.add_special_tokens
    for given in prompt.texts:
        tokens = given
        if isinstance(tokens, str):
            tokens = tokenizer.encode(tokens, limits.max_model_len, add_special_tokens=special)
        request = replace(
            _make_request(job, tokens, grammar, answer.begun, model, limits.max_model_len),
            num_prompt_logprobs=num_prompt_logprobs,
            prediction=prediction,
            call_outlines=outlines,
        )
        request.check(limits.vocab_size, limits.max_model_len)
        prompts.append(Prompt(request, _echo(given, special, tokenizer) if prompt.echo else Echo()))
    num_held = params.n * sum(_count_held_logprobs(one.request, job) for one in prompts)
    if num_held > MAX_HELD_LOGPROBS:
        raise UserError(f"A reply has at most {MAX_HELD_LOGPROBS} logprobs. Ask for fewer.")
    opens_turn = isinstance(job.prompt, ChatPrompt) and not job.prompt.continue_final_message
    begins_text = opens_turn and not params.structured_outputs
    return JobPlan(job, prompts, answer.expected, begins_text, budget)


def _write_rules(
    answer: Answer, params: SamplingParams, tokenizer: Tokenizer, limits: Limits
) -> tuple[str, Budget | None]:
    expected = answer.expected
    grammar_for = partial(
        write_grammar,
        params.structured_outputs,
        functions=answer.functions,
        tags=tokenizer.find_tags(expected.markup),
        max_width=limits.max_optional_properties,
        is_begun=bool(answer.begun),
    )
    if answer.most_reasoning is None or expected == expected.after_reasoning:
        return grammar_for(expected), None
    ending = tokenizer.encode(expected.layout.forced_end, add_special_tokens=False)
    rest = grammar_for(expected.after_reasoning)
    return grammar_for(expected), Budget(answer.most_reasoning, ending, rest)


def _predict(job: Job, answer: Answer, tokenizer: Tokenizer, limit: int) -> list[int]:
    if job.params.prediction:
        return tokenizer.encode(job.params.prediction.text, limit, add_special_tokens=False)
    if not (isinstance(job.prompt, ChatPrompt) and job.params.speculation):
        return []
    quotes = predict_quotes(job.prompt, answer.expected)
    return tokenizer.encode(quotes, add_special_tokens=False)[-limit:]


def _count_held_logprobs(request: Request, job: Job) -> int:
    lengths = len(request.prompt), 0 if job.is_stream else request.max_tokens
    pairs = zip(lengths, (request.num_prompt_logprobs, request.num_logprobs), strict=True)
    return sum(length * (1 + num_top) for length, num_top in pairs if num_top is not None)


def _make_request(
    job: Job, tokens: list[int], grammar: str, begun: str, model: ServedModel, max_model_len: int
) -> Request:
    params = job.params
    given = params.model_fields_set & DrawFields.model_fields.keys()
    chosen = model.defaults.model_copy(update={name: getattr(params, name) for name in given})
    return Request(
        prompt=tokens,
        max_tokens=_token_limit(job, len(tokens), max_model_len, chosen.max_new_tokens),
        sampling=Sampling(
            chosen.temperature,
            chosen.top_p,
            max(chosen.top_k, 0),
            seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
            min_p=chosen.min_p,
        ),
        rules=LogitRules(
            logit_bias=params.logit_bias,
            repetition_penalty=chosen.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            min_tokens=params.min_tokens,
            grammar=grammar,
            grammar_prefix=begun,
        ),
        is_seeded=params.seed is not None,
        num_logprobs=params.logprobs,
        stop_tokens=params.stop_token_ids,
        ignore_eos=params.ignore_eos,
        speculation=params.speculation,
        recording="traffic" if job.may_record else "none",
        counts_drafts=job.counts_drafts,
        cache_salt=job.cache_owner,
        party=_name_party(job, model),
        priority=params.priority,
        choice_group=secrets.token_hex(16) if params.n > 1 else "",
    )


def _name_party(job: Job, model: ServedModel) -> str:
    """A salt keeps its requests apart even where all are one party's."""
    if model.has_one_party and job.party != "salt":
        return "everyone"
    return job.cache_owner if job.party else ""


def _token_limit(job: Job, prompt_length: int, max_model_len: int, usual: int | None) -> int:
    params = job.params
    is_chat, room = isinstance(job.prompt, ChatPrompt), max_model_len - prompt_length
    needed = 0 if params.max_tokens == 0 else max(1, params.min_tokens)
    if room < needed:
        raise UserError(
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"at least {prompt_length} and the completion needs {needed}.",
            param="messages" if is_chat else "prompt",
            code="context_length_exceeded",
        )
    if params.max_tokens is not None:
        return min(room, params.max_tokens)  # agents ask for more than most contexts hold
    usual = usual or (room if is_chat else DEFAULT_COMPLETION_TOKENS)
    return min(room, max(usual, params.min_tokens))


def _echo(prompt: str | list[int], special: bool, tokenizer: Tokenizer) -> Echo:
    if isinstance(prompt, str):
        return Echo(prompt, tokenizer.find_offsets(prompt, add_special_tokens=special))
    texts = list(map(Detokenizer(tokenizer).push, prompt))
    return Echo("".join(texts), list(accumulate(map(len, texts[:-1]), initial=0)))
