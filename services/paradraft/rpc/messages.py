"""Requests, their sampling settings and their outputs, to and from their messages."""

from typing import Any

from google.protobuf.message import Message

from paradraft.core.generation import (
    FinishReason,
    LogitRules,
    Logprobs,
    Outline,
    Output,
    Recording,
    Request,
)
from paradraft.core.sampling import Sampling
from paradraft.rpc import sampling_pb2, verifier_pb2

FINISH_CODES: dict[FinishReason | None, verifier_pb2.FinishReason.ValueType] = {
    None: verifier_pb2.FINISH_REASON_UNSPECIFIED,
    "stop": verifier_pb2.FINISH_REASON_STOP,
    "length": verifier_pb2.FINISH_REASON_LENGTH,
}
FINISH_REASONS = {code: reason for reason, code in FINISH_CODES.items()}
RECORDING_CODES: dict[Recording, verifier_pb2.Recording.ValueType] = {
    "traffic": verifier_pb2.RECORDING_UNSPECIFIED,
    "none": verifier_pb2.RECORDING_NONE,
    "general": verifier_pb2.RECORDING_GENERAL,
}
RECORDINGS = {code: recording for recording, code in RECORDING_CODES.items()}


def encode_sampling(sampling: Sampling) -> sampling_pb2.Sampling:
    return sampling_pb2.Sampling(**vars(sampling))


def decode_sampling(message: sampling_pb2.Sampling) -> Sampling:
    cut_offs = message.temperature, message.top_p, message.top_k
    return Sampling(*cut_offs, message.seed, message.choice, message.min_p, message.follows_vllm)


def encode_request(request: Request) -> verifier_pb2.GenerateRequest:
    return verifier_pb2.GenerateRequest(
        prompt=request.prompt,
        generated=request.generated,
        max_tokens=request.max_tokens,
        sampling=encode_sampling(request.sampling),
        ignore_eos=request.ignore_eos,
        disable_speculation=not request.speculation,
        recording=RECORDING_CODES[request.recording],
        counts_drafts=request.counts_drafts,
        cache_salt=request.cache_salt,
        party=request.party,
        priority=request.priority,
        choice_group=request.choice_group,
        prediction=request.prediction,
        call_outlines=map(_encode_outline, request.call_outlines),
        is_unseeded=not request.is_seeded,
        num_logprobs=request.num_logprobs,
        num_prompt_logprobs=request.num_prompt_logprobs,
        stop_tokens=request.stop_tokens,
        rules=verifier_pb2.Rules(**vars(request.rules)),
    )


def decode_request(message: verifier_pb2.GenerateRequest) -> Request:
    return Request(
        prompt=list(message.prompt),
        generated=list(message.generated),
        max_tokens=message.max_tokens,
        sampling=decode_sampling(message.sampling),
        ignore_eos=message.ignore_eos,
        speculation=not message.disable_speculation,
        recording=RECORDINGS.get(message.recording, "none"),
        counts_drafts=message.counts_drafts,
        cache_salt=message.cache_salt,
        party=message.party,
        priority=message.priority,
        choice_group=message.choice_group,
        prediction=list(message.prediction),
        call_outlines=[[list(p.tokens) for p in one.phrases] for one in message.call_outlines],
        is_seeded=not message.is_unseeded,
        num_logprobs=_optional(message, "num_logprobs"),
        num_prompt_logprobs=_optional(message, "num_prompt_logprobs"),
        stop_tokens=list(message.stop_tokens),
        rules=_decode_rules(message.rules),
    )


def encode_output(output: Output) -> verifier_pb2.GenerateResponse:
    return verifier_pb2.GenerateResponse(
        tokens=output.tokens,
        finish_reason=FINISH_CODES[output.finish_reason],
        logprobs=map(_encode_logprobs, output.logprobs),
        prompt_logprobs=map(_encode_logprobs, output.prompt_logprobs),
        num_cached_tokens=output.num_cached_tokens,
        num_draft_tokens=output.num_draft_tokens,
    )


def decode_output(message: verifier_pb2.GenerateResponse) -> Output:
    return Output(
        0,  # a call has only one sequence
        list(message.tokens),
        FINISH_REASONS[message.finish_reason],
        list(map(_decode_logprobs, message.logprobs)),
        list(map(_decode_logprobs, message.prompt_logprobs)),
        message.num_cached_tokens,
        message.num_draft_tokens,
    )


def _decode_rules(message: verifier_pb2.Rules) -> LogitRules:
    return LogitRules(
        logit_bias=dict(message.logit_bias),
        repetition_penalty=_optional(message, "repetition_penalty", 1.0),
        frequency_penalty=message.frequency_penalty,
        presence_penalty=message.presence_penalty,
        min_tokens=message.min_tokens,
        grammar=message.grammar,
        grammar_prefix=message.grammar_prefix,
    )


def _encode_outline(outline: Outline) -> verifier_pb2.Outline:
    return verifier_pb2.Outline(phrases=[verifier_pb2.Outline.Phrase(tokens=p) for p in outline])


def _encode_logprobs(logprobs: Logprobs) -> verifier_pb2.Logprobs:
    chosen, top, rank = logprobs
    tokens, values = [token for token, _ in top], [value for _, value in top]
    return verifier_pb2.Logprobs(chosen=chosen, top_tokens=tokens, top_logprobs=values, rank=rank)


def _decode_logprobs(message: verifier_pb2.Logprobs) -> Logprobs:
    top = zip(message.top_tokens, message.top_logprobs, strict=True)
    return Logprobs(message.chosen, list(top), message.rank)


def _optional(message: Message, name: str, default: Any = None) -> Any:
    return getattr(message, name) if message.HasField(name) else default
