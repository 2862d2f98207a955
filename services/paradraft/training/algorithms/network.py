"""What the algorithms share in training, where the verifier's own head is the teacher.

Fixed scales for each feature channel and for what the layers add help a network to learn. They fold
into standard weights on saving.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from paradraft.drafter.config import DrafterConfig
from paradraft.training import objective
from paradraft.training.data.batches import Batch, Chains
from paradraft.training.layers import Layer, RMSNorm, project
from paradraft.training.objective import Lesson, Score


class Teacher(NamedTuple):
    """The end of the verifier."""

    norm_gain: Tensor
    norm_epsilon: float
    head: Tensor  # the draft vocabulary's rows
    logit_cap: float | None = None


class Frozen(NamedTuple):
    """What a drafter is given and never trains."""

    embedding: Tensor
    head: Tensor
    token_ids: Tensor  # of the head's rows
    feature_scales: Tensor
    teacher: Teacher


class TrainableNetwork(nn.Module, ABC):
    max_anchors = 64  # of an answer. More would share the context's cost, fewer vary a batch more

    def __init__(self, config: DrafterConfig, frozen: Frozen, branch_scale: float = 1.0) -> None:
        super().__init__()
        self.config = config
        self.frozen = frozen
        decoder = config.decoder
        self.fc = nn.Linear(config.feature_width, decoder.hidden_size, bias=False)
        layers = (
            Layer(decoder, mask, config.attention_width(depth), branch_scale)
            for depth, mask in enumerate(decoder.layers)
        )
        self.layers = cast(Sequence[Layer], nn.ModuleList(layers))
        self.norm = RMSNorm(decoder.hidden_size, decoder.norm_epsilon)
        spread = frozen.head.float().var(0, correction=0).sum().sqrt().item() or 1
        nn.init.constant_(self.norm.weight, 1 / spread)  # so that the first logits are of unit size

        self._column_of_token = frozen.token_ids.new_full([decoder.vocab_size], -1)
        self._column_of_token[frozen.token_ids] = torch.arange(len(frozen.head)).to(
            frozen.token_ids
        )
        self._scales: dict[str, Tensor | float] = {
            name: branch_scale
            for name in self.state_dict()
            if "o_proj" in name or "down_proj" in name
        }
        self._scales["fc.weight"] = frozen.feature_scales

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The normed output for each kept draft, anchor by anchor."""

    def autocast(self) -> torch.autocast:
        """What every pass runs under."""
        head = self.frozen.head
        return torch.autocast(
            head.device.type, torch.bfloat16, enabled=head.dtype == torch.bfloat16
        )

    def choose_chains(self, anchors: range, rng: random.Random) -> Chains:
        """Random anchors, so that a pass costs little more for a long answer than for a short."""
        chosen = rng.sample(anchors, min(len(anchors), self.max_anchors))
        return dict.fromkeys(chosen, self.config.num_drafts)

    def logits(self, outputs: Tensor, batch: Batch) -> Tensor:
        return project(outputs, self.frozen.head)

    def score(self, batch: Batch, progress: float) -> Score:
        """`progress` is the share of the run that is done."""
        logits, lesson = self.logits(self(batch), batch), self._teach(batch)
        losses = lesson.cross_entropy(objective.sharpen(logits))
        return objective.weigh(losses, lesson.hits(logits), batch.kept)

    @torch.no_grad()
    def standard_tensors(self) -> dict[str, Tensor]:
        """The same function, as the trained tensors of a Speculators checkpoint."""
        return {name: value * self._scales.get(name, 1) for name, value in self.named_parameters()}

    @torch.no_grad()
    def load_standard_tensors(self, tensors: dict[str, Tensor]) -> None:
        for name, value in self.named_parameters():
            value.copy_(tensors[name].to(value) / self._scales.get(name, 1))

    def _project_features(self, features: Tensor) -> Tensor:
        return project(features, self.fc.weight * self.frozen.feature_scales)

    @torch.no_grad()
    def _teach(self, batch: Batch) -> Lesson:
        gain, epsilon, head, cap = self.frozen.teacher
        draft_rows = batch.draft_rows[batch.kept]
        rows, row_of_draft = draft_rows.unique(return_inverse=True)
        normed = functional.rms_norm(batch.final_states[rows].float(), [len(gain)], gain, epsilon)
        logits = project(normed.to(head.dtype), head)
        if cap:
            logits = cap * (logits / cap).tanh()
        probabilities = logits.div_(objective.TEMPERATURE).softmax(1).index_select(0, row_of_draft)
        return Lesson(probabilities, self._column_of_token[batch.next_tokens[draft_rows]])
