"""DSpark for training: the network of drafter/dspark.py, taught by the verifier's own head.

Three things help it learn, and fold into standard weights on saving: a fixed scale for each
feature channel, a fixed scale for what the layers add, and a Markov table built on the verifier's
embedding, so that a token which training never met still gets a useful row.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from paradraft.drafter.checkpoint import DSparkConfig
from paradraft.training.backbone import Layer, RMSNorm
from paradraft.training.batches import Batch


class Frozen(NamedTuple):
    """What the drafter takes from the verifier and its answers, and never trains."""

    embedding: Tensor
    final_norm: Tensor
    head: Tensor  # the draft vocabulary's rows
    token_ids: Tensor  # of those rows, ascending
    feature_scales: Tensor


class Prediction(NamedTuple):
    logits: Tensor  # [anchors, block_size, draft vocabulary]
    confidence_logits: Tensor  # [anchors, block_size]


class DSparkNetwork(nn.Module):
    def __init__(self, config: DSparkConfig, frozen: Frozen) -> None:
        super().__init__()
        self.config = config
        self.frozen = frozen
        decoder, rank = config.decoder, config.markov_rank
        hidden = decoder.hidden_size
        self._embedding_scale = frozen.embedding.float().square().mean().sqrt().item()

        self.fc = nn.Linear(len(config.tap_layers) * hidden, hidden, bias=False)
        self.hidden_norm = RMSNorm(hidden, decoder.norm_epsilon)
        self.layers = nn.ModuleList(Layer(decoder, m, self._embedding_scale) for m in decoder.masks)
        self.norm = RMSNorm(hidden, decoder.norm_epsilon)
        self.markov_projection = nn.Linear(hidden, rank, bias=False)
        self.markov_offsets = nn.Embedding(decoder.vocab_size, rank)
        self.markov_output = nn.Linear(rank, config.draft_vocab_size, bias=False)
        self.confidence = nn.Linear(hidden + rank, 1)
        spread = frozen.head.float().var(0).sum().sqrt().item()
        nn.init.constant_(self.norm.weight, 1 / spread)  # so that the first logits are of unit size
        for layer in (self.markov_offsets, self.markov_output, self.confidence):
            nn.init.zeros_(layer.weight)

    def forward(self, batch: Batch) -> Prediction:
        frozen, dtype = self.frozen, self.frozen.head.dtype
        context = self.encode_context(batch.features.to(dtype))
        tokens = batch.previous_tokens.clone()
        tokens[:, 1:] = self.config.mask_token
        slots = frozen.embedding[tokens.flatten()]
        for layer in self.layers:
            slots = layer(slots, context, batch)

        markov_states = self._markov_states(batch.previous_tokens.flatten()).to(dtype)
        slots = self.norm(slots)
        logits = torch.addmm(self.markov_output(markov_states), slots, frozen.head.T)
        confidence_logits = self.confidence(torch.cat([slots, markov_states], dim=1))
        return Prediction(logits.view(*tokens.shape, -1), confidence_logits.view(tokens.shape))

    def encode_context(self, features: Tensor) -> Tensor:
        scaled_weight = self.fc.weight * self.frozen.feature_scales
        return self.hidden_norm(functional.linear(features, scaled_weight))

    @torch.no_grad()
    def teacher_logits(self, final_states: Tensor) -> Tensor:
        frozen, epsilon = self.frozen, self.config.decoder.norm_epsilon
        gain = frozen.final_norm.float()
        normed = functional.rms_norm(final_states.float(), [len(gain)], gain, epsilon)
        return functional.linear(normed.to(frozen.head.dtype), frozen.head)

    @torch.no_grad()
    def standard_tensors(self) -> dict[str, Tensor]:
        """The same function, as the tensors of a Speculators checkpoint."""
        frozen, vocab_size = self.frozen, self.config.decoder.vocab_size
        every_token = torch.arange(vocab_size, device=frozen.head.device)
        tensors = {
            "fc.weight": self.fc.weight * frozen.feature_scales,
            "hidden_norm.weight": self.hidden_norm.weight,
            "norm.weight": self.norm.weight,
            "lm_head.weight": frozen.head,
            "markov_head.markov_w1.weight": self._markov_states(every_token),
            "markov_head.markov_w2.weight": self.markov_output.weight,
            "confidence_head.proj.weight": self.confidence.weight,
            "confidence_head.proj.bias": self.confidence.bias,
        }
        for name, tensor in self.layers.state_dict(prefix="layers.").items():
            ends_branch = name.endswith(("o_proj.weight", "down_proj.weight"))
            tensors[name] = tensor * self._embedding_scale if ends_branch else tensor
        if len(frozen.token_ids) < vocab_size:
            tensors["d2t"] = frozen.token_ids - every_token[: len(frozen.token_ids)]
            tensors["t2d"] = torch.isin(every_token, frozen.token_ids)
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def _markov_states(self, tokens: Tensor) -> Tensor:
        embedded = self.frozen.embedding[tokens].float() / self._embedding_scale
        return self.markov_projection(embedded) + self.markov_offsets(tokens)
