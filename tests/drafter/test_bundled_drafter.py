"""The drafter that comes with the package."""

import re

import pytest
from safetensors.torch import load_file

from paradraft.models.hub import BUNDLED, BUNDLED_FOLDER
from paradraft.text.prompt_files import Chat
from paradraft.text.served_model import ServedModel
from paradraft.training.evaluation import LoggedDrafter, roll_out
from support.models import make_engine, source_of


def test_the_bundled_drafter_is_small_and_standard():
    assert sum(path.stat().st_size for path in BUNDLED_FOLDER.iterdir()) <= 25e6
    names = {re.sub(r"\.\d+\.", ".N.", n) for n in load_file(BUNDLED_FOLDER / "model.safetensors")}
    layer = [f"self_attn.{part}_proj" for part in "qkvo"] + ["self_attn.q_norm", "self_attn.k_norm"]
    layer += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    layer += ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    modules = ["fc", "norm", "lm_head", *(f"layers.N.{module}" for module in layer)]
    assert names == {"d2t", "t2d", *(f"{module}.weight" for module in modules)}


@pytest.mark.parametrize("preamble", ["", "The weather was mild that week. " * 90], ids=len)
def test_the_bundled_drafter_is_accepted_at_every_position(smollm, preamble):
    questions = [
        "A baker sells 24 rolls a day for $2 each. How much does he earn in 5 days?",
        "Lena reads 15 pages an hour. How many hours does she need for 120 pages?",
    ]
    encode = ServedModel(source_of(smollm)).encode_chat
    prompts = [encode(Chat([{"role": "user", "content": preamble + text}])) for text in questions]
    engine = make_engine(smollm)
    drafter = LoggedDrafter(BUNDLED, source_of(smollm), engine.model.backend)
    engine.driver.install(drafter, use_lookup=False, fixed_length=drafter.spec.block_size)
    acceptance = roll_out(engine, drafter, prompts, max_tokens=80).acceptance_by_position
    assert 1 + sum(acceptance) > 2
    assert min(acceptance) > 0.05
