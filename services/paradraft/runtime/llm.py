"""The Python API, in vLLM's shape."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, Self, TypedDict, Unpack

from pydantic_core import PydanticSerializationError, to_json
from tqdm.auto import tqdm

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import DEFAULT_MODEL, OfflineSettings
from paradraft.runtime.offline import OfflineModel
from paradraft.runtime.outputs import (
    CompletionOutput,
    RequestOutput,
    describe_choice,
    describe_request,
)
from paradraft.text.completion import ChoiceDelta
from paradraft.text.conversation import ChatPrompt
from paradraft.text.job import Job, TextPrompts
from paradraft.text.params import SamplingParams
from paradraft.text.planning import JobPlan
from paradraft.text.reasoning import Effort

Prompt = str | list[int] | Mapping[str, Any]  # the last has "prompt" or "prompt_token_ids"
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None  # one for all, or one each


class ChatOptions(TypedDict, total=False):
    """As in a request to /v1/chat/completions."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: Effort | None
    add_generation_prompt: bool
    continue_final_message: bool


class LLM:
    """A model and its drafter in this process. It gives the same tokens as `paradraft serve`."""

    def __init__(
        self, model: str = DEFAULT_MODEL, *, drafter: str | None = None, **settings: Any
    ) -> None:
        """`settings` are the flags of `paradraft chat`'s model, such as `max_model_len=4096`."""
        self._model = OfflineModel(
            OfflineSettings.read({"model": model, "drafter": drafter, **settings})
        )

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues each text. The results are in the prompts' order."""
        is_one = isinstance(prompts, str | Mapping) or _starts_with(prompts, int)
        return self._run_all(
            [prompts] if is_one else list(prompts), _as_text, sampling_params, use_tqdm
        )

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers each conversation."""
        chats = [messages] if _starts_with(messages, Mapping) else list(messages)
        if isinstance(messages, str | Mapping):
            raise UserError(
                'A chat is a list of messages, such as {"role": "user", "content": "Hi"}.'
            )
        return self._run_all(chats, lambda one: _as_chat(one, options), sampling_params, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Iterator[CompletionOutput]:
        """One text's or one conversation's answer, step by step. Leaving the loop stops it."""
        is_chat, params = _starts_with(prompt, Mapping), _checked(sampling_params)
        if options and not is_chat:
            raise UserError(f"{min(options)} is for a conversation, and this prompt is a text.")
        if params.prompt_logprobs is not None:
            raise UserError("A stream has no place for prompt_logprobs.")
        asked = _as_chat(prompt, options) if is_chat else _as_text(prompt)
        plan = self._model.plan(Job(asked, params, is_stream=True, counts_drafts=True))
        return self._stream(plan)

    def close(self) -> None:
        """Frees the model. So do `with`, and dropping the last reference."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, plan: JobPlan) -> Iterator[CompletionOutput]:
        with closing(self._model.run([(0, plan)])) as results:
            for _, news in results:
                if isinstance(news, UserError):
                    raise news
                if news:
                    yield describe_choice(plan, [news], self._model.served.tokenizer)

    def _run_all(
        self,
        prompts: list[Any],
        read: Callable[[Any], ChatPrompt | TextPrompts],
        params: Params,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        """Every prompt is checked before any runs, so that a bad one wastes no work."""
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise UserError(f"There are {len(prompts)} prompts, but {len(each)} SamplingParams.")
        plans, deltas = [], [list[ChoiceDelta]() for _ in prompts]
        for number, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                plans.append(self._model.plan(Job(read(prompt), _checked(own), counts_drafts=True)))
            except UserError as error:
                raise _in_prompt(number, error) from error
        bar = tqdm(
            desc="Generating", total=len(plans), unit="prompt", smoothing=0, disable=not use_tqdm
        )
        with bar, closing(self._model.run(enumerate(plans))) as results:
            for number, news in results:
                if isinstance(news, UserError):
                    raise _in_prompt(number, news) from news
                if news:
                    deltas[number].append(news)
                else:
                    bar.update()
        tokenizer = self._model.served.tokenizer
        return [describe_request(*pair, tokenizer) for pair in zip(plans, deltas, strict=True)]


def _checked(params: SamplingParams | None) -> SamplingParams:
    """A copy, since its fields may have been assigned to, and may be again."""
    if not isinstance(params, SamplingParams | None):
        raise UserError(f"sampling_params is a {type(params).__name__}, not a SamplingParams.")
    given = {name: getattr(params, name) for name in params.model_fields_set} if params else {}
    return SamplingParams(**given)


def _starts_with(items: object, kind: type) -> bool:
    return isinstance(items, Sequence) and bool(items) and isinstance(items[0], kind)


def _as_text(prompt: Any) -> TextPrompts:
    match prompt:
        case str(text) | {"prompt": str(text)} if isinstance(prompt, str) or len(prompt) == 1:
            if re.search("[\ud800-\udfff]", text):
                raise UserError("The text has half of a surrogate pair.")
            return TextPrompts([text])
        case {"prompt_token_ids": tokens} if len(prompt) == 1:
            return _as_text(list(tokens))
        case [*tokens] if all(isinstance(token, int) for token in tokens):
            return TextPrompts([tokens])
    raise UserError('A prompt is a text, token ids, or a dict of "prompt" or "prompt_token_ids".')


def _as_chat(messages: Any, options: ChatOptions) -> ChatPrompt:
    """Through JSON, so that it is checked exactly as a request is."""
    if unknown := options.keys() - ChatPrompt.model_fields.keys():
        raise UserError(f"'{min(unknown)}' is not supported.", param=min(unknown))
    try:
        return ChatPrompt.parse(to_json({"messages": messages, **options}))
    except PydanticSerializationError as error:
        raise UserError(f"The conversation is not JSON: {error}") from error


def _in_prompt(number: int, error: UserError) -> UserError:
    return UserError(f"Prompt {number}: {error}", param=error.param, code=error.code)
