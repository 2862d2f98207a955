"""`paradraft train`: answer, optimise, save, evaluate."""

import logging
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from paradraft.drafter.checkpoint import write_checkpoint
from paradraft.drafter.local import LocalDrafter
from paradraft.errors import UserError
from paradraft.gateway.tokenizer import Tokenizer
from paradraft.model_files import find_model
from paradraft.nn.hardware import Hardware, open_backend
from paradraft.prompt_files import read_prompts
from paradraft.training.answer_store import Answer, AnswerStore, Manifest
from paradraft.training.answering import answer_questions
from paradraft.training.batches import endless_batches, possible_anchors
from paradraft.training.design import choose_taps, design_drafter
from paradraft.training.evaluation import acceptance_by_position
from paradraft.training.head_start import attend_to_recent_context
from paradraft.training.loop import Budget, fastest_dtype, optimize
from paradraft.training.questions import Prompt, plan_questions
from paradraft.verifier.native.engine import Engine
from paradraft.verifier.native.loading import EngineSettings, load_engine

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    model: str
    prompt_files: list[Path]
    out: Path
    data_dir: Path
    budget: Budget
    max_prompts: int | None  # from each file
    max_tokens: int
    hardware: Hardware


def train(job: TrainingJob) -> list[float]:
    """Returns the saved drafter's acceptance by position, on held-out prompts."""
    if (job.out / "model.safetensors").exists() or (job.out / "config.json").exists():
        raise UserError(f"{job.out} already holds a model. Choose another --out.")
    job.out.mkdir(parents=True, exist_ok=True)  # fails now rather than after the training
    answers, held_out = _collect_answers(job)
    _fit_and_save(job, answers)
    engine = _load_verifier(job)
    drafter = LocalDrafter(str(job.out), job.model, engine.model.backend)
    return acceptance_by_position(engine, drafter, held_out, job.max_tokens)


def _collect_answers(job: TrainingJob) -> tuple[list[Answer], list[Prompt]]:
    chats = [chat for path in job.prompt_files for chat in read_prompts(path, job.max_prompts)]
    tokenizer, engine = Tokenizer(find_model(job.model)), _load_verifier(job)
    prompts = [tuple(tokenizer.encode_chat(chat)) for chat in chats]
    fitting = [p for p in prompts if 0 < len(p) <= engine.max_model_len - job.max_tokens]
    if num_left_out := len(prompts) - len(fitting):
        log.warning("Leaving out %d prompts with no room for --max-tokens.", num_left_out)
    questions, held_out = plan_questions(fitting)

    num_layers = engine.model.config.num_layers
    taps = (*choose_taps(num_layers), num_layers)
    store = AnswerStore(job.data_dir, Manifest(engine.model.fingerprint, [*taps], job.max_tokens))
    answers = answer_questions(engine, questions, store, taps, job.max_tokens)
    num_generated = sum(len(answer.tokens) - answer.num_prompt_tokens for answer in answers)
    log.info("%d answers hold %d generated tokens.", len(answers), num_generated)
    if usable := [answer for answer in answers if possible_anchors(answer)]:
        return usable, held_out
    raise UserError("Every answer ended at its first token, which leaves nothing to learn.")


def _fit_and_save(job: TrainingJob, answers: list[Answer]) -> None:
    torch.set_num_threads(job.hardware.num_threads)
    torch.manual_seed(0)
    device = torch.device(job.hardware.device)
    folder = find_model(job.model, weights=True)
    config, network = design_drafter(job.model, folder, answers, device, fastest_dtype(device))
    batches = endless_batches(answers, network.config.block_size, device)
    attend_to_recent_context(network, list(islice(batches, 4)))
    optimize(network, batches, job.budget)
    write_checkpoint(job.out, config, network.standard_tensors())


def _load_verifier(job: TrainingJob) -> Engine:
    return load_engine(job.model, EngineSettings(), open_backend(job.hardware))
