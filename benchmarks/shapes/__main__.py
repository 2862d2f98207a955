"""Times the native engine and llama-bench in turns, on one file for each published shape."""

import argparse
import json
import random
import subprocess
import time
from pathlib import Path
from statistics import median

from paradraft.bench.floor import MemoryFloor
from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.inference.timing import time_step
from paradraft.kernels.hardware import loading_on_all_threads, open_backend
from paradraft.models import open_model
from paradraft.verifier.native.engine import NativeEngine
from paradraft.verifier.native.loading import load_engine
from shapes.files import SHAPES, provide_file

PROMPT_TOKENS, ANSWER_TOKENS, NUM_STEPS = 512, 64, 9

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--llama-cpp", required=True, type=Path, metavar="DIR", help="its source")
parser.add_argument("--binaries", required=True, type=Path, metavar="DIR", help="built from that")
parser.add_argument("--folder", required=True, type=Path, metavar="DIR", help="with 40 GB free")
parser.add_argument("--shapes", nargs="+", default=[*SHAPES], choices=SHAPES)
parser.add_argument("--turns", type=int, default=5, metavar="N")
args, hardware, rng = parser.parse_args(), Hardware(), random.Random(0)


def time_request(engine: NativeEngine, num_prompt_tokens: int, max_tokens: int) -> float:
    """The noise keeps a random model from repeating a token, and with it the same experts."""
    prompt = [rng.randrange(engine.vocab_size) for _ in range(num_prompt_tokens)]
    sampling = Sampling(temperature=10, seed=rng.getrandbits(32))
    engine.add(0, Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling, ignore_eos=True))
    began = time.perf_counter()
    while engine.num_unfinished:
        engine.step(list)
    return time.perf_counter() - began


def take_turn(engine: NativeEngine, floor: MemoryFloor, path: Path) -> dict[str, float]:
    model = engine.model
    steps = [
        (floor.measure(model.weight_bytes), time_step(model, 1), time_step(model, 4))
        for _ in range(NUM_STEPS)
    ]
    reading, one, four = map(median, zip(*steps, strict=True))
    token = time_request(engine, 1, ANSWER_TOKENS) / ANSWER_TOKENS
    prefill = PROMPT_TOKENS / time_request(engine, PROMPT_TOKENS, 1)
    flags = f"-p {PROMPT_TOKENS} -n {ANSWER_TOKENS} -r 1 -t {hardware.num_threads} -o json"
    command = [args.binaries / "llama-bench", "-m", path, *flags.split()]
    results = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    their_prefill, their_decoding = (result["avg_ts"] for result in results)
    return {
        "Reading its weights, ms": 1000 * reading,
        "A plain token, ms": 1000 * token,
        "  over that reading": token / reading,
        "Four rows over one": four / one,
        "Decoding, tokens a second": 1 / token,
        "  over llama.cpp's": 1 / token / their_decoding,
        "Prefill, tokens a second": prefill,
        "  over llama.cpp's prefill": prefill / their_prefill,
    }


for name in args.shapes:
    path = provide_file(name, args.folder, args.llama_cpp, args.binaries)
    settings = EngineSettings(max_model_len=4096, enable_prefix_caching=False)
    with loading_on_all_threads(hardware):
        engine = load_engine(open_model(str(path)), settings, open_backend(hardware))
    time_request(engine, PROMPT_TOKENS, 1)  # llama-bench warms up too
    floor = MemoryFloor(hardware.num_threads)
    turns = [take_turn(engine, floor, path) for _ in range(args.turns)]
    print(f"{name}, {engine.model.weight_bytes / 1e6:.0f} MB a token, {engine.model.backend.name}")
    for figure in turns[0]:
        values = [turn[figure] for turn in turns]
        print(
            f"  {figure:30}{median(values):8.2f}  ({min(values):.2f} to {max(values):.2f})",
            flush=True,
        )
    del engine, floor
