"""Trains a drafter on stored answers, and scores it on some that it never saw.

Every recipe meets the same texts, given their true tokens, so two are told apart in minutes.
`paradraft train --steps 1 --data-dir DIR ...` makes the answers.
"""

import argparse
import ast
import pkgutil
import sys
import time
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.core.files import read_json
from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.drafter.config import Algorithm
from paradraft.drafter.design import Shape, design_config
from paradraft.models import open_model
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.data.answer_store import AnswerStore, Manifest
from paradraft.training.data.batches import Batch, Batches, Example, pack, possible_anchors
from paradraft.training.data.shard import Answer
from paradraft.training.design import build_network
from paradraft.training.head_start import give_head_start
from paradraft.training.loop import Budget, Loop
from paradraft.training.ranks import Ranks
from paradraft.training.saved_run import Progress

NUM_HELD_OUT = 128
CPU = torch.device("cpu")


def set_constant(change: str) -> None:
    target, _, value = change.partition("=")
    module, _, name = f"paradraft.{target}".rpartition(".")
    try:
        old, new = getattr(pkgutil.resolve_name(module), name), ast.literal_eval(value)
    except (AttributeError, ImportError, SyntaxError, ValueError) as error:
        raise UserError(f"Cannot --set {change}: {error}") from error
    for key, loaded in sys.modules.items():  # also where it was imported by name
        if key.startswith(("paradraft.", "__main__")) and vars(loaded).get(name) is old:
            setattr(loaded, name, new)


def train(network: TrainableNetwork, batches: Batches, budget: Budget) -> tuple[Progress, int]:
    """Also returns the number of anchors."""
    anchors, progress = [0], Progress()

    def counted(index: int) -> Batch:
        anchors.append(len((batch := batches[index]).last_rows))
        return batch

    give_head_start(network, batches.__getitem__)
    loop, began = Loop(network, counted, Ranks(CPU), is_new=True), time.process_time()
    while (spent := budget.share_spent(progress)) < 1:
        loop.step(progress, spent)
        progress.seconds = time.process_time() - began
    return progress, sum(anchors)


@torch.no_grad()
def accepted_drafts(network: TrainableNetwork, answer: Answer, states: Tensor) -> list[int]:
    """In each round of serving that answer."""
    example = Example(answer.tokens, states, [*possible_anchors(answer)])
    batch = pack([example], network.config, CPU)
    hits, truth = torch.zeros_like(batch.has_draft), batch.next_tokens[batch.draft_rows]
    with network.autocast():
        for step, (chains, outputs) in enumerate(network(batch)):
            columns = network.logits(outputs, chains.previous_tokens(step)).argmax(1)
            drafts = network.frozen.token_ids[columns]
            hits[chains.going, step] = drafts == truth[chains.going, step]
    by_anchor, anchor, rounds = hits.cumprod(1).sum(1).tolist(), 0, []
    while anchor < len(by_anchor):
        rounds.append(by_anchor[anchor])
        anchor += by_anchor[anchor] + 1
    return rounds


def try_recipe(args: argparse.Namespace) -> str:
    model = open_model(args.model)
    shape = Shape(algorithm=args.algorithm, num_layers=args.num_layers)
    config, fingerprint = design_config(shape, model.dimensions), model.fingerprint
    max_tokens = read_json(args.data_dir / "manifest.json")["max_tokens"]
    manifest = Manifest(fingerprint.embedding, max_tokens, fingerprint.layers)
    taps = sorted({*config.tap_layers, model.dimensions.num_layers})
    store = AnswerStore(args.data_dir, manifest, taps, max_bytes=None)
    stored = (answer for _, answer in sorted(store.answers.items()))
    answers = [one for one in stored if store.has_states(one) and possible_anchors(one)]
    if len(answers) <= NUM_HELD_OUT:
        raise UserError(f"{args.data_dir} needs more than {NUM_HELD_OUT} answers with states.")

    def read(answer: Answer) -> Tensor:
        if (states := store.read_states(answer)) is None:
            raise UserError("Another run has deleted hidden states.")
        return states

    held_out, taught = answers[:NUM_HELD_OUT], answers[NUM_HELD_OUT:]
    network = build_network(config, model, taught, read, CPU)
    budget = Budget(args.steps, "steps") if args.steps else Budget(args.minutes, "minutes")
    progress, num_anchors = train(network, Batches(taught, read, network.config, CPU), budget)
    rounds = torch.tensor([n for one in held_out for n in accepted_drafts(network, one, read(one))])
    shares = (f"{(rounds > n).float().mean():.1%}" for n in range(config.num_drafts))
    return (
        f"{args.algorithm}: accepted length {1 + rounds.float().mean():.3f}, by position "
        f"{' '.join(shares)}, after {progress.steps} steps on {len(taught)} answers at "
        f"{num_anchors / progress.seconds:.0f} anchors a second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL")
    parser.add_argument("--data-dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--algorithm", choices=get_args(Algorithm), required=True)
    parser.add_argument("--num-layers", type=int, choices=range(1, 17), metavar="N")
    parser.add_argument("--minutes", type=float, default=10, help="on one core (default: 10)")
    parser.add_argument("--steps", type=int, help="in place of --minutes, for a noisy machine")
    parser.add_argument("--seed", type=int, default=0)
    example = "a constant, such as training.objective.TEMPERATURE=0.5"
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=example)
    args = parser.parse_args()
    if args.minutes <= 0 or (args.steps or 0) < 0:
        parser.error("the budget must be positive")
    for change in args.set:
        set_constant(change)
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    print(try_recipe(args))


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(str(error)) from error
