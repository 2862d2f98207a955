"""What the algorithms share in training, where the verifier's own head is the teacher.

Fixed scales for each feature channel and for what the layers add help a network to learn. They fold
into standard weights on saving.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from paradraft.drafter.config import DrafterConfig
from paradraft.training import copying, objective
from paradraft.training.chains import Chains
from paradraft.training.data.batches import Batch
from paradraft.training.layers import Layer
from paradraft.training.modules import Linear, RMSNorm, project
from paradraft.training.objective import Lesson, Marks, Score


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
    loudness: float = 1.0  # of what a block drafter's layers add, against the embedding


class TrainableNetwork(nn.Module, ABC):
    def __init__(self, config: DrafterConfig, frozen: Frozen, branch_scale: float = 1.0) -> None:
        super().__init__()
        self.config = config
        self.frozen = frozen
        decoder = config.decoder
        self.fc = Linear(config.feature_width, decoder.hidden_size, bias=False)
        layers = (
            Layer(decoder, layer, config.attention_width(depth), branch_scale)
            for depth, layer in enumerate(decoder.layers)
        )
        self.layers = cast(Sequence[Layer], nn.ModuleList(layers))
        self.norm = RMSNorm(decoder.hidden_size, decoder.norm_epsilon)
        spread = frozen.head.float().var(0, correction=0).sum().sqrt().item() or 1
        nn.init.constant_(self.norm.weight, 1 / spread)  # so that the first logits are of unit size

        self.column_of_token = frozen.token_ids.new_full([decoder.vocab_size], -1)
        self.column_of_token[frozen.token_ids] = torch.arange(len(frozen.head)).to(frozen.token_ids)
        self._scales: dict[str, Tensor | float] = {
            name: branch_scale
            for name in self.state_dict()
            if "o_proj" in name or "down_proj" in name
        }
        self._scales["fc.weight"] = frozen.feature_scales

    @abstractmethod
    def read_context(self, batch: Batch) -> Chains: ...

    @abstractmethod
    def draft(self, chains: Chains, step: int) -> Tensor:
        """The normed output of each chain that is going. Steps come in order."""

    def forward(self, batch: Batch) -> Iterator[tuple[Chains, Tensor]]:
        """Each step in turn, for every chain whose answer reaches that far."""
        chains = self.read_context(batch)
        for step in range(self.config.num_drafts):
            chains.keep(batch.has_draft[chains.going, step].nonzero()[:, 0])
            yield chains, self.draft(chains, step)

    def autocast(self) -> torch.autocast:
        """What every pass runs under."""
        head = self.frozen.head
        return torch.autocast(
            head.device.type, torch.bfloat16, enabled=head.dtype == torch.bfloat16
        )

    def logits(self, outputs: Tensor, previous_tokens: Tensor, scale: float = 1) -> Tensor:
        """The `scale` is put on the outputs, which are far fewer than the logits."""
        return project(outputs * scale, self.frozen.head)

    def score(self, batch: Batch, *, guides_copying: bool = False) -> Score:
        chains, lesson, marks = self.read_context(batch), self._teach(batch), list[Marks]()
        chance = torch.Generator().manual_seed(int(batch.last_rows.sum()))  # so that runs resume
        for step in range(self.config.num_drafts):
            if step:
                chains.thin_out(step, marks[-1].hits, chance)
            if not len(chains.going):
                break
            outputs, own = self.draft(chains, step), lesson.select((chains.going, step))
            marks.append(self._mark(outputs, chains.previous_tokens(step), own))
            if guides_copying:
                guidance = copying.WEIGHT * copying.misdirection(chains, step, self.config)
                marks[-1] = marks[-1]._replace(losses=marks[-1].losses + guidance)
        return Score(torch.cat([one.losses for one in marks]).mean(), marks[0].hits.float().mean())

    @torch.no_grad()
    def standard_tensors(self) -> dict[str, Tensor]:
        """The same function, as the trained tensors of a Speculators checkpoint."""
        return {name: value * self._scales.get(name, 1) for name, value in self.named_parameters()}

    @torch.no_grad()
    def load_standard_tensors(self, tensors: dict[str, Tensor]) -> None:
        for name, value in self.named_parameters():
            value.copy_(tensors[name].to(value) / self._scales.get(name, 1))

    def _mark(self, outputs: Tensor, previous_tokens: Tensor, lesson: Lesson) -> Marks:
        logits = self.logits(outputs, previous_tokens, 1 / objective.TEMPERATURE)
        return objective.mark(logits, lesson)

    def _project_features(self, features: Tensor) -> Tensor:
        return self.fc(features * self.frozen.feature_scales.to(features.dtype))

    @torch.no_grad()
    def _teach(self, batch: Batch) -> Lesson:
        """[anchors, drafts, ...]"""
        gain, epsilon, head, cap = self.frozen.teacher
        rows, row_of_draft = batch.draft_rows.unique(return_inverse=True)
        normed = functional.rms_norm(batch.final_states[rows].float(), [len(gain)], gain, epsilon)
        logits = project(normed.to(head.dtype), head)
        if cap:
            logits = cap * (logits / cap).tanh()
        answered = self.column_of_token[batch.next_tokens[rows]]
        return objective.teach(logits, answered).select(row_of_draft)
