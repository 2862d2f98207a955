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


def lag_of(config: DrafterConfig, depth: int) -> int:
    """How far after the row that predicts a token is the row from which a layer can read it."""
    return 0 if config.is_eagle and depth == 0 else 1  # EAGLE's first is given the next token


def guided_layers(config: DrafterConfig, step: int) -> range:
    """In the first layer a masked slot has nothing to search by."""
    offset = step if config.is_eagle else step + config.num_idle_slots
    is_masked = offset > 0 and config.algorithm != "eagle3"
    return range(1 if is_masked else 0, config.decoder.num_layers)


def misdirection(chains: Chains, step: int, config: DrafterConfig) -> Tensor:
    """For each chain, how little the copying heads attend to what its draft should copy."""
    num_heads, loss = count_copying_heads(config), torch.zeros_like(chains.going).float()
    for depth in guided_layers(config, step):
        sources = _find_sources(chains, step, lag_of(config, depth))
        by_answer = zip(chains.memories[depth].latest_weights, sources, strict=True)
        shares = torch.cat(
            [(weights * is_source[:, None]).sum(-1) for weights, is_source in by_answer], dim=1
        )
        shares = shares.transpose(0, 1).flatten(1)[:, :num_heads]
        loss = loss - (shares + 1e-6).log().sum(1) * (shares > 0).any(1)
    return loss / max(1, num_heads)


def _find_sources(chains: Chains, step: int, lag: int) -> list[Tensor]:
    """[chains, context rows] by answer: the rows with the true token, after the chain's others."""
    batch, sources = chains.batch, []
    texts = batch.next_tokens.split(batch.rows_by_answer)
    for starts, tokens in zip(batch.last_rows_by_answer(chains.going), texts, strict=True):
        repeats = _find_repeats(tokens, starts, step + 2)
        sources.append(functional.pad(repeats, (lag, 0))[:, : len(tokens)])
    return sources


def _find_repeats(tokens: Tensor, starts: Tensor, length: int) -> Tensor:
    """[starts, tokens]: where the `length` tokens from each start occur, by their last place."""
    runs = functional.pad(tokens, (length - 1, 0), value=-1).unfold(0, length, 1)
    return (runs[starts + length - 1, None] == runs).all(2)
