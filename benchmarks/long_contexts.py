"""Times a step's attention at a long context, by turns with reading the same bytes from memory."""

import argparse
from statistics import median

from paradraft.bench.floor import MemoryFloor
from paradraft.core.settings.engine import CACHE_BYTES_PER_NUMBER, EngineSettings, Hardware
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import BLOCK_SIZE, BlockCopy, Span, blocks_for
from paradraft.kernels.hardware import loading_on_all_threads, open_backend
from paradraft.models import open_model
from paradraft.verifier.native.loading import load_engine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", metavar="MODEL", help="whose layers all see the whole context")
parser.add_argument("--tokens", type=int, default=8000, metavar="N")
parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8], metavar="N")
parser.add_argument("--dtypes", nargs="+", default=[*CACHE_BYTES_PER_NUMBER], metavar="TYPE")
parser.add_argument("--turns", type=int, default=15, metavar="N")
args, hardware = parser.parse_args(), Hardware()
floor, length = MemoryFloor(hardware.num_threads), args.tokens + max(args.rows)
blocks = range(blocks_for(length))


def load(dtype: str) -> LanguageModel:
    """Its cache holds copies of one real block, since to read such a text would take minutes."""
    settings = EngineSettings(max_model_len=length, kv_cache_dtype=dtype)
    with loading_on_all_threads(hardware):
        model = load_engine(open_model(args.model), settings, open_backend(hardware)).model
    model.read_alone(range(1000, 1000 + BLOCK_SIZE))
    model.copy_blocks([BlockCopy(0, block, slides=False) for block in blocks[1:]])
    return model


def time_attention(model: LanguageModel, num_rows: int) -> float:
    with model.backend.working():
        before = model.backend.seconds()
        model.forward(range(num_rows), [Span(blocks, args.tokens, args.tokens, num_rows)])
        after = model.backend.seconds()
    assert before
    assert after
    return after.attention - before.attention


for dtype in args.dtypes:
    model = load(dtype)
    num_bytes = args.tokens * model.backend.unit_bytes(model.config).blocks // BLOCK_SIZE
    print(f"{dtype}, {num_bytes / 1e6:.0f} MB:", end="")
    for num_rows in args.rows:
        turns = [
            (time_attention(model, num_rows), floor.measure(num_bytes) or 0)
            for _ in range(args.turns)
        ]
        ms, ratio = (
            1000 * median(own for own, _ in turns),
            median(own / least for own, least in turns),
        )
        print(f" {num_rows} rows {ms:.1f} ms, {ratio:.2f} of the reading;", end="")
    print(flush=True)
