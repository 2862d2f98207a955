"""Our requests in vLLM's terms, and its logprobs in ours."""

import json
import struct
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from paradraft.core.errors import UserError
from paradraft.core.generation import Logprobs, Request
from paradraft.verifier.grammar import NO_FORCING
from paradraft.verifier.vllm.options import (
    CACHE_SALT,
    CALL_OUTLINES,
    COUNT_DRAFTS_AS,
    PARTY,
    PREDICTION,
    RECORDING,
    SPECULATION,
)

MIN_TOP_P = 1e-9
MAX_GRAMMAR_PARTS = 1000  # a longer chain of them could overflow the stack of vLLM's compiler


def check_request(request: Request, max_model_len: int) -> None:
    """For what only the native engine can do."""
    rules = request.rules
    if request.generated and (rules.frequency_penalty or rules.presence_penalty or rules.grammar):
        raise UserError("vLLM cannot resume a grammar, or a frequency or presence penalty.")
    if rules.grammar_prefix:
        raise UserError("vLLM cannot continue a message under a format. Send it without one.")
    if len(request.prompt) == max_model_len:
        raise UserError("vLLM needs room for one token after the prompt.")
    if rules.grammar.count("$ref") + rules.grammar.count("\\n") > MAX_GRAMMAR_PARTS:
        raise UserError(f"On vLLM a grammar has at most {MAX_GRAMMAR_PARTS} lines and references.")


def as_prompt(request: Request) -> dict[str, Any]:
    salt = blake2b(request.cache_salt.encode()).hexdigest()[:32]  # vLLM takes only some characters
    return {"prompt_token_ids": [*request.prompt, *request.generated], "cache_salt": salt}


def as_params(request: Request, sequence_id: int, eos_tokens: frozenset[int]) -> SamplingParams:
    sampling, rules = request.sampling, request.rules
    seed = blake2b(struct.pack("<2Q", sampling.seed, sampling.choice), digest_size=7).digest()
    return SamplingParams(
        max_tokens=max(1, request.max_tokens - len(request.generated)),
        temperature=0 if sampling.is_greedy else sampling.temperature,
        top_p=max(sampling.top_p, MIN_TOP_P),
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=int.from_bytes(seed) if request.is_seeded else None,
        logit_bias=dict(rules.logit_bias) or None,
        repetition_penalty=rules.repetition_penalty,
        frequency_penalty=rules.frequency_penalty,
        presence_penalty=rules.presence_penalty,
        min_tokens=max(0, rules.min_tokens - len(request.generated)),
        structured_outputs=_as_structure(rules.grammar) if rules.grammar else None,
        ignore_eos=request.ignore_eos,
        stop_token_ids=[*request.stop_tokens, *(() if request.ignore_eos else eos_tokens)],
        logprobs=request.num_logprobs,
        prompt_logprobs=request.num_prompt_logprobs,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args={
            SPECULATION: request.speculation,
            RECORDING: request.recording,
            PREDICTION: list(request.prediction),
            CALL_OUTLINES: request.call_outlines,
            PARTY: request.party if request.speculation else "",
            CACHE_SALT: request.cache_salt,
            COUNT_DRAFTS_AS: sequence_id if request.counts_drafts else None,
        },
    )


def read_logprobs(
    positions: Sequence[Mapping[int, Any]] | None, tokens: Sequence[int], num_top: int | None
) -> list[Logprobs]:
    """vLLM lists the chosen token among the alternatives, however unlikely it was."""
    scored = []
    for found, token in zip(positions or (), tokens, strict=False):
        ranked = sorted(found, key=lambda one: found[one].rank)[:num_top]
        top = [(one, found[one].logprob) for one in ranked]
        scored.append(Logprobs(found[token].logprob, top, found[token].rank))
    return scored


def _as_structure(definition: str) -> StructuredOutputsParams:
    """vLLM takes one Lark text, and makes no use of forced tokens."""
    main, *others = json.loads(definition)["grammars"]
    lark = main["lark_grammar"]
    for other in others:
        before, _, after = lark.rpartition(f"@{other['name']}")
        lark = f"{before}%lark {{\n{other['lark_grammar']}\n}}{after}"
    return StructuredOutputsParams(grammar=lark + NO_FORCING)
