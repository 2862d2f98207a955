"""`paradraft train`: answer, optimise, save, evaluate."""

import logging
from array import array
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from hashlib import sha256
from typing import Any, NamedTuple

import torch

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import VllmSettings
from paradraft.drafter import checkpoint
from paradraft.drafter.algorithms.dspark import HEAD_SHARE
from paradraft.drafter.checkpoint import Checkpoint
from paradraft.drafter.config import Calibration, DrafterConfig
from paradraft.drafter.design import Shape, design_config
from paradraft.text.prompt_files import Chat
from paradraft.training import saved_run, version_1
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.calibration import Fit, fit_confidences
from paradraft.training.data.answer_store import AnswerStore, Manifest
from paradraft.training.data.batches import Batches, possible_anchors
from paradraft.training.data.questions import Prompt, Question, encode_chats, plan_questions
from paradraft.training.data.shard import Answer
from paradraft.training.data.states import StateSource
from paradraft.training.design import build_network, tensors_to_store
from paradraft.training.estimate import describe_cost
from paradraft.training.head_start import give_head_start
from paradraft.training.loop import Budget, optimize
from paradraft.training.ranks import Ranks, count_ranks, is_first_rank, join_ranks
from paradraft.training.saved_run import SavedRun
from paradraft.training.settings import TrainSettings
from paradraft.training.verifiers import NativeVerifier, Verifier
from paradraft.training.vllm_verifier import VllmVerifier

log = logging.getLogger(__name__)


class Report(NamedTuple):
    """Of the saved drafter, on held-out prompts."""

    acceptance_by_position: list[float]
    greedy_calibration: Fit | None
    held_out: list[Chat]
    num_prompts: int
    max_model_len: int


def train(job: TrainSettings) -> Report | None:
    """Only the first rank reports."""
    if job.engine == "vllm" and count_ranks() > 1:
        raise UserError("--engine vllm starts its own processes, and cannot run under torchrun.")
    chats = encode_chats(job.prompts, job.max_prompts, job.source, job.prompt_column)
    design = _choose_design(job)  # so that a bad one is refused before --out is touched
    with checkpoint.claiming(job.out) if is_first_rank() else nullcontext():
        if not (job.out / saved_run.FILE_NAME).exists():
            checkpoint.refuse_to_overwrite(job.out)
        return _train(job, chats, design)


