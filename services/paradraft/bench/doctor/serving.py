"""Checks that run Paradraft's own code, on a tiny model with random weights."""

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
    plain = _generate(engine, 0)
    drafter = random_models.local_drafter(SHAPE, "dspark", backend)
    engine.driver.install(drafter, use_lookup=False, fixed_length=random_models.NUM_DRAFTS)
    if _generate(engine, 1) != plain:
        raise UserError("Drafts changed the text.")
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
    num_taps = len(random_models.drafter_config(SHAPE, "dflash").tap_layers)
    states = torch.randn(len(PROMPT), num_taps, SHAPE["hidden_size"]).to(own, STATE_DTYPE)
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


def _make_model(backend: Backend) -> LanguageModel:
    torch.manual_seed(0)
    return random_models.verifier(SHAPE, backend, num_blocks=8)


def _compute_logits(model: LanguageModel) -> torch.Tensor:
    """Of a long pass and a short one, which take different kernels."""
    with model.backend.working():
        model.forward(PROMPT, [Span([2, 0, 1], 0, 0, len(PROMPT))])
        states, _ = model.forward(PROMPT[:8], [Span([2, 0, 1], len(PROMPT), len(PROMPT), 8)])
        return model.logits(states).float()


def _generate(engine: NativeEngine, number: int) -> list[int]:
    outputs: list[Output] = []
    request = Request(prompt=PROMPT, max_tokens=NUM_TOKENS, sampling=NOISY, cache_salt=str(number))
    engine.add(number, request)
    while engine.num_unfinished:
        engine.step(outputs.extend)
    return [token for output in outputs for token in output.tokens]
