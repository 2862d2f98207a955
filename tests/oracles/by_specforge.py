"""SpecForge's drafters. Rounds go through its training passes, which say what weights mean."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from safetensors.torch import load_file

sys.modules["specforge.core.loss"] = Mock()  # it needs Triton, and no loss is compared

from specforge.algorithms.common import dflash_family_model as blocks  # noqa: E402
from specforge.algorithms.eagle3 import model as eagle3  # noqa: E402
from specforge.algorithms.model_providers import resolve_eagle_capture_layers  # noqa: E402
from specforge.algorithms.peagle import model as peagle  # noqa: E402
from specforge.modeling import draft  # noqa: E402
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig  # noqa: E402
from specforge.training.model_utils import resolve_mask_token_id  # noqa: E402

NO_OVERRIDES = SimpleNamespace(model=SimpleNamespace(aux_hidden_state_layer_ids=None))


def make(config, token_ids):
    kind = draft.resolve_draft(config["architectures"][0])
    drafter = kind(kind.config_class.from_dict(config))
    if "draft_vocab_size" in config:
        drafter.d2t = torch.tensor(token_ids) - torch.arange(len(token_ids))
        drafter.t2d = torch.isin(torch.arange(config["vocab_size"]), torch.tensor(token_ids))
    if kind is draft.LlamaForCausalLMEagle3:
        del drafter.embed_tokens  # it is the verifier's, and the export for SGLang leaves it out
    return drafter


class Drafter:
    def __init__(self, folder, verifier, tokenizer):
        # Its from_pretrained would leave EAGLE-3's RoPE tables unset.
        config = AutoDraftModelConfig.from_file(folder / "config.json")
        self.network, self.verifier = AutoDraftModel.from_config(config).float().eval(), verifier
        tensors = load_file(folder / "model.safetensors")
        if isinstance(self.network, draft.LlamaForCausalLMEagle3):
            tensors.setdefault("embed_tokens.weight", verifier.get_input_embeddings().weight)
        self.network.load_state_dict(tensors)
        self.mask_token = resolve_mask_token_id(
            explicit=None,
            tokenizer=tokenizer,
            embedding_vocab_size=verifier.config.vocab_size,
            draft_model=self.network,
        )

    def run_round(self, states, tokens, anchor, num_drafts):
        network, tokens = self.network, torch.tensor([tokens])
        if isinstance(network, draft.DSparkDraftModel):
            features = draft.extract_context_feature(states, network.target_layer_ids)
            return self._run_dspark(features, tokens, anchor)
        layers = resolve_eagle_capture_layers(NO_OVERRIDES, network.config, self.verifier.config)
        shifted = tokens[:, 1:]
        inputs = {
            "input_ids": shifted,
            "hidden_states": draft.extract_context_feature(states, layers)[:, :-1],
            "attention_mask": torch.ones_like(shifted),
            "loss_mask": torch.ones_like(shifted)[..., None],
            "target": torch.zeros(*shifted.shape, network.vocab_size),
        }
        run = self._run_peagle if isinstance(network, draft.PEagleDraftModel) else self._run_eagle3
        return {"logits": run(inputs, anchor - 1, num_drafts)}

    def _run_eagle3(self, inputs, row, num_drafts):
        trainer = eagle3.OnlineEagle3Model(self.network, length=num_drafts)
        with patch.object(trainer, "_acc_and_loss", return_value=[0] * 7) as loss:
            trainer(**inputs)
        return torch.stack([call.kwargs["logits"][0, row] for call in loss.call_args_list])

    def _run_peagle(self, inputs, row, num_drafts):
        num_rows = inputs["input_ids"].shape[1]
        starts = torch.tensor([*range(num_rows), *[row] * (num_drafts - 1)])
        depths = torch.tensor([*[0] * num_rows, *range(1, num_drafts)])
        with (
            patch.object(peagle, "generate_cod_sample_indices", return_value=(starts, depths)),
            patch.object(peagle, "compute_peagle_metrics", return_value=(0, {})) as loss,
        ):
            peagle.OnlinePEagleModel(self.network, self.mask_token)(**inputs)
        return loss.call_args.kwargs["logits"][0, starts == row]

    def _run_dspark(self, features, tokens, anchor):
        network, head = self.network, self.verifier.lm_head
        trainer = blocks.OnlineDSparkModel(
            network,
            head,
            self.verifier.get_input_embeddings(),
            self.mask_token,
            network.block_size,
            attention_backend="sdpa",
        )
        trainer._sample_anchor_positions = lambda *_: (
            torch.tensor([[anchor]]),
            torch.ones(1, 1) > 0,
        )
        with patch.object(
            trainer, "_compute_dspark_loss", return_value=(0, {"accuracy": 0})
        ) as loss:
            trainer(tokens, features, torch.ones_like(tokens))
        slots, before = (loss.call_args.kwargs[key] for key in ("output_hidden", "prev_token_ids"))
        slots, before = slots[0], before[0, 0]
        outputs = {
            "logits": network.apply_logits_head(
                head(slots), prev_token_ids=before, hidden_states=slots
            ),
            "confidence_logits": network.predict_confidence(slots, prev_token_ids=before),
        }
        return {name: value for name, value in outputs.items() if value is not None}
