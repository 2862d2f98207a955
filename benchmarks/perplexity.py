"""A model's perplexity on a text, scored as `llama-perplexity -f FILE -c 512` scores it."""

import argparse
import math
from pathlib import Path

import torch

from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.kernels.backend import Span, blocks_for
from paradraft.kernels.hardware import open_backend
from paradraft.models import open_model
from paradraft.verifier.native.loading import load_engine

CONTEXT = 512  # the second half of each chunk is scored

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", metavar="MODEL")
parser.add_argument("text", type=Path, metavar="FILE")
parser.add_argument("--chunks", type=int, default=16, metavar="N")
parser.add_argument("--kernels", default="auto", metavar="NAME")
parser.add_argument("--kv-cache-dtype", default="auto", metavar="TYPE")
args = parser.parse_args()

source, backend = open_model(args.model), open_backend(Hardware(kernels=args.kernels))
settings = EngineSettings(max_model_len=CONTEXT, kv_cache_dtype=args.kv_cache_dtype)
model = load_engine(source, settings, backend).model
opening, tokens = (source.tokenizer.encode(text).ids for text in ("", args.text.read_text()))
losses = []
for start in range(0, len(tokens) - CONTEXT + 1, CONTEXT)[: args.chunks]:
    chunk = opening + tokens[start + len(opening) : start + CONTEXT]
    with backend.working():
        states, _ = model.forward(chunk, [Span(range(blocks_for(CONTEXT)), 0, 0, CONTEXT)])
        logits = model.logits(states[CONTEXT // 2 : -1])
    losses.append(
        torch.nn.functional.cross_entropy(logits, torch.tensor(chunk[CONTEXT // 2 + 1 :]))
    )
print(f"{math.exp(sum(losses) / len(losses)):.4f} over {len(losses)} chunks")
