import argparse
import gc
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import torch

from counts import a100
from counts.accepted import print_accepted_lengths
from counts.meter import FIELDS, Counts
from counts.on_vllm import count_step, open_vllm
from counts.plugin_rig import plugin
from counts.rigs import Setup, drafter_process, native_engine
from paradraft.bench.report import align
from paradraft.core.sampling import Sampling
from support.drafters import save_random_drafter
from support.models import ALIGNED, VOCAB_SIZE, save_tiny_model

BATCHES = (1, 8, 32, 128)
RIGS = {"Plugin": plugin, "Native": native_engine}
WARM_UPS, NUM_TURNS, STEPS_A_TURN, STEPS_ON_VLLM = 60, 3, 64, 3

Rows = dict[str, dict[int, Counts]]  # by name and batch


def show(title: str, rows: Rows, describe: Callable[[Counts], str]) -> None:
    lines = [[name, *map(describe, by_batch.values())] for name, by_batch in rows.items()]
    batches = next(iter(rows.values()))
    print(align([[title, *map(str, batches)], *lines]), end="\n\n", flush=True)


def summarize(steps: Iterable[Counts], average: Callable[[list[float]], float]) -> Counts:
    steps = list(steps)
    return Counts(
        {key: average([step[key] for step in steps]) for key in {k for s in steps for k in s}}
    )


def run_on_vllm(folder: Path) -> tuple[Rows, Rows]:
    """The counts and the times."""
    model = save_tiny_model(folder / "model", "qwen3", **ALIGNED["qwen3"])
    drafter = save_random_drafter(folder / "drafter", model, "dflash", range(VOCAB_SIZE), 200)
    counts, times = Rows(), Rows()
    for name, is_own in {"All of vLLM, its own drafter": True, "All of vLLM, ours": False}.items():
        settings = {"max_model_len": 128, "max_num_seqs": max(BATCHES)}
        with open_vllm(str(model), str(drafter), folder, is_own=is_own, **settings) as vllm:
            steps = {batch: count_step(vllm, batch, STEPS_ON_VLLM) for batch in BATCHES}
        counts[name] = {batch: own[0] for batch, own in steps.items()}
        times[name] = {batch: summarize(own[1:], median) for batch, own in steps.items()}
    return counts, times


def count_scripted() -> Rows:
    rows = {name: dict[int, Counts]() for name in (*RIGS, "Drafter")}
    with drafter_process("dflash", is_timed=False) as drafter:
        for name, rig in RIGS.items():
            for batch in BATCHES:
                with rig(Setup(batch), drafter.address) as step:
                    for _ in range(15):  # by when every prompt's states have arrived
                        rows[name][batch], rows["Drafter"][batch] = step(), drafter.take_counts()
    return rows


def time_scripted(sampling: Sampling) -> Rows:
    """Means, since the controller's reviews come only now and then."""
    samples = {name: {batch: list[Counts]() for batch in BATCHES} for name in (*RIGS, "Drafter")}
    with drafter_process("dflash", is_timed=True) as drafter:
        for name, rig in [*RIGS.items()] * NUM_TURNS:
            for batch in BATCHES:
                setup = Setup(batch, True, a100.CONTEXT, sampling)
                with rig(setup, drafter.address) as step:
                    for _ in range(WARM_UPS):
                        step()
                    gc.freeze()  # as the workers do once they have started
                    drafter.take_counts()
                    samples[name][batch] += [step() for _ in range(STEPS_A_TURN)]
                    rounds = drafter.take_counts()
                if name == "Plugin":
                    samples["Drafter"][batch].append(
                        Counts(seconds=rounds["seconds"] / STEPS_A_TURN)
                    )
    return {name: {n: summarize(own[n], fmean) for n in own} for name, own in samples.items()}


def model_steps(counts: Rows, times: Rows) -> Rows:
    """Only at the batches for which the controller drafts."""
    rows = {name: dict[int, Counts]() for name in ("Its own drafter", "Ours")}
    for batch in BATCHES:
        width = round(times["Plugin"][batch]["rows"] / batch) - 1
        if not width:
            break
        host = times["All of vLLM, ours"][batch]["preparing"]
        host += sum(times[name][batch]["seconds"] for name in ("Plugin", "Drafter"))
        launches = sum(counts[name][batch]["launches"] for name in ("All of vLLM, ours", "Drafter"))
        busy = a100.time_on_gpu(batch, width)
        rows["Its own drafter"][batch] = Counts(seconds=busy, width=width)
        rows["Ours"][batch] = Counts(seconds=busy + a100.time_idle(host, launches), width=width)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Counts and times a GPU's step without a GPU.")
    parser.add_argument("--accepted", action="store_true", help="compare accepted lengths instead")
    compares_lengths = parser.parse_args().accepted
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        if compares_lengths:
            print_accepted_lengths(Path(folder))
            return
        counts, times = count_scripted(), time_scripted(Sampling())
        sampled = time_scripted(Sampling(0.7, top_p=0.95))
        on_vllm = run_on_vllm(Path(folder))
    counts, times = counts | on_vllm[0], times | on_vllm[1]
    times |= {f"{name}, sampled": own for name, own in sampled.items()}
    show(", ".join(FIELDS), counts, lambda one: " ".join(str(one[field]) for field in FIELDS))
    show(
        "Host ms (tokens a step)", times, lambda c: f"{1000 * c['seconds']:.2f} ({c['tokens']:.0f})"
    )
    show("Of that, preparing the pass", on_vllm[1], lambda c: f"{1000 * c['preparing']:.2f}")
    steps = model_steps(counts, times)
    show(
        "Modelled ms on an A100 (drafts)",
        steps,
        lambda c: f"{1000 * c['seconds']:.1f} ({c['width']})",
    )


if __name__ == "__main__":
    main()
