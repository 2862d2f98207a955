"""The fields that every dialect's body has, beside its own."""

import json
from hashlib import sha256
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from paradraft.text.conversation import ChatPrompt
from paradraft.text.job import Job, TextPrompts
from paradraft.text.params import MAX_BIASED_TOKENS, Bias, SamplingFields, SamplingParams
from paradraft.text.reasoning import Effort
from paradraft.text.schema import IdleValues, Schema, invalid, refusing
from paradraft.text.structure import StructuredOutputsParams

TokenName = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
TokenLimit = Annotated[int, Field(ge=1)]

# What some API or server has, and would change the answer. A body that has the field honours it.
_KNOWN_ELSEWHERE: IdleValues = {
    **refusing("allowed_token_ids", "truncate_prompt_tokens", "logits_processors", "prompt_embeds"),
    **refusing("guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar"),
    **refusing("json_schema", "regex", "ebnf", "format", "output_format", "response_format"),
    **refusing("max_new_tokens", "min_new_tokens", "n_predict", "num_predict"),
    **refusing("max_completion_tokens", "max_output_tokens", "stop_sequences", "stop_regex"),
    **refusing("reasoning_effort", "think"),
    **refusing("thinking_budget", "reasoning_budget", "output_config", "audio", "moderation"),
    **refusing("system", "instructions", "input", "messages", "previous_response_id"),
    **refusing("web_search_options", "lora", "lora_path", "samplers"),
    **refusing("continue_final_message", "add_generation_prompt", "chat_template"),
    **refusing("structural_tag", "custom_logit_processor", "extra_body", "stop_words", "text"),
    **refusing("thinking_budget_tokens", "max_thinking_tokens", "repeat_last_n"),
    **{"top_n_sigma": [-1], "functions": [[]], "function_call": ["none"], "options": [{}]},
    **{name: [0] for name in ("top_a", "mirostat", "dry_multiplier", "top_logprobs")},
    **{name: [0] for name in ("xtc_probability", "dynatemp_range", "no_repeat_ngram_size")},
    **{name: [1] for name in ("best_of", "typical_p", "tfs_z", "repeat_penalty", "length_penalty")},
    **{name: [False] for name in ("use_beam_search", "echo", "logprobs", "return_token_ids")},
    **{"bad_words": [[]], "modalities": [["text"]], "verbosity": ["medium"], "suffix": [""]},
    **{"include_reasoning": [True], "vllm_xargs": [{}], "chat_template_kwargs": [{}]},
}


def _check_count(biases: Any) -> Any:
    """pydantic would first describe every bad entry."""
    if isinstance(biases, dict) and len(biases) > MAX_BIASED_TOKENS:
        raise ValueError(f"it has more than {MAX_BIASED_TOKENS} tokens")
    return biases


class Reasoning(Schema):
    """OpenAI's spelling, with OpenRouter's additions."""

    idle_values: ClassVar[IdleValues] = {"mode": ["standard"], "exclude": [False]}

    effort: Effort | None = None
    enabled: bool | None = Field(default=None, exclude=True)
    max_tokens: int | None = Field(default=None, ge=0, exclude=True)


class Thinking(Schema):
    """Anthropic's spelling."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class ModelBody(Schema):
    model: str | None = Field(None, max_length=4096)


class GenerationBody(ModelBody, SamplingFields):
    idle_values: ClassVar[IdleValues] = _KNOWN_ELSEWHERE

    logit_bias: Annotated[dict[TokenName, Bias], BeforeValidator(_check_count)] = Field({})
    return_metrics: bool = False
    stream: bool = False
    learn: bool = True
    store: bool = True
    cache_salt: str = Field("", max_length=256)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None  # only a label
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    enable_thinking: bool | None = None

    def make_job(
        self,
        prompt: ChatPrompt | TextPrompts,
        api_key: str,
        by_format: StructuredOutputsParams | None,
        **own: Any,
    ) -> Job:
        """`own` are the sampling fields that the dialect spells differently."""
        if by_format and self.structured_outputs:
            raise invalid("structured_outputs", "it cannot go with another format")
        if isinstance(prompt, ChatPrompt):
            self.add_reasoning_to(prompt)
        budgets = self.reasoning.max_tokens, self.thinking.budget_tokens if self.thinking else None
        own["thinking_token_budget"] = lowest(self.thinking_token_budget, *budgets)
        given = self.model_fields_set & SamplingFields.model_fields.keys()
        fields: dict[str, Any] = {name: getattr(self, name) for name in given} | {
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "structured_outputs": by_format or self.structured_outputs,
            **{name: value for name, value in own.items() if value is not None},
        }
        # A cache hit shows that someone has sent that text before, so only one party may share it.
        party = self.cache_salt or [self.user or "", self.safety_identifier or ""]
        return Job(
            prompt,
            SamplingParams.model_construct(**fields),
            is_stream=self.stream,
            cache_owner=sha256(json.dumps([api_key, party]).encode()).hexdigest(),
            party="salt" if self.cache_salt else "user" if self.user else None,
            may_record=self.learn and self.store,
            counts_drafts=self.return_metrics,
        )

    def add_reasoning_to(self, prompt: ChatPrompt) -> None:
        """Every dialect takes every spelling."""
        by_type = self.thinking.type != "disabled" if self.thinking else None
        switches = {by_type, self.reasoning.enabled, self.enable_thinking}
        prompt.reasoning_effort = prompt.reasoning_effort or self.reasoning.effort
        if False in switches:
            prompt.reasoning_effort = "none"
        elif True in switches:
            prompt.chat_template_kwargs = {"enable_thinking": True} | prompt.chat_template_kwargs


class OneAnswerBody(GenerationBody):
    """Of a dialect that has no place for several choices, or for a prompt's logprobs."""

    n: Literal[1] = 1
    prompt_logprobs: None = None
    chat_template_kwargs: dict[str, Any] = Field({})


def lowest(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
