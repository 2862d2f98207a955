"""What drop-token sampling and random anchors save in one training pass, as an answer grows.

    python scripts/training_cost.py [--lengths 256 512 ...]

The networks are those that `paradraft train` makes for the default model. Each way of choosing
chains takes its turn on the same answer, of random tokens and states, which cost as real ones do.
Memory is what the forward pass keeps for the backward pass.
"""

import argparse
import random
import time
from statistics import median

import torch
from torch import Tensor

from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.drafter.design import Shape, design_config
from paradraft.models.hub import find_model
from paradraft.models.spec import read_dimensions
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.data.batches import Batch, Example, pack
from paradraft.training.data.shard import Answer
from paradraft.training.design import build_network

CPU = torch.device("cpu")
NO_LIMIT = 10**9
WAYS = {
    "P-EAGLE, every draft of every position": (
        "peagle",
        {"max_anchors": NO_LIMIT, "keep_ratio": 1},
    ),
    "P-EAGLE, drop-token sampling": ("peagle", {"max_anchors": NO_LIMIT}),
    "P-EAGLE as trained: the same on 128 anchors": ("peagle", {}),
    "DFlash, a block at every position": ("dflash", {"max_anchors": NO_LIMIT}),
    "DFlash as trained: 64 random anchors": ("dflash", {}),
}


def measure(network: TrainableNetwork, batch: Batch) -> tuple[float, float]:
    """Seconds and megabytes."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    began = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), network.autocast():
        loss = network.score(batch, progress=0).loss
    loss.backward()
    return time.perf_counter() - began, sum(kept.values()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 256, 512, 1024])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    verifier = read_dimensions(find_model(DEFAULT_MODEL))
    tokens = torch.randint(verifier.vocab_size, [max(args.lengths) + 2])
    states = torch.randn(len(tokens) - 1, 5, verifier.hidden_size).bfloat16()

    networks = {}
    for name, (algorithm, settings) in WAYS.items():
        config = design_config(Shape(algorithm=algorithm), verifier)
        answers = [Answer(0, 1, tokens)]
        networks[name] = build_network(config, DEFAULT_MODEL, answers, lambda _: states, CPU)
        vars(networks[name]).update(settings)

    samples = {name: {length: [] for length in args.lengths} for name in WAYS}
    for length in args.lengths * args.repeats:
        for name, network in networks.items():
            chains = network.choose_chains(range(1, length + 1), random.Random(0))
            example = Example(tokens[: length + 2], states[: length + 1], chains)
            samples[name][length].append(measure(network, pack([example], network.config, CPU)))

    print("| Tokens in the answer |", " | ".join(map(str, args.lengths)), "|")
    print("|---" * (len(args.lengths) + 1) + "|")
    for name, by_length in samples.items():
        medians = (map(median, zip(*runs, strict=True)) for runs in by_length.values())
        print(f"| {name} |", " | ".join(f"{s:.2f} s, {mb:.0f} MB" for s, mb in medians), "|")


if __name__ == "__main__":
    main()
