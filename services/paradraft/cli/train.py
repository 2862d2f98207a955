"""`paradraft train`."""

import shlex
from dataclasses import replace

from paradraft.cli.command import Command
from paradraft.core.settings.base import flag
from paradraft.core.settings.engine import EngineChoice
from paradraft.training.settings import TrainSettings


def _train(job: TrainSettings) -> None:
    import torch

    from paradraft.training.pipeline import train

    if "device" not in job.given and job.kernels in ("auto", "torch") and torch.cuda.is_available():
        job = replace(job, device="cuda")
    if (report := train(job)) is None:
        return
    acceptance, fit = report
    print(f"Accepted length on held-out prompts: {1 + sum(acceptance):.2f}")
    print("Acceptance by position:", *(f"{share:.0%}" for share in acceptance))
    if fit:
        print(f"Error of its confidences: {fit.error_after:.1%}, from {fit.error_before:.1%} raw")
    reuse = ["--data-dir", str(job.answers_folder.resolve()), "--max-tokens", str(job.max_tokens)]
    print("Reuse its answers with:", shlex.join(reuse))
    command = ["paradraft", "serve", job.model, "--drafter", str(job.out.resolve())]
    if job.engine == "vllm":
        for name in sorted(job.given & EngineChoice.declared().keys()):
            value = getattr(job, name)
            command += [
                f"{flag(name)}={one}" for one in (value if isinstance(value, tuple) else [value])
            ]
    elif job.device != "cpu":
        command += ["--device", job.device]
    print("Serve it with:", shlex.join(command))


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
