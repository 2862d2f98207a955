"""DFlash, on random anchors: their blocks all go through one pass, and share the context."""

from torch import Tensor

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.network import Frozen, TrainableNetwork
from paradraft.training.data.batches import Batch
from paradraft.training.layers import RMSNorm


class DFlash(TrainableNetwork):
    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        embedding_scale = frozen.embedding.float().square().mean().sqrt().item()
        super().__init__(config, frozen, branch_scale=embedding_scale)
        self._embedding_scale = embedding_scale
        self.hidden_norm = RMSNorm(config.decoder.hidden_size, config.decoder.norm_epsilon)

    def forward(self, batch: Batch) -> Tensor:
        features = batch.features.to(self.frozen.head.dtype)
        context = self.hidden_norm(self._project_features(features))
        num_idle = self.config.num_idle_slots
        num_slots = num_idle + self.config.num_drafts
        tokens = batch.last_rows.new_full((len(batch.kept), num_slots), self.config.mask_token or 0)
        tokens[:, 0] = batch.next_tokens[batch.last_rows]

        slots, rows = self.frozen.embedding[tokens.flatten()], batch.chain_rows(range(num_slots))
        for layer in self.layers:
            inputs, remember = layer.input_layernorm(slots), layer.self_attn.remember
            memories = [remember(context, batch.context), remember(inputs, rows)]
            slots = layer(slots, inputs, rows, memories)
        return self.norm(slots.unflatten(0, tokens.shape)[:, num_idle:][batch.kept])
