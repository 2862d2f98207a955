"""Which prompts the verifier answers for training, how, and which are held out."""

import logging
import random
from array import array
from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.models.source import ModelSource
from paradraft.text.prompt_files import Chat, read_numbered_prompts
from paradraft.text.served_model import ServedModel

log = logging.getLogger(__name__)

SAMPLED_TEMPERATURE = 0.7
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 64

Prompt = tuple[int, ...]


class Question(NamedTuple):
    key: int  # the same in every run, so that a stored answer can be found again
    prompt: Prompt
    sampling: Sampling


def encode_chats(
    paths: Sequence[Path], max_prompts: int | None, model: ModelSource, column: str | None = None
) -> list[tuple[Prompt, Chat]]:
    """The first `max_prompts` of each file, through the model's chat template."""
    files = [(path, read_numbered_prompts(path, column)[:max_prompts]) for path in paths]
    served, prompts = ServedModel(model), []
    for path, numbered in files:
        for line, chat in numbered:
            try:
                prompts.append((tuple(served.encode_chat(chat)), chat))
            except UserError as error:
                raise UserError(f"{path}, line {line}: {error}") from error
    return prompts


def plan_questions(given: Sequence[Prompt], max_length: int) -> tuple[list[Question], list[Prompt]]:
    """The questions to train on, shuffled, and the held-out prompts, which are none of them."""
    prompts = [prompt for prompt in given if 0 < len(prompt) <= max_length]
    if num_left_out := len(given) - len(prompts):
        log.warning("Leaving out %d prompts with no room for --max-tokens.", num_left_out)
    distinct = sorted(set(prompts), key=lambda prompt: _key_of(prompt, 0))
    if len(distinct) < 2:
        raise UserError("Training needs at least two different prompts: one is held out.")
    held_out = distinct[: max(1, min(MAX_HELD_OUT, int(len(distinct) * HELD_OUT_SHARE)))]

    questions = []
    for prompt, count in Counter(prompts).items():
        for repeat in range(0 if prompt in held_out else count):
            key = _key_of(prompt, repeat)
            # A drafter meets both greedy and sampled text. A repeated prompt needs a new answer.
            temperature = SAMPLED_TEMPERATURE if repeat or key % 3 == 0 else 0.0
            questions.append(Question(key, prompt, Sampling(temperature=temperature, seed=key)))
    random.Random(0).shuffle(questions)
    return questions, held_out


def _key_of(prompt: Prompt, repeat: int) -> int:
    digest = blake2b(array("i", (repeat, *prompt)).tobytes(), digest_size=7).digest()
    return int.from_bytes(digest, "little")
