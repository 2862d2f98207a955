"""Trains one candidate, and scores it against the current drafter."""

from dataclasses import replace
from typing import NamedTuple, cast

import torch

from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from paradraft.drafter.config import Algorithm, DrafterConfig
from paradraft.drafter.design import Shape, design_config
from paradraft.drafter.local import LocalDrafter
from paradraft.kernels.hardware import open_backend
from paradraft.learning.folder import Folder
from paradraft.learning.ledger import Evidence
from paradraft.learning.records import Record
from paradraft.models import open_model
from paradraft.models.source import ModelSource
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.data.batches import Batch
from paradraft.training.design import build_network, tensors_to_store
from paradraft.training.head_start import give_head_start
from paradraft.training.loop import Loop
from paradraft.training.online.attempt import Attempt, Outcome
from paradraft.training.online.curriculum import Curriculum
from paradraft.training.online.scoring import Replay, is_clearly_better, replay, summarize
from paradraft.training.online.selection import MIN_HELD_OUT, count_tokens, select
from paradraft.training.online.vocabulary import adapt_vocabulary
from paradraft.training.ranks import Ranks
from paradraft.training.saved_run import Progress

MIN_STEPS, MAX_STEPS = 40, 400


class Pace(NamedTuple):
    tokens_per_step: int  # of one pass over the requests
    rate_share: float  # of a new drafter's learning rate


FROM_NOTHING = Pace(tokens_per_step=130, rate_share=1)
ADAPTING = Pace(tokens_per_step=400, rate_share=0.5)  # a higher rate forgets, and gains no more


def make_candidate(attempt: Attempt) -> Outcome:
    folder, hardware = (
        Folder(attempt.folder),
        Hardware(device=attempt.device, threads=attempt.threads),
    )
    model = open_model(attempt.model, attempt.lora)
    has_drafter = DrafterChoice(attempt.source).is_neural
    current = read_checkpoint(attempt.source, model) if has_drafter else None
    config = current.config if current else _design_anew(attempt, model, folder)
    config.require_trainable()
    layers = [*config.tap_layers, model.dimensions.num_layers]

    curriculum = Curriculum(folder.store, layers, attempt.learned_until)
    if not (answers := curriculum.read_answers()):
        raise UserError("No recorded request has the layers that this drafter reads.")
    design = adapt_vocabulary(current, model, answers) if current else config
    torch.set_num_threads(hardware.num_threads)
    device = torch.device(attempt.device)
    network = build_network(design, model, answers, curriculum.read_states, device)
    _train(
        network,
        curriculum,
        FROM_NOTHING if attempt.is_from_nothing else ADAPTING,
        is_new=not current,
    )
    tensors = tensors_to_store(network, design)
    write_checkpoint(folder.candidate, network.config, tensors, network.frozen.token_ids)
    del network, tensors

    held_out = list(filter(None, map(curriculum.read, select(folder.store, layers).held_out)))
    if len(held_out) < MIN_HELD_OUT:
        raise UserError("Too few held-out requests are left to score a candidate.")
    before = _replay_all(current, model, hardware, held_out)
    after = _replay_all(str(folder.candidate), model, hardware, held_out)
    selection = curriculum.selection
    evidence = Evidence(
        algorithm=config.algorithm,
        requests=len(selection.taught),
        tokens=count_tokens(selection.taught),
        held_out_requests=len(held_out),
        before=summarize(before),
        after=summarize(after),
    )
    is_better = is_clearly_better(after, before)
    return Outcome(evidence=evidence, is_better=is_better, learned_until=selection.newest)


def _design_anew(attempt: Attempt, model: ModelSource, folder: Folder) -> DrafterConfig:
    """On the layers that are being recorded, which on vLLM cannot change."""
    shape = Shape(algorithm=cast(Algorithm, attempt.algorithm))
    config = design_config(shape, model.dimensions)
    taught = select(folder.store).taught
    return replace(config, tap_layers=taught[0].layers[:-1]) if taught else config


def _train(network: TrainableNetwork, curriculum: Curriculum, pace: Pace, *, is_new: bool) -> None:
    """The budget is in steps, since the process may be stopped for any time."""
    num_steps = round(curriculum.tokens_per_pass / pace.tokens_per_step)
    num_steps = max(MIN_STEPS, min(num_steps, MAX_STEPS))
    ranks, progress = Ranks(network.frozen.head.device), Progress()

    def draw(_: int) -> Batch:
        return curriculum.draw(network)

    if is_new:
        give_head_start(network, draw)
    loop = Loop(network, draw, ranks, rate_share=pace.rate_share, is_new=is_new)
    for step in range(num_steps):
        loop.step(progress, step / num_steps)


def _replay_all(
    source: str | Checkpoint | None, model: ModelSource, hardware: Hardware, records: list[Record]
) -> list[Replay]:
    drafter = LocalDrafter(source, model, open_backend(hardware)) if source else None
    return [replay(drafter, record) for record in records]
