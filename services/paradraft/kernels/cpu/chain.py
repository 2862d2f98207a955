"""A chain of drafts in one call to the C kernels."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from paradraft.core.sampling import Draw
from paradraft.kernels.backend import ChainParts, Span
from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.decoder import CDecoder
from paradraft.kernels.cpu.layers import CLinear, CNorm, describe_draws
from paradraft.kernels.cpu.machine import Machine, address_of, check_memory


class CChain:
    def __init__(self, machine: Machine, parts: ChainParts) -> None:
        """The parts must be that machine's."""
        self._machine, self._decoder = machine, cast(CDecoder, parts.decoder)
        self._embedding = parts.embedding.bfloat16().contiguous()
        self._token_ids = parts.token_ids.to(torch.int32)
        head, width = cast(CLinear, parts.head).matrix, self._decoder.described.hidden_size
        norms = parts.token_norm, parts.state_norm, parts.final_norm
        self._chain = library.Chain(
            ctypes.pointer(self._decoder.described),
            head,
            address_of(self._embedding, len(self._embedding), width, dtype=torch.bfloat16),
            address_of(self._token_ids, head.num_outputs, dtype=torch.int32),
            *(cast(CNorm, norm).gains for norm in norms),
            parts.norm_before_residual,
            parts.norm_output,
        )
        self._check_tokens(self._token_ids.tolist())

    def __call__(
        self,
        states: Tensor,
        tokens: Sequence[int],
        spans: Sequence[Span],
        draws: Sequence[Draw],
        give_up_below: float,
    ) -> list[list[tuple[int, float]]]:
        self._check_tokens(tokens)
        num_drafts = len(draws) // len(spans)
        batch = self._decoder.describe_batch(spans, num_later_rows=num_drafts - 1)
        if len(tokens) != batch.num_rows:
            raise ValueError(f"expected {batch.num_rows} tokens, got {len(tokens)}")
        guesses = (library.Guess * len(draws))()
        num_made = self._machine.kernels.draft_chain(
            self._machine.pool,
            self._chain,
            batch,
            address_of(states, len(tokens), self._embedding.shape[1]),
            array("i", tokens).tobytes(),
            num_drafts,
            describe_draws(draws),
            guesses,
            give_up_below,
        )
        check_memory(num_made < 0)
        return [
            [(guess.token, guess.chance) for guess in guesses[first : first + num_made]]
            for first in range(0, len(guesses), num_drafts)
        ]

    def _check_tokens(self, tokens: Sequence[int]) -> None:
        if min(tokens) < 0 or max(tokens) >= self._embedding.shape[0]:
            raise ValueError(f"a token lies outside the vocabulary of {len(self._embedding)}")
