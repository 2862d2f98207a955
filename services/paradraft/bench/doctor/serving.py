"""Checks that run Paradraft's own code, on a tiny model with random weights."""

import math
from collections.abc import Sequence

import torch

from paradraft.bench import random_models
from paradraft.bench.gpu.cases import Shape
from paradraft.bench.gpu.transfers import connect, drafter_worker
from paradraft.core.errors import UserError
from paradraft.core.generation import Output, Request, Transport
from paradraft.core.sampling import Sampling
from paradraft.core.settings.engine import Hardware
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import Backend, Span
from paradraft.kernels.hardware import open_backend
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.speculation.interface import Context, Draft, Drafter, DraftRequest
from paradraft.speculation.states import STATE_DTYPE, StateRows
from paradraft.verifier.native.engine import NativeEngine

SHAPE: Shape = random_models.QWEN3_8B | {
    "vocab_size": 3000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
PROMPT = list(range(1, 71))
MAX_ERROR = 0.05  # of the logits' norm. bf16 accounts for about a fifth of that
MAX_LOG_ERROR = 0.25  # of a probability. Another row's is off by about 1
NOISY = Sampling(temperature=50, top_p=0.99)  # so that even a random drafter is often right
NUM_TOKENS = 12


def check_kernels(device: str) -> str:
    backend = open_backend(Hardware(device=device))
    if backend.name == "torch":
        raise UserError("Only plain torch is here, which is several times slower.")
    reference = TorchBackend(backend.device, torch.float32)
    ours, expected = (_compute_logits(_make_model(one)) for one in (backend, reference))
    if not (error := float((ours - expected).norm() / expected.norm())) < MAX_ERROR:
        raise UserError(f"The logits of the {backend.name} kernels are {error:.0%} off torch's.")
    draws = NOISY.draws_from(0, len(expected))
    with backend.working():
        if backend.sample(expected, draws).tolist() != reference.sample(expected, draws).tolist():
            raise UserError(f"The {backend.name} kernels draw other tokens than torch.")
    return f"{backend.name}, whose logits are {100 * error:.1g}% off plain torch's"


def check_drafted_step(device: str) -> str:
    backend = open_backend(Hardware(device=device))
    engine = NativeEngine(
        _make_model(backend),
        eos_tokens=frozenset(),
        max_model_len=128,
        max_sequences=1,
        max_rows=128,
    )
    plain_tokens, plain_logprobs = _generate(engine, 0)
    drafter = _make_drafter(backend)
    engine.driver.install(drafter, use_lookup=False, fixed_length=random_models.NUM_DRAFTS)
    tokens, logprobs = _generate(engine, 1)
    if tokens != plain_tokens or not _are_close(logprobs, plain_logprobs):
        raise UserError("Drafts changed the text or its logprobs.")
    reference, states = (
        _make_drafter(TorchBackend(backend.device, torch.float32)),
        _make_states(backend.device),
    )
    ours, expected = (_draft(one, states).confidences for one in (drafter, reference))
    if not _are_close([*map(math.log, ours)], [*map(math.log, expected)]):
        raise UserError("The drafter's probabilities are not those of plain torch.")
    if not (num_accepted := engine.stats.accepted_by_source["model"]):
        raise UserError("No draft was accepted.")
    return f"{num_accepted} of {NUM_TOKENS} tokens were drafted, and the text is unchanged"


def check_ipc(device: str) -> str:
    return _check_way("ipc", device, device)


def check_nccl(device: str) -> str | None:
    if device == "cpu" or (count := torch.cuda.device_count()) < 2:
        return None
    return _check_way("nccl", device, f"cuda:{((torch.device(device).index or 0) + 1) % count}")


def _check_way(way: Transport, device: str, drafter_device: str) -> str:
    own = open_backend(Hardware(device=device)).device
    states = _make_states(own)
    with drafter_worker(SHAPE, drafter_device) as address:
        with connect(address, "grpc", own) as drafter:
            expected = _draft(drafter, states)
        with connect(address, way, own) as drafter:
            found = _draft(drafter, states)
    if not found.tokens or found != expected:
        raise UserError("The drafts differ from those whose states went by gRPC.")
    return f"hidden states reach a drafter on {drafter_device} intact"


def _draft(drafter: Drafter, states: torch.Tensor) -> Draft:
    """After a backlog, which has a way of its own."""
    split = len(PROMPT) - 3
    drafter.extend([Context(0, 0, StateRows.of(states[:split]), PROMPT[:split])])
    drafter.await_backlog()
    news = Context(0, split, StateRows.of(states[split:]), PROMPT[split:])
    return drafter.draft([DraftRequest(news, random_models.NUM_DRAFTS, Sampling())])[0]


def _are_close(logs: Sequence[float], expected: Sequence[float]) -> bool:
    errors = [abs(one - other) for one, other in zip(logs, expected, strict=False)]
    return len(logs) == len(expected) and all(error < MAX_LOG_ERROR for error in errors)


def _make_states(device: torch.device) -> torch.Tensor:
    num_taps = len(random_models.drafter_config(SHAPE, "dflash").tap_layers)
    return torch.randn(len(PROMPT), num_taps, SHAPE["hidden_size"]).to(device, STATE_DTYPE)


def _make_drafter(backend: Backend) -> Drafter:
    torch.manual_seed(0)
    return random_models.local_drafter(SHAPE, "dflash", backend)


def _make_model(backend: Backend) -> LanguageModel:
    torch.manual_seed(0)
    return random_models.verifier(SHAPE, backend, num_blocks=8)


def _compute_logits(model: LanguageModel) -> torch.Tensor:
    """Of a long pass and a short one, which take different kernels."""
    with model.backend.working():
        model.forward(PROMPT, [Span([2, 0, 1], 0, 0, len(PROMPT))])
        states, _ = model.forward(PROMPT[:8], [Span([2, 0, 1], len(PROMPT), len(PROMPT), 8)])
        return model.logits(states).float()


def _generate(engine: NativeEngine, number: int) -> tuple[list[int], list[float]]:
    """The noise all but decides the tokens, so only their logprobs show the model's work."""
    outputs: list[Output] = []
    request = Request(prompt=PROMPT, max_tokens=NUM_TOKENS, sampling=NOISY, num_logprobs=0)
    engine.add(number, request)
    while engine.num_unfinished:
        engine.step(outputs.extend)
    tokens = [token for output in outputs for token in output.tokens]
    return tokens, [one.chosen for output in outputs for one in output.logprobs]
