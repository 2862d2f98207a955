"""What a run will take, said before it begins."""

import shutil
from collections.abc import Sequence

from paradraft.speculation.states import STATE_DTYPE
from paradraft.training.data.questions import Question
from paradraft.training.settings import TrainSettings


def describe_cost(
    job: TrainSettings, missing: Sequence[Question], num_taps: int, seconds_per_token: float | None
) -> str:
    """As if every answer were as long as it may be. `missing` are those that are not stored."""
    num_tokens = sum(len(question.prompt) + job.max_tokens for question in missing)
    wanted = num_tokens * num_taps * job.source.dimensions.hidden_size * STATE_DTYPE.itemsize
    allowed = job.max_disk or shutil.disk_usage(job.answers_folder).free // 2
    training = f"{job.steps} steps" if job.steps else f"{job.minutes:g} minutes"
    answering = (
        f"Answering {len(missing)} prompts takes up to {min(wanted, allowed) / 2**30:.2f} GiB"
    )
    if not missing:
        answering = "Every answer is already stored"
    elif seconds_per_token:
        answering += f" and about {num_tokens * seconds_per_token / 60:.1f} minutes"
    return f"{answering}. Training then takes {training}, and testing some minutes more."
