"""More threads than this machine has cores: who does which task, and how many there should be."""

import ctypes
import random
import time
from collections import Counter

import pytest

from paradraft.core.cores import count_linux_cores
from paradraft.kernels.cpu.library import load_library
from paradraft.kernels.cpu.resources import ThreadPool
from support.gguf_files import WIDE
from support.models import make_engine, prefill, random_tokens, save_tiny_model
from support.passes import run_in_random_chunks

Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)


def run_loop(threads, num_tasks, seconds=0):
    done = []

    def task(_, index, thread):
        time.sleep(seconds)
        done.append((index, thread))

    load_library().parallel_for(ctypes.c_void_p(threads.pool), num_tasks, Task(task), None)
    return done


@pytest.mark.parametrize("num_threads", [4, 9, 64])
def test_each_task_runs_once_and_on_no_more_threads_than_there_are_tasks(num_threads):
    threads = ThreadPool("portable", num_threads)
    with threads:
        for num_tasks in (0, 1, 2, 3, 8, 63, 64, 65, 500):
            done = run_loop(threads, num_tasks)
            assert sorted(index for index, _ in done) == [*range(num_tasks)]
            assert all(thread < min(num_tasks, num_threads) for _, thread in done)
        shares = Counter(thread for _, thread in run_loop(threads, 8 * num_threads, 0.01))
    assert len(shares) > num_threads / 2
    assert {thread for _, thread in run_loop(threads, 200)} == {0}  # the others rest


@pytest.mark.parametrize("threads", [4, 13, 64])
@pytest.mark.parametrize("name", ["gemma4-moe", "qwen3.5-moe", "q4_0"])
def test_no_bit_depends_on_the_threads(tmp_path, family, name, threads):
    rounding = name if name == "q4_0" else None
    folder = save_tiny_model(tmp_path, "llama", **WIDE) if rounding else family(name)
    rng = random.Random(threads)
    texts = [random_tokens(rng, length) for length in (5, 300)]
    alone, many = (make_engine(folder, threads=n, quantization=rounding) for n in (1, threads))
    found = run_in_random_chunks(many.model, texts, rng, sizes=(1, 8, 110))
    assert all(
        own.equal(prefill(alone.model, text)[0]) for own, text in zip(found, texts, strict=True)
    )


def cpus(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": one for cpu, one in enumerate(values)}


PAIRS = cpus("topology/thread_siblings_list", [f"{n % 8},{n % 8 + 8}" for n in range(16)])
INTEL = {
    **cpus("topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", *range(4, 12)]),
    "sys/devices/cpu_atom/cpus": "4-10,11",
}
NESTED = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}
OLD_CGROUP = {"proc/self/cgroup": "3:cpu,cpuacct:/x", "sys/fs/cgroup/cpu/cpu.cfs_period_us": 1000}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(6), 6),
        (PAIRS, range(16), 8),
        (PAIRS, [0, 8, 1, 9], 2),
        (INTEL, range(12), 2),
        (INTEL, range(6, 12), 6),
        (cpus("cpu_capacity", [400] * 4 + [870] * 3 + [1024]), range(8), 4),
        (PAIRS | {"sys/fs/cgroup/cpu.max": "250000 100000"}, range(16), 2),
        (PAIRS | {"sys/fs/cgroup/cpu.max": "50000 100000"}, range(16), 1),
        (PAIRS | NESTED, range(16), 8),
        (PAIRS | NESTED | {"sys/fs/cgroup/a/cpu.max": "300000 100000"}, range(16), 3),
        (PAIRS | OLD_CGROUP | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 4000}, range(16), 4),
        (PAIRS | OLD_CGROUP | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1}, range(16), 8),
    ],
)
def test_the_default_is_a_thread_for_each_fast_core_within_reach(
    tmp_path, files, allowed, expected
):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert count_linux_cores(tmp_path, {*allowed}) == expected
