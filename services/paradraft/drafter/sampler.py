"""Draws a round's draft tokens from a network's logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from paradraft.core.sampling import Draw, Sampling
from paradraft.kernels.backend import Backend, FusedChain, Span
from paradraft.kernels.uploads import upload
from paradraft.speculation.interface import Distribution, Draft, DraftRequest

MAX_SUPPORT = 64  # of a distribution that travels. It is cut before the draw, which keeps it exact


class Sampler(Protocol):
    def draw(self, logits: Tensor) -> Tensor:
        """The next tokens of each sequence in turn, for which `logits` has equally many rows."""

    def temperatures(self) -> Tensor: ...


class DraftSampler:
    def __init__(
        self, requests: Sequence[DraftRequest], backend: Backend, token_ids: Tensor
    ) -> None:
        """`token_ids` (int32) are the verifier's ids of the logits' columns."""
        self._samplings = list(map(sampling_of, requests))
        self._requests = requests
        self._backend = backend
        self._token_ids = token_ids
        self._tokens: list[Tensor] = []  # [sequences, count] from each draw
        self._distributions: list[list[Distribution]] = [[] for _ in requests]

    @property
    def wants_distributions(self) -> bool:
        return any(request.wants_distributions for request in self._requests)

    def temperatures(self) -> Tensor:
        values = [sampling.temperature for sampling in self._samplings]
        return upload(values, self._backend.device, torch.float32)

    def draw_chains(
        self,
        chain: FusedChain,
        states: Tensor,
        tokens: Sequence[int],
        spans: Sequence[Span],
        num_drafts: int,
    ) -> list[Draft]:
        """In place of `draw` and `finish`."""
        draws = [
            request.sampling.draw_at(request.context.anchor + 1 + step)
            for step in range(num_drafts)
            for request in self._requests
        ]
        give_up_below = min(request.give_up_below for request in self._requests)
        chains = chain(states, tokens, spans, draws, give_up_below)
        return [
            Draft([token for token, _ in own], [chance for _, chance in own]).cut(
                request.num_tokens
            )
            for request, own in zip(self._requests, chains, strict=True)
        ]

    def draw(self, logits: Tensor) -> Tensor:
        count, draws = len(logits) // len(self._requests), list[Draw]()
        num_drawn = sum(drawn.shape[1] for drawn in self._tokens)
        for request, sampling in zip(self._requests, self._samplings, strict=True):
            draws += sampling.draws_from(request.context.anchor + 1 + num_drawn, count)
        columns = self._backend.sample(logits, draws, self._token_ids)
        tokens = self._token_ids.index_select(0, columns)
        self._tokens.append(tokens.view(-1, count))

        for index, request in enumerate(self._requests):
            if request.wants_distributions:
                rows = slice(index * count, (index + 1) * count)
                self._distributions[index] += (
                    describe_distribution(row, self._token_ids)
                    for row in self._backend.probabilities(logits[rows], draws[rows])
                )
        return tokens

    def finish(self, confidences: Tensor) -> list[Draft]:
        """`confidences` is [sequences, drafts]. Only here does a round wait for its device."""
        drafts = read_drafts(pack_drafts(self._tokens, confidences), self._requests)
        return [
            draft._replace(distributions=distributions[: len(draft.tokens)])
            for draft, distributions in zip(drafts, self._distributions, strict=True)
        ]


def pack_drafts(tokens: list[Tensor], confidences: Tensor) -> Tensor:
    """fp64 holds both exactly, so that one copy brings them."""
    return torch.stack([torch.cat(tokens, 1).double(), confidences.double()])


def read_drafts(packed: Tensor, requests: Sequence[DraftRequest]) -> list[Draft]:
    """Any further sequences are padding. `tolist` waits without the GIL, which a link may need."""
    return [
        Draft([*map(int, tokens[: request.num_tokens])], chances[: request.num_tokens])
        for request, tokens, chances in zip(requests, *packed.tolist(), strict=False)
    ]


def sampling_of(request: DraftRequest) -> Sampling:
    sampling = request.sampling
    if not request.wants_distributions:
        return sampling
    return replace(sampling, top_k=min(sampling.top_k or MAX_SUPPORT, MAX_SUPPORT))


def describe_distribution(probabilities: Tensor, token_ids: Tensor | None = None) -> Distribution:
    columns = probabilities.nonzero()[:, 0]
    tokens = columns if token_ids is None else token_ids[columns]
    return Distribution(tokens.tolist(), probabilities[columns].tolist())
