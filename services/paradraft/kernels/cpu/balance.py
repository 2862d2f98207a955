"""Whether this CPU has arithmetic to spare while it reads weights. It needs no torch."""

import ctypes
import time

from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.resources import ThreadPool, fill_pages

NUM_INPUTS, NUM_OUTPUTS = 2048, 65536  # 256 MiB, which is more than a core can cache
NUM_TRIES = 5


def time_rows_over_one(num_rows: int, instruction_set: str, num_threads: int) -> float:
    """Of a product with 16-bit weights. It is 1 where further rows are free."""
    threads, weights = (
        ThreadPool(instruction_set, num_threads),
        fill_pages(2 * NUM_INPUTS * NUM_OUTPUTS),
    )
    matrix = library.Matrix(
        weights=ctypes.addressof(weights),
        stream_bytes=len(weights) // library.NUM_STREAMS,
        num_inputs=NUM_INPUTS,
        num_outputs=NUM_OUTPUTS,
        format=library.BF16,
    )
    inputs, outputs = ((ctypes.c_float * (num_rows * n))() for n in (NUM_INPUTS, NUM_OUTPUTS))

    def time_product(rows: int) -> float:
        began = time.perf_counter()
        threads.kernels.linear(threads.pool, matrix, inputs, outputs, rows)
        return time.perf_counter() - began

    with threads:
        tries = [(time_product(1), time_product(num_rows)) for _ in range(NUM_TRIES)]
    one, many = map(min, zip(*tries, strict=True))
    return many / one