def _train(
    job: TrainSettings, chats: list[tuple[Prompt, Chat]], design: DrafterConfig | Checkpoint
) -> Report | None:
    prompts = [prompt for prompt, _ in chats]
    run = SavedRun(job.out, _identity(job, prompts))
    if run.began_from_first_bundled:
        design = version_1.outline_bundled(job.source)
    if isinstance(design, Checkpoint):
        run.require({"drafter at --init": _digest_frozen(design)})
    else:
        design = run.keep_design(job.shape, job.source.dimensions)

    with join_ranks(job.device) as ranks:
        share_of_cores = max(1, job.num_threads // ranks.count_on_this_node)
        job = replace(job, threads=job.threads or share_of_cores)
        verifier = _open_verifier(job, prompts)
        questions, held_out = plan_questions(prompts, verifier.max_model_len - job.max_tokens)
        network = _fit(job, design, verifier, questions, run, ranks)
    if not ranks.is_first:
        return None
    scores = _save_and_evaluate(job, design, network, verifier, held_out)
    run.delete()
    unseen = list(map(dict(chats).__getitem__, held_out))
    return Report(*scores, unseen, len(questions), verifier.max_model_len)


def _choose_design(job: TrainSettings) -> DrafterConfig | Checkpoint:
    if job.init is None:
        return design_config(Shape(**job.shape), job.source.dimensions)
    start = checkpoint.read_checkpoint(job.init, job.source)
    start.config.require_trainable()
    for name, value in job.shape.items():
        if (name, value) != ("algorithm", start.config.algorithm):
            raise UserError(
                f"--{name.replace('_', '-')} {value} cannot go with --init: the drafter keeps the "
                f"shape of {job.init}, whose algorithm is {start.config.algorithm}."
            )
    return start


def _identity(job: TrainSettings, prompts: list[Prompt]) -> dict[str, Any]:
    """What a resumed run must share with the killed one. Its budget and hardware may differ."""
    return {
        "model": job.model,
        "prompts": _digest(prompts),
        "--max-tokens": job.max_tokens,
        "--init": job.init,
    }


def _digest(texts: Iterable[Sequence[int]]) -> str:
    digest = sha256()
    for tokens in texts:
        digest.update(array("i", (len(tokens), *tokens)))
    return digest.hexdigest()


def _digest_frozen(start: Checkpoint) -> str:
    """Of all that a resumed run takes from it again, and not from the saved state."""
    digest = sha256(str(start.config.tap_layers).encode())
    frozen = (start.tensors[name] for name in (checkpoint.EMBEDDING, checkpoint.HEAD))
    for tensor in (start.token_ids, *frozen):
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _open_verifier(job: TrainSettings, prompts: list[Prompt]) -> Verifier:
    if job.engine != "vllm":
        return NativeVerifier(job.source, job, job.quantization, quantize=job.quantize_answers)
    return VllmVerifier(
        job.source, job.narrow(VllmSettings), job, max(map(len, prompts)) + job.max_tokens
    )


def _fit(
    job: TrainSettings,
    design: DrafterConfig | Checkpoint,
    verifier: Verifier,
    questions: list[Question],
    run: SavedRun,
    ranks: Ranks,
) -> TrainableNetwork:
    config = design.config if isinstance(design, Checkpoint) else design
    answers, states = _collect_answers(job, config, verifier, questions, ranks)
    run.require({"answers": _digest(answer.tokens.tolist() for answer in answers)})

    torch.set_num_threads(job.num_threads)
    torch.manual_seed(0)
    network = build_network(design, job.source, answers, states.read, ranks.device, run.loudness)
    run.loudness = network.frozen.loudness
    batches = Batches(answers, states.read, network.config, ranks.device)
    if job.init is None and not run.progress.steps:
        give_head_start(network, batches.__getitem__)
    budget = Budget(job.steps, "steps") if job.steps else Budget(job.minutes, "minutes")
    optimize(network, batches, budget, run, ranks, is_new=job.init is None)
    return network


def _collect_answers(
    job: TrainSettings,
    config: DrafterConfig,
    verifier: Verifier,
    questions: list[Question],
    ranks: Ranks,
) -> tuple[list[Answer], StateSource]:
    outline = job.source.dimensions
    taps = sorted({*config.tap_layers, outline.num_layers})  # the last layer teaches
    fingerprint = job.source.fingerprint
    manifest = Manifest(fingerprint.embedding, job.max_tokens, fingerprint.layers)
    store = AnswerStore(job.answers_folder, manifest, taps, job.max_disk)
    own_questions = questions[ranks.index :: ranks.count]
    states = StateSource(store, verifier, outline.hidden_size)
    missing = [one for one in own_questions if one.key not in store.answers]
    log.info(describe_cost(job, missing, len(taps), verifier.time_token()))
    try:
        if missing:
            verifier.answer(missing, store, job.max_tokens)
            store.flush()
        states.store_missing([store.answers[question.key] for question in own_questions])
    finally:
        store.flush()
        verifier.make_way()
    ranks.wait_for_all()
    store.refresh()

    if any(question.key not in store.answers for question in questions):
        raise UserError(
            f"Answers are missing from {job.answers_folder}. Every rank must see that folder."
        )
    answers = [store.answers[question.key] for question in questions]
    num_generated = sum(len(answer.tokens) - answer.num_prompt_tokens for answer in answers)
    log.info("%d answers hold %d generated tokens.", len(answers), num_generated)
    if num_unstored := sum(not store.has_states(answer) for answer in answers):
        effect = "Recomputing them slows training" if verifier.stays_loaded else "They are left out"
        log.warning("The states of %d answers exceed --max-disk. %s.", num_unstored, effect)
    if not (verifier.stays_loaded or (answers := list(filter(store.has_states, answers)))):
        raise UserError(
            "--max-disk has room for no answer's states, and vLLM cannot recompute them."
        )
    if usable := [answer for answer in answers if possible_anchors(answer)]:
        return usable, states
    raise UserError("Every answer ended at its first token, which leaves nothing to learn.")


def _save_and_evaluate(
    job: TrainSettings,
    design: DrafterConfig | Checkpoint,
    network: TrainableNetwork,
    verifier: Verifier,
    held_out: list[Prompt],
) -> tuple[list[float], Fit | None]:
    tensors = tensors_to_store(network, design)
    config, token_ids = network.config, network.frozen.token_ids
    checkpoint.write_checkpoint(job.out, config, tensors, token_ids)

    temperatures = [0, 1] if config.enable_confidence_head else [0]
    greedy, *others = verifier.evaluate(str(job.out), held_out, job.max_tokens, temperatures)
    num_drafts, greedy_fit = len(greedy.acceptance_by_position), None
    for sampled in others:
        greedy_fit = fit_confidences(greedy.rounds_by_prompt, num_drafts)
        sampled_fit = fit_confidences(sampled.rounds_by_prompt, num_drafts)
        if greedy_fit and sampled_fit:
            calibration = Calibration(greedy_fit.by_position, sampled_fit.by_position, HEAD_SHARE)
            checkpoint.write_checkpoint(
                job.out, replace(config, calibration=calibration), tensors, token_ids
            )
        else:
            log.warning("The held-out prompts gave too few rounds to calibrate the confidences.")
            greedy_fit = None
    return greedy.acceptance_by_position, greedy_fit
