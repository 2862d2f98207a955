"""Shows some heads of a new drafter where to look for text that repeats.

Much of an answer copies its prompt or itself. Left alone, EAGLE-3 takes hundreds of steps to find
that out, and a block drafter far longer.
"""

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.drafter.config import DrafterConfig
from paradraft.training.chains import Chains

GUIDED_STEPS = 100  # after which the drafts' own loss keeps the heads there
WEIGHT = 0.5


def count_copying_heads(config: DrafterConfig) -> int:
    """They come first in each layer."""
    return config.decoder.num_heads // 3


def misdirection(chains: Chains, step: int, config: DrafterConfig) -> Tensor:
    """For each chain, how little the copying heads attend to what its draft should copy."""
    sources, num_heads = _find_sources(chains, step, config), count_copying_heads(config)
    # A masked slot's first layer has nothing to search by, and EAGLE's reads the whole context.
    memories = chains.memories[-1:] if step or config.is_eagle else chains.memories
    losses = []
    for memory in memories:
        by_answer = zip(memory.latest_weights, sources, strict=True)
        shares = torch.cat(
            [(weights * is_source[:, None]).sum(-1) for weights, is_source in by_answer], dim=1
        )
        shares = shares.transpose(0, 1).flatten(1)[:, :num_heads]
        losses.append(-(shares + 1e-6).log().sum(1) * (shares > 0).any(1))
    return torch.stack(losses).sum(0) / max(1, num_heads)


def _find_sources(chains: Chains, step: int, config: DrafterConfig) -> list[Tensor]:
    """[chains, context rows] by answer: the rows with the true token, after the chain's others."""
    batch, sources, first_row = chains.batch, [], 0
    lag = 0 if config.is_eagle else 1  # EAGLE's rows hold the token after their own
    starts = batch.last_rows[chains.going].split(chains.rows(0).sizes)
    for rows, tokens in zip(starts, batch.next_tokens.split(batch.rows_by_answer), strict=True):
        repeats = _find_repeats(tokens, rows - first_row, step + 2)
        sources.append(functional.pad(repeats, (lag, 0))[:, : len(tokens)])
        first_row += len(tokens)
    return sources


def _find_repeats(tokens: Tensor, starts: Tensor, length: int) -> Tensor:
    """[starts, tokens]: where the `length` tokens from each start occur, by their last place."""
    runs = functional.pad(tokens, (length - 1, 0), value=-1).unfold(0, length, 1)
    return (runs[starts + length - 1, None] == runs).all(2)
