"""`paradraft train`."""

import gc
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from paradraft.cli.command import Command
from paradraft.core.errors import UserError
from paradraft.core.memory import release_free_memory
from paradraft.core.settings.base import flag
from paradraft.core.settings.engine import EngineChoice
from paradraft.core.settings.services import ReplicaSettings
from paradraft.runtime.default_drafter import default_drafter
from paradraft.training.settings import TrainSettings

if TYPE_CHECKING:
    from paradraft.training.pipeline import Report

TRIAL_SECONDS = 30  # for each drafter
ENOUGH_PROMPTS = 1000
GOOD_FIRST_DRAFT = 0.7


def _train(job: TrainSettings) -> None:
    import torch

    from paradraft.training.pipeline import train

    if "device" not in job.given and job.kernels in ("auto", "torch") and torch.cuda.is_available():
        job = replace(job, device="cuda")
    if (report := train(job)) is None:
        return
    acceptance, fit = report.acceptance_by_position, report.greedy_calibration
    print(f"Accepted length on held-out prompts: {1 + sum(acceptance):.2f}")
    print("Acceptance by position:", *(f"{share:.0%}" for share in acceptance))
    if fit:
        print(f"Error of its confidences: {fit.error_after:.1%}, from {fit.error_before:.1%} raw")
    reuse = ["--data-dir", str(job.answers_folder.resolve()), "--max-tokens", str(job.max_tokens)]
    print("Reuse its answers with:", shlex.join(reuse))
    gc.collect()  # the model is about to be loaded again
    torch.cuda.empty_cache()
    release_free_memory()
    if not job.timing or _is_worth_serving(job, report):
        print("Serve it with:", _spell_command(job))


def _is_worth_serving(job: TrainSettings, report: "Report") -> bool:
    """Timed as it would be served, beside what the user had without it."""
    from paradraft.cli.trials import CLEAR_GAIN, format_trials, try_drafters

    replica, made = job.narrow(ReplicaSettings, num_speculative_tokens=None), str(job.out.resolve())
    if job.engine == "vllm":
        length = report.max_model_len
        replica = replace(replica, device="cpu", drafter_device=job.device, max_model_len=length)
    sources = ["lookup", default_drafter(replica).source, job.init or "lookup", made]
    fields = {"max_tokens": job.max_tokens, "temperature": 0}
    try:
        tried = try_drafters(sources, replica, report.held_out, fields, TRIAL_SECONDS)
    except UserError as error:
        print(f"It could not be timed: {error}")
        return True
    print(format_trials(tried))
    speed_ups = {one.source: one.trial.speed_up for one in tried}
    if not (own := speed_ups.pop(made, None)):
        print("It could not be timed.")
        return True
    rival, best = max([("none", 1.0), *speed_ups.items()], key=lambda pair: pair[1])
    if own < CLEAR_GAIN * best:
        print(f"It is not worth serving: it has {own / best:.2f}x the speed of --drafter {rival}.")
        print(_advise(job, report))
    return own >= CLEAR_GAIN * best


def _advise(job: TrainSettings, report: "Report") -> str:
    if report.num_prompts < ENOUGH_PROMPTS:
        return f"It learned from {report.num_prompts} prompts. Give it a few thousand."
    if report.acceptance_by_position[0] < GOOD_FIRST_DRAFT:
        more = f"--steps {4 * job.steps}" if job.steps else f"--minutes {4 * job.minutes:g}"
        return f"Too few of its drafts are right. Train it again with {more}, on the same answers."
    return (
        "Its drafts are good, but cost too much. Try a smaller --num-layers or --draft-vocab-size."
    )


def _spell_command(job: TrainSettings) -> str:
    command = ["paradraft", "serve", job.model, "--drafter", str(job.out.resolve())]
    if job.engine == "vllm":
        for name in sorted(job.given & EngineChoice.declared().keys()):
            value = getattr(job, name)
            command += [
                f"{flag(name)}={one}" for one in (value if isinstance(value, tuple) else [value])
            ]
    elif job.device != "cpu":
        command += ["--device", job.device]
    if job.quantization:
        command += ["--quantization", job.quantization]
    if job.lora:
        command += ["--lora", job.lora]
    return shlex.join(command)


TRAIN = Command(
    "train a drafter for a model",
    TrainSettings,
    _train,
    [
        "MODEL --prompts prompts.jsonl --out my-drafter",
        "--prompts prompts.jsonl --init bundled --minutes 10 --out adapted",
    ],
    reads_variables=False,
)
