"""The drafter's arithmetic. A wrong drafter still gives the right text, so compare numbers."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache, Qwen3Config, Qwen3Model
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from paradraft.drafter.context_cache import ContextCache
from paradraft.drafter.local import LocalDrafter
from paradraft.errors import UserError
from paradraft.nn.backend import slots_of
from paradraft.sampling import Sampling
from paradraft.speculation.interface import Context, DraftRequest
from paradraft.training.answer_store import Answer
from paradraft.training.batches import pack
from support.models import (
    ALL_KERNELS,
    TINY,
    load_reference,
    make_backend,
    random_network,
    random_tokens,
    save_random_drafter,
    save_tiny_model,
)

TOKENS = random_tokens(random.Random(0), 151)
STATES = torch.randn(150, 2, TINY["hidden_size"], generator=torch.manual_seed(0)).bfloat16()


class Reference:
    """DSpark from Transformers' Qwen3 layers, with the context placed in their cache."""

    def __init__(self, config, tensors, model_folder):
        self.config = config
        self.tensors = {
            name: t.float() if t.is_floating_point() else t for name, t in tensors.items()
        }
        self.embedding = load_reference(model_folder).model.embed_tokens.weight
        self.model = Qwen3Model(Qwen3Config(**config["transformer_layer_config"]))
        missing, _ = self.model.requires_grad_(False).load_state_dict(self.tensors, strict=False)
        assert missing == ["embed_tokens.weight"]
        self.token_ids = torch.arange(len(tensors["d2t"])) + tensors["d2t"]

    def slots(self, positions):
        """The block after the states at `positions`."""
        anchor, width = positions[-1] + 1, self.model.config.hidden_size
        fused = STATES[positions].flatten(1).float() @ self.tensors["fc.weight"].T
        context = torch.rms_norm(fused, [width], self.tensors["hidden_norm.weight"], 1e-6)[None]
        rotation, cache = self.model.rotary_emb(context, torch.tensor([positions])), DynamicCache()
        for index, layer in enumerate(self.model.layers):
            attention, heads = layer.self_attn, (1, len(positions), -1, layer.self_attn.head_dim)
            keys = attention.k_norm(attention.k_proj(context).view(heads)).transpose(1, 2)
            values = attention.v_proj(context).view(heads).transpose(1, 2)
            cache.update(apply_rotary_pos_emb(keys, keys, *rotation)[1], values, index)

        places = torch.arange(len(positions) + 4)
        distance = (places[-4:, None] - places)[None, None]
        masks = {
            "full_attention": torch.ones_like(distance, dtype=torch.bool),
            "sliding_attention": (distance >= 0) & (distance < self.model.config.sliding_window),
        }
        return self.model(
            inputs_embeds=self.embedding[[TOKENS[anchor], *[self.config["mask_token_id"]] * 3]][
                None
            ],
            position_ids=torch.arange(anchor, anchor + 4)[None],
            attention_mask=masks,
            cache=cache,
        ).last_hidden_state[0]

    def heads(self, slots, previous_tokens):
        tensors = self.tensors
        markov = tensors["markov_head.markov_w1.weight"][previous_tokens]
        logits = slots @ tensors["lm_head.weight"].T
        logits += markov @ tensors["markov_head.markov_w2.weight"].T
        confidence = torch.cat([slots, markov], dim=1) @ tensors["confidence_head.proj.weight"][0]
        return logits, confidence + tensors["confidence_head.proj.bias"]

    def check(self, draft, positions, sampling):
        anchor = positions[-1] + 1
        logits, confidence = self.heads(self.slots(positions), [TOKENS[anchor], *draft.tokens[:3]])
        draws = [sampling.draw_at(anchor + 1 + slot) for slot in range(4)]
        columns = make_backend("torch").sample(logits, draws, self.token_ids)
        assert draft.tokens == self.token_ids[columns].tolist()
        assert draft.confidences == pytest.approx(confidence.sigmoid().tolist(), abs=1e-4)


def open_both(folder, model, kernels="auto"):
    config = json.loads((folder / "config.json").read_text())
    reference = Reference(config, load_file(folder / "model.safetensors"), model)
    return LocalDrafter(str(folder), str(model), make_backend(kernels)), reference


def context(sequence_id, start, end):
    return Context(sequence_id, start, STATES[start:end], TOKENS[start + 1 : end + 1])


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("second_layer", ["full_attention", "sliding_attention"])
def test_batched_rounds_match_the_reference(tmp_path, tiny_model, kernels, second_layer):
    save_random_drafter(tmp_path, tiny_model, layer_types=("sliding_attention", second_layer))
    drafter, reference = open_both(tmp_path, tiny_model, kernels)
    rng, ends, samplings = random.Random(0), [20, 70], [Sampling(), Sampling(0.8, 0.9, 20, seed=5)]
    drafter.extend([context(i, 0, end) for i, end in enumerate(ends)])
    for _ in range(15):
        starts, ends = ends, [end + rng.randint(1, 5) for end in ends]
        requests = [DraftRequest(context(i, starts[i], ends[i]), 4, samplings[i]) for i in (0, 1)]
        for draft, end, sampling in zip(drafter.draft(requests), ends, samplings, strict=True):
            reference.check(draft, list(range(end)), sampling)


