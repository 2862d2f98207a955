"""Requests, their sampling settings and their outputs, to and from their messages."""

from paradraft.generation import FinishReason, Logprobs, Output, Request
from paradraft.rpc import sampling_pb2, verifier_pb2
from paradraft.sampling import Sampling

FINISH_CODES: dict[FinishReason | None, verifier_pb2.FinishReason.ValueType] = {
    None: verifier_pb2.FINISH_REASON_UNSPECIFIED,
    "stop": verifier_pb2.FINISH_REASON_STOP,
    "length": verifier_pb2.FINISH_REASON_LENGTH,
}
FINISH_REASONS = {code: reason for reason, code in FINISH_CODES.items()}


def encode_sampling(sampling: Sampling) -> sampling_pb2.Sampling:
    return sampling_pb2.Sampling(**vars(sampling))


def decode_sampling(message: sampling_pb2.Sampling) -> Sampling:
    return Sampling(message.temperature, message.top_p, message.top_k, message.seed, message.choice)


def encode_request(request: Request) -> verifier_pb2.GenerateRequest:
    return verifier_pb2.GenerateRequest(
        prompt=request.prompt,
        generated=request.generated,
        max_tokens=request.max_tokens,
        sampling=encode_sampling(request.sampling),
        ignore_eos=request.ignore_eos,
        disable_speculation=not request.speculation,
        cache_salt=request.cache_salt,
        is_unseeded=not request.is_seeded,
        num_logprobs=request.num_logprobs,
    )


def decode_request(message: verifier_pb2.GenerateRequest) -> Request:
    return Request(
        prompt=list(message.prompt),
        generated=list(message.generated),
        max_tokens=message.max_tokens,
        sampling=decode_sampling(message.sampling),
        ignore_eos=message.ignore_eos,
        speculation=not message.disable_speculation,
        cache_salt=message.cache_salt,
        is_seeded=not message.is_unseeded,
        num_logprobs=message.num_logprobs if message.HasField("num_logprobs") else None,
    )


def encode_output(output: Output) -> verifier_pb2.GenerateResponse:
    code = FINISH_CODES[output.finish_reason]
    message = verifier_pb2.GenerateResponse(tokens=output.tokens, finish_reason=code)
    for chosen, top in output.logprobs:
        tokens, values = [token for token, _ in top], [value for _, value in top]
        message.logprobs.add(chosen=chosen, top_tokens=tokens, top_logprobs=values)
    return message


def decode_logprobs(message: verifier_pb2.Logprobs) -> Logprobs:
    top = zip(message.top_tokens, message.top_logprobs, strict=True)
    return Logprobs(message.chosen, list(top))
