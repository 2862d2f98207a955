"""DSpark: one pass of a DFlash backbone over a block, then a cheap head from token to token.

The verifier's states become keys and values of every layer. The block is the anchor followed by
mask tokens, and slot k predicts the token k + 1 places after the anchor. The Markov head biases
each slot's logits by the token before it, and the confidence head says how likely it is to hold.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.drafter.checkpoint import DSparkConfig
from paradraft.errors import UserError
from paradraft.nn.backend import Backend, Span
from paradraft.nn.weights import Projection, WeightFiles, read_layers
from paradraft.sampling import Sampling
from paradraft.speculation.interface import Draft


class DSpark:
    def __init__(
        self,
        config: DSparkConfig,
        files: WeightFiles,
        backend: Backend,
        *,
        embedding: Tensor,
        output_head: Tensor,
        num_blocks: int,
    ) -> None:
        """`embedding` and `output_head` are the verifier's, for checkpoints without their own."""
        self.config = config
        self.backend = backend
        hidden, vocab = config.decoder.hidden_size, config.decoder.vocab_size
        draft_vocab, rank = config.draft_vocab_size, config.markov_rank
        epsilon = config.decoder.norm_epsilon

        def weight(name: str, *shape: int) -> Tensor:
            return files.read(f"{name}.weight", *shape)

        token_ids = _read_draft_vocabulary(files, draft_vocab, vocab)
        self._token_ids = token_ids.to(backend.device, torch.int32)
        self._token_of_column: list[int] = token_ids.tolist()
        if "embed_tokens.weight" in files:
            embedding = weight("embed_tokens", vocab, hidden)
        has_head = "lm_head.weight" in files
        head = weight("lm_head", draft_vocab, hidden) if has_head else output_head[token_ids]

        self._embedding = embedding.to(backend.device)
        self._fuse = backend.linear(
            Projection(weight("fc", hidden, len(config.tap_layers) * hidden))
        )
        self._context_norm = backend.rms_norm(weight("hidden_norm", hidden), epsilon)
        self._norm = backend.rms_norm(weight("norm", hidden), epsilon)
        self._head = backend.linear(Projection(head))
        markov_table = weight("markov_head.markov_w1", vocab, rank)
        self._markov_table = markov_table.to(backend.device, backend.dtype)
        self._markov = backend.linear(
            Projection(weight("markov_head.markov_w2", draft_vocab, rank))
        )
        self._confidence = backend.linear(
            Projection(
                weight("confidence_head.proj", 1, hidden + rank),
                files.read("confidence_head.proj.bias", 1),
            )
        )
        layers = read_layers(files, config.decoder, "")
        self._decoder = backend.decoder(config.decoder, layers, num_blocks)
        if unknown := files.unread - {"t2d"}:
            raise UserError(f"The drafter is not supported: it has the tensor {min(unknown)}.")

    def store_context(self, states: Tensor, spans: Sequence[Span]) -> None:
        features = states.flatten(1).to(self.backend.device, self.backend.dtype)
        self._decoder.store_context(self._context_norm(self._fuse(features)), spans)

    def draft(
        self, anchors: Sequence[int], blocks: Sequence[Span], samplings: Sequence[Sampling]
    ) -> list[Draft]:
        """Fills `blocks`, which are equally long and each begin at their anchor's position."""
        slots = self._run_backbone(anchors, blocks)
        num_slots = blocks[0].num_rows
        base_logits = self._head(slots).view(len(blocks), num_slots, -1)

        chains = [[anchor] for anchor in anchors]
        markov_states = []
        for slot in range(num_slots):
            markov_states.append(self._look_up(self._markov_table, [chain[-1] for chain in chains]))
            logits = self._markov(markov_states[-1]).add_(base_logits[:, slot])
            draws = [
                sampling.draw_at(block.position + slot + 1)
                for sampling, block in zip(samplings, blocks, strict=True)
            ]
            columns = self.backend.sample(logits, draws, self._token_ids)
            for chain, column in zip(chains, columns, strict=True):
                chain.append(self._token_of_column[column])

        evidence = torch.cat([slots, torch.stack(markov_states, dim=1).flatten(0, 1)], dim=1)
        confidences = self._confidence(evidence).sigmoid().view(-1, num_slots).tolist()
        return [Draft(chain[1:], row) for chain, row in zip(chains, confidences, strict=True)]

    def _run_backbone(self, anchors: Sequence[int], blocks: Sequence[Span]) -> Tensor:
        masks = [self.config.mask_token] * (blocks[0].num_rows - 1)
        tokens = [token for anchor in anchors for token in (anchor, *masks)]
        hidden, _ = self._decoder.forward(self._look_up(self._embedding, tokens), blocks)
        return self._norm(hidden)

    def _look_up(self, table: Tensor, tokens: list[int]) -> Tensor:
        rows = table.index_select(0, torch.tensor(tokens, device=self.backend.device))
        return rows.to(self.backend.dtype)


def _read_draft_vocabulary(files: WeightFiles, size: int, vocab_size: int) -> Tensor:
    """The verifier's id of each output. The file holds offsets, not ids."""
    token_ids = torch.arange(size)
    if size != vocab_size or "d2t" in files:
        token_ids += files.read("d2t", size).long()
    if token_ids.min() < 0 or token_ids.max() >= vocab_size:
        raise UserError("The drafter's d2t points outside the vocabulary.")
    return token_ids