def test_it_drafts_from_a_context_that_starts_late_and_has_a_gap(tiny_drafter, tiny_model):
    drafter, reference = open_both(tiny_drafter, tiny_model)
    drafter.extend([context(0, 50, 60)])
    (draft,) = drafter.draft([DraftRequest(context(0, 80, 83), 4, Sampling())])
    reference.check(draft, [*range(50, 60), *range(80, 83)], Sampling())


def test_training_computes_what_its_checkpoint_serves(tiny_model):
    config, network = random_network(tiny_model)
    reference = Reference(config, network.standard_tensors(), tiny_model)
    answer = Answer(0, 1, torch.tensor(TOKENS), torch.cat([STATES, STATES[:, :1]], dim=1))
    batch = pack([(answer, [3, 90, 91]), (answer, [60])], 4, torch.device("cpu"))
    for anchor, logits, confidence in zip([3, 90, 91, 60], *network(batch), strict=True):
        expected = reference.heads(
            reference.slots(list(range(anchor))), TOKENS[anchor : anchor + 4]
        )
        torch.testing.assert_close((logits, confidence), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_the_context_cache_keeps_the_newest_rows_and_loses_no_block(seed):
    rng, cache, stored, ends = random.Random(seed), ContextCache(8, max_context=50), {}, [0] * 6
    for _ in range(500):
        owner, num_rows = rng.randrange(6), rng.choice([1, 3, 45])
        start = ends[owner] = ends[owner] + rng.choice([0] * 20 + [7, 100])
        span = cache.append(owner, start, num_rows, scratch=4, busy={owner})
        slots = slots_of(span.blocks, 0, span.start + num_rows + 4)[:-4]
        stored |= {slot: (owner, start + row) for row, slot in enumerate(slots[span.start :])}
        ends[owner] += num_rows
        rows = [stored[slot] for slot in slots]
        assert rows == sorted(rows)
        assert {row[0] for row in rows} == {owner}
        assert len(rows) < 50 + 32
    cache.clear()
    assert cache.num_free == 8


def test_a_full_context_cache_never_takes_from_the_same_round():
    cache = ContextCache(2, max_context=64)
    assert cache.append(0, 0, 40, scratch=4, busy={0, 1})
    assert cache.append(1, 0, 10, scratch=4, busy={0, 1}) is None


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"hidden_size": 48}, "hidden size is 60, and the model's is 48"),
        ({"vocab_size": 300}, "vocabulary size"),
        ({"num_hidden_layers": 2}, "reads layer 3 of 2"),
    ],
)
def test_a_drafter_made_for_another_model_is_refused(tmp_path, tiny_drafter, other, named):
    with pytest.raises(UserError, match=named):
        LocalDrafter(str(tiny_drafter), str(save_tiny_model(tmp_path, "llama", **other)), None)


@pytest.mark.parametrize(
    ("changes", "extra_tensor", "named"),
    [
        ({"speculators_model_type": "eagle3"}, {}, "eagle3"),
        ({"markov_head_type": "rnn"}, {}, "rnn"),
        ({"paradraft_format_version": 2}, {}, "paradraft_format_version"),
        ({"block_size": 4.5}, {}, "4.5 is not a whole number"),
        ({"mask_token_id": 9999}, {}, "mask_token_id"),
        ({}, {"mlp_conv.weight": torch.zeros(1)}, "mlp_conv"),
        ({}, {"d2t": torch.full([100], 200)}, "d2t"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_name(
    tmp_path, tiny_drafter, tiny_model, changes, extra_tensor, named
):
    shutil.copytree(tiny_drafter, tmp_path, dirs_exist_ok=True)
    config = json.loads((tiny_drafter / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    tensors = load_file(tiny_drafter / "model.safetensors")
    save_file(tensors | extra_tensor, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=named):
        LocalDrafter(str(tmp_path), str(tiny_model), make_backend())


def test_a_drafter_for_other_weights_of_the_same_shape_gets_a_warning(
    tmp_path, tiny_drafter, tiny_model, caplog
):
    LocalDrafter(str(tiny_drafter), str(tiny_model), make_backend())
    assert "was made for" not in caplog.text
    LocalDrafter(str(tiny_drafter), str(save_tiny_model(tmp_path, "qwen3", seed=1)), make_backend())
    assert "was made for" in caplog.text
