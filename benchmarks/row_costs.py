"""Times a step of the native engine by its number of rows, beside reading its weights."""

import argparse
from statistics import median

import psutil

from paradraft.bench.floor import MemoryFloor
from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.inference.timing import time_step
from paradraft.kernels.hardware import loading_on_all_threads, open_backend
from paradraft.models import open_model
from paradraft.verifier.native.loading import load_engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", metavar="MODEL")
parser.add_argument("--kernels", default="auto", metavar="NAME")
parser.add_argument("--quantization", metavar="NAME")
parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 3, 4, 6, 8, 16], metavar="N")
parser.add_argument("--repeats", type=int, default=15, metavar="N")
args = parser.parse_args()

hardware, settings = Hardware(kernels=args.kernels), EngineSettings(max_model_len=max(args.rows))
backend, floor = open_backend(hardware), MemoryFloor(hardware.num_threads)
with loading_on_all_threads(hardware):
    model = load_engine(open_model(args.model), settings, backend, args.quantization).model
resident = psutil.Process().memory_info().rss
print(
    f"{backend.name}: {model.weight_bytes / 1e6:.0f} MB of weights, {resident / 1e6:.0f} MB in all"
)

turns = [
    [floor.measure(model.weight_bytes), *(time_step(model, rows) for rows in args.rows)]
    for _ in range(args.repeats)
]
for column, name in enumerate(["Reading", *(f"Rows: {rows}" for rows in args.rows)]):
    ms = 1000 * median(turn[column] for turn in turns)
    over_floor, over_first = (median(turn[column] / turn[i] for turn in turns) for i in (0, 1))
    print(f"{name:10}{ms:8.1f} ms {over_floor:6.2f} of reading {over_first:6.2f} of the first")
