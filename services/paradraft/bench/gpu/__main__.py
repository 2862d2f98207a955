import argparse
import sys

from paradraft.bench.gpu.run import run
from paradraft.bench.random_models import QWEN3_8B

parser = argparse.ArgumentParser(description="Times steps, rounds and transfers on a GPU.")
parser.add_argument("--repeats", type=int, default=20)
sys.exit(0 if run(QWEN3_8B, "cuda", parser.parse_args().repeats) else 1)
