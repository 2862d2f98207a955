"""Real vLLM in this process, with one checkpoint as its own drafter and as ours.

A tiny model runs for real, and Triton's kernels under the interpreter. What a GPU would replay as a
graph counts as one launch, and neither its time nor a kernel's is the host's.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from triton.runtime.interpreter import InterpretedFunction
from vllm import LLM, SamplingParams
from vllm.utils import torch_utils
from vllm.v1.worker.gpu import async_utils

from counts.meter import Counts, as_one, counting_calls, counting_uploads, metering
from paradraft.drafter.engines import vllm_settings
from paradraft.drafter.export import export
from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.worker import serving
from paradraft.models import open_model
from paradraft.verifier.vllm.options import METHOD, WORKER_CLASS
from support.models import make_backend


@contextmanager
def open_vllm(
    model: str, drafter: str, folder: Path, *, is_own: bool, **settings: Any
) -> Iterator[LLM]:
    """Both verify the drafter's whole block at every step."""
    exported = export(drafter, model, folder / f"export-{is_own}", "vllm")
    config = vllm_settings(exported.config, folder / f"export-{is_own}")
    with ExitStack() as parts:
        if not is_own:
            ours = LocalDrafter(drafter, open_model(model), make_backend(), is_exact=True)
            options = {"drafter_address": parts.enter_context(serving(ours, "127.0.0.1", 0))}
            options |= {
                "lookup": False,
                "fixed_length": True,
                "transport": "ipc",
                "draft_timeout_ms": 60_000,
            }
            config = {
                "method": METHOD,
                "num_speculative_tokens": config["num_speculative_tokens"],
                "speculator_options": options,
            }
            settings["worker_cls"] = WORKER_CLASS
        vllm = LLM(model, speculative_config=config, **settings)
        parts.callback(vllm.llm_engine.engine_core.shutdown)
        yield vllm


def count_step(vllm: LLM, batch: int, num_timed: int = 0) -> list[Counts]:
    """One counted step, and then the timed ones. "preparing" is vLLM's time before its pass."""
    engine, params = vllm.llm_engine, SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    ids = [
        engine.add_request(f"{batch}-{n}", {"prompt_token_ids": [1 + n]}, params)
        for n in range(batch)
    ]
    for _ in range(3):
        engine.step()
    (runner,), steps = vllm.collective_rpc(lambda worker: worker.model_runner), []
    with _as_on_a_gpu(runner):
        for number in range(1 + num_timed):
            with metering(is_timed=number > 0) as counts, _timing_preparation(runner, counts):
                engine.step()
            steps.append(counts)
    engine.abort_request(ids, internal=True)
    return steps


@contextmanager
def _as_on_a_gpu(runner: Any) -> Iterator[None]:
    graphs = [(InterpretedFunction, "run", ["launches"]), (runner.model, "forward", ["launches"])]
    if hasattr(runner.speculator, "_generate_draft"):  # its one graph holds both
        graphs.append((runner.speculator, "_generate_draft", ["launches"]))
        graphs.append((runner.speculator, "_precompute_context_kv", []))
    with ExitStack() as patches:
        for owner, name, fields in graphs:
            counted = as_one(getattr(owner, name), *fields, is_device=True)
            patches.enter_context(patch.object(owner, name, counted))
        output = async_utils.AsyncOutput
        patches.enter_context(
            patch.object(output, "get_output", as_one(output.get_output, "waits"))
        )
        patches.enter_context(counting_uploads())
        patches.enter_context(counting_calls(torch_utils.async_tensor_h2d, "uploads"))
        patches.enter_context(counting_calls(async_utils.async_copy_to_np, "downloads"))
        yield


@contextmanager
def _timing_preparation(runner: Any, counts: Counts) -> Iterator[None]:
    execute = runner.execute_model

    def timed(*arguments: Any, **options: Any) -> Any:
        counts["preparing"] -= time.thread_time() + counts["seconds"]
        result = execute(*arguments, **options)
        counts["preparing"] += time.thread_time() + counts["seconds"]
        return result

    runner.execute_model = timed
    yield
    del runner.execute_model
