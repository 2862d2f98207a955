"""Qwen3.5's MTP head and DeepSpec's DSpark for Gemma 4, against Transformers' own layers."""

import json
import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from paradraft import LLM
from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.core.settings.services import ServeSettings
from paradraft.drafter.checkpoint import read_checkpoint
from paradraft.drafter.export import export
from paradraft.drafter.local import LocalDrafter
from paradraft.models import open_model
from paradraft.runtime.default_drafter import default_drafter
from paradraft.speculation.interface import Context, DraftRequest
from paradraft.speculation.states import StateRows
from support.families import FAMILIES, F, convert, make_mtp_model
from support.models import (
    TINY,
    VOCAB_SIZE,
    load_reference,
    make_backend,
    random_tokens,
    randomize_gains_and_biases,
    save_changed,
)

TOKENS = random_tokens(random.Random(0), 51)


def draft(source, model, states, kernels):
    """After a context that came in two parts."""
    drafter = LocalDrafter(
        str(source), open_model(str(model)), make_backend(kernels), is_exact=True
    )
    drafter.extend([Context(0, 0, StateRows.of(states[:45]), TOKENS[1:46])])
    context = Context(0, 45, StateRows.of(states[45:]), TOKENS[46:])
    return drafter.draft([DraftRequest(context, 4, Sampling())])[0]


def assert_drafts(found, logits):
    assert found.tokens == logits.argmax(1).tolist()
    assert found.confidences == pytest.approx(logits.softmax(1).amax(1).tolist(), rel=2e-3)


def random_states(num_taps):
    torch.manual_seed(0)
    return (3 * torch.randn(len(TOKENS) - 1, num_taps, TINY["hidden_size"])).bfloat16()


@pytest.fixture(scope="module")
def qwens(family, tmp_path_factory):
    root = tmp_path_factory.mktemp("qwens")
    convert(*(shutil.copytree(family(name), root / name) for name in ("qwen3.5", "qwen3.5-moe")))
    return root


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_an_mtp_head_chains_its_layer(qwens, name):
    model, head, states = (
        load_reference(qwens / name),
        make_mtp_model(qwens / name),
        random_states(1),
    )
    previous, tokens, logits = model.model.norm(states[:, 0].float()), TOKENS[1:], []
    for _ in range(4):
        embedded = head.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor(tokens)))
        rows = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(previous)], dim=1))
        last = head(inputs_embeds=rows[None], use_cache=False).last_hidden_state[0, -1:]
        logits.append(model.lm_head(last))
        previous, tokens = torch.cat([previous, last]), [*tokens, int(logits[-1].argmax())]
    for path, kernels in [(name, "auto"), (name, "torch"), (f"{name}.gguf", "auto")]:
        assert_drafts(draft("mtp", qwens / path, states, kernels), torch.cat(logits))


def test_the_head_is_the_default_only_where_the_weights_have_it(qwens, tmp_path):
    def drop_head(tensors):
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]

    headless = save_changed(tmp_path, qwens / "qwen3.5", drop_head)
    models = qwens / "qwen3.5", qwens / "qwen3.5-moe.gguf", headless
    found = [default_drafter(ServeSettings(model=str(model))).source for model in models]
    assert found == ["mtp", "mtp", "lookup"]
    with pytest.raises(UserError, match="needs an MTP head"):
        LLM(str(headless), drafter="mtp")
    with pytest.raises(UserError, match="cannot be trained or exported"):
        export("mtp", str(models[0]), tmp_path / "out")


def save_gemma_dspark(folder):
    """Its layers are a Gemma 4 model's."""
    options = TINY | FAMILIES["gemma4"][1] | {"num_hidden_layers": 2, "layer_types": [F, F]}
    torch.manual_seed(2)
    network = transformers.AutoModelForCausalLM.from_config(
        transformers.Gemma4TextConfig(**options)
    )
    body, width = network.model, TINY["hidden_size"]
    body.fc, body.hidden_norm = (
        torch.nn.Linear(2 * width, width, bias=False),
        type(body.norm)(width),
    )
    body.markov_head = torch.nn.ModuleDict(
        {
            "markov_w1": torch.nn.Embedding(VOCAB_SIZE, 5),
            "markov_w2": torch.nn.Linear(5, VOCAB_SIZE, bias=False),
        }
    )
    randomize_gains_and_biases(network)
    save_file(
        body.state_dict() | {"lm_head.weight": network.lm_head.weight.clone()},
        folder / "model.safetensors",
    )
    own = {"architectures": ["Gemma4DSparkModel"], "model_type": "gemma4_text", "block_size": 4}
    own |= {
        "target_layer_ids": [0, 2],
        "mask_token_id": 4,
        "markov_rank": 5,
        "enable_confidence_head": False,
    }
    (folder / "config.json").write_text(json.dumps(options | own))
    return network.requires_grad_(False)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_gemmas_dspark_attends_to_the_context_through_gemmas_layers(family, tmp_path, kernels):
    network, states = save_gemma_dspark(tmp_path), random_states(2)
    body, count = network.model, len(states)
    context = body.hidden_norm(body.fc(states.flatten(1).float()))
    for layer in body.layers:  # every layer's attention reads the same context
        layer.input_layernorm.register_forward_hook(
            lambda _, __, rows: torch.cat([context[None], rows[:, count:]], dim=1)
        )
    tokens, sees_all = torch.tensor([[*TOKENS, 4, 4, 4]]), torch.zeros(1, 1, count + 4, count + 4)
    logits = network(tokens, attention_mask={F: sees_all}, use_cache=False).logits[0, count:]
    previous = tokens[0, count]
    for row in logits:  # after the cap
        row += body.markov_head.markov_w2(body.markov_head.markov_w1(previous))
        previous = row.argmax()
    assert_drafts(draft(tmp_path, family("gemma4"), states, kernels), logits)


def test_gemmas_dspark_is_neither_trained_nor_exported(family, tmp_path):
    save_gemma_dspark(tmp_path)
    with pytest.raises(UserError, match="Gemma 4's layers can be served"):
        read_checkpoint(str(tmp_path), open_model(str(family("gemma4")))).config.require_trainable()
    with pytest.raises(UserError, match="Gemma 4's layers has no other format"):
        export(str(tmp_path), str(family("gemma4")), tmp_path / "out")
