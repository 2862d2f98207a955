"""The accepted length on real vLLM, of the bundled drafter as its own and as ours."""

from pathlib import Path

from vllm import LLM, SamplingParams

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
            for temperature in (0, 0.7):
                params = SamplingParams(temperature=temperature, max_tokens=NUM_TOKENS, seed=0)
                before, results = _count_steps(vllm), vllm.chat(chats, params, use_tqdm=False)
                num_tokens = sum(len(result.outputs[0].token_ids) for result in results)
                print(
                    f"{'Its own' if is_own else 'Ours'} at temperature {temperature}: "
                    f"{num_tokens} tokens in {_count_steps(vllm) - before} steps with drafts",
                    flush=True,
                )


def _count_steps(vllm: LLM) -> int:
    """vLLM's accepted tokens would not do: they include those beyond a request's limit."""
    name = "vllm:spec_decode_num_drafts"
    return next(one.value for one in vllm.get_metrics() if one.name == name)
