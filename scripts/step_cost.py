"""What a verify step costs, by the number of its tokens. The sizes take turns."""

import argparse
from statistics import median

from paradraft.cli import options, values
from paradraft.core.settings.engine import EngineSettings
from paradraft.kernels.hardware import open_backend
from paradraft.verifier.native.loading import load_engine
from paradraft.verifier.native.profile import time_step

SIZES = (1, 2, 4, 5, 8, 16)
REPEATS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_model(parser)
    options.add_hardware(parser)
    parser.add_argument("--context", type=values.integer(1), default=200, help="tokens before")
    args = parser.parse_args()
    model = load_engine(args.model, EngineSettings(), open_backend(options.hardware(args))).model
    time_step(model, 0, args.context)
    rounds = [[time_step(model, args.context, size) for size in SIZES] for _ in range(REPEATS)]
    medians = list(map(median, zip(*rounds, strict=True)))
    for size, seconds in zip(SIZES, medians, strict=True):
        print(f"{size:2} tokens: {1000 * seconds:5.2f} ms, {seconds / medians[0]:.2f}x")


if __name__ == "__main__":
    main()
