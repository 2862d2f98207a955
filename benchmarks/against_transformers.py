"""Compares a real model's logits on the native engine with those of Transformers, in fp32."""

import argparse

import torch
import transformers
from torch import Tensor

from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.kernels.backend import Span, blocks_for
from paradraft.kernels.hardware import open_backend
from paradraft.models import open_model
from paradraft.verifier.native.loading import load_engine

CHAT = [
    {"role": "user", "content": "Write a Python function that tests whether a number is prime."},
    {
        "role": "assistant",
        "content": "def is_prime(n):\n    return n > 1 and all(n % d for d in range(2, n))",
    },
    {"role": "user", "content": "Explique-le en français, puis rends-le plus rapide."},
]


def our_logits(name: str, tokens: list[int]) -> Tensor:
    settings, backend = EngineSettings(max_model_len=len(tokens)), open_backend(Hardware())
    model = load_engine(open_model(name), settings, backend).model
    with backend.working():
        states, _ = model.forward(tokens, [Span(range(blocks_for(len(tokens))), 0, 0, len(tokens))])
        return model.logits(states)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    name = parser.parse_args().model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    ours = our_logits(name, tokens)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    theirs = reference.requires_grad_(False)(torch.tensor([tokens])).logits[0]
    print(
        f"Logits reach {theirs.abs().max():.1f}, and differ by at most "
        f"{(ours - theirs).abs().max():.2g}. The likeliest token is the same at "
        f"{(ours.argmax(1) == theirs.argmax(1)).sum()} of {len(tokens)} positions."
    )


if __name__ == "__main__":
    main()
