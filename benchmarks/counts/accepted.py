"""The accepted length on real vLLM, of the bundled drafter as its own and as ours."""

from pathlib import Path

from vllm import SamplingParams

from counts.on_vllm import open_vllm
from paradraft.core.settings.engine import DEFAULT_MODEL

NUM_TOKENS = 48
QUESTIONS = [
    "A train covers 180 miles in 3 hours. How far does it go in 5 hours?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
    "Give me three tips for sleeping better.",
]


def print_accepted_lengths(folder: Path) -> None:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    for is_own in (True, False):
        settings = {"max_model_len": 256, "max_num_seqs": 1, "disable_log_stats": False}
        with open_vllm(DEFAULT_MODEL, "bundled", folder, is_own=is_own, **settings) as vllm:
            before = (0, 0)
            for temperature in (0, 0.7):
                params = SamplingParams(temperature=temperature, max_tokens=NUM_TOKENS, seed=0)
                vllm.chat(chats, params, use_tqdm=False)
                totals = {one.name: getattr(one, "value", 0) for one in vllm.get_metrics()}
                after = [totals[f"vllm:spec_decode_num_{n}"] for n in ("drafts", "accepted_tokens")]
                num_drafts, num_accepted = (a - b for a, b in zip(after, before, strict=True))
                print(
                    f"{'Its own' if is_own else 'Ours'} at temperature {temperature}: "
                    f"{1 + num_accepted / num_drafts:.3f} tokens a step, in {num_drafts} steps",
                    flush=True,
                )
                before = after
