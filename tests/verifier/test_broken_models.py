"""Logits that are NaN fail their own request, and no other."""

import random

import pytest
import torch

from paradraft.core.errors import BrokenModelError
from paradraft.core.generation import Request
from support.drafters import ScriptedDrafter
from support.models import ALL_KERNELS, add, generate, make_engine, save_changed
from support.processes import TEXT, serving

CURSED = 7


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    def curse(tensors):
        tensors["model.embed_tokens.weight"][CURSED] = torch.nan

    return save_changed(tmp_path_factory.mktemp("cursed"), tiny_model, curse)


def run(engine, requests):
    outputs = []
    for number, request in enumerate(requests):
        add(engine, number, request)
    while engine.num_unfinished:
        engine.step(outputs.extend)
    return [[one for one in outputs if one.sequence_id == n] for n in range(len(requests))]


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_it_harms_neither_its_batch_nor_the_next_to_use_its_blocks(model, tiny_model, kernels):
    sound = Request(prompt=[20, 21, 22], max_tokens=8, ignore_eos=True)
    (expected,) = generate(make_engine(tiny_model, kernels), [sound])
    assert CURSED not in expected
    engine = make_engine(model, kernels, num_blocks=3, enable_prefix_caching=False)
    for fields in [{"max_tokens": 5}, {"max_tokens": 0, "num_prompt_logprobs": 1}]:
        (failed,), beside = run(engine, [Request(prompt=[9, CURSED] * 20, **fields), sound])
        assert (type(failed.error), failed.tokens) == (BrokenModelError, [])
        assert [token for output in beside for token in output.tokens] == expected
        assert generate(engine, [sound] * 3) == [expected] * 3


def test_a_rejected_draft_cannot_bring_it_about(model, tiny_model):
    request = Request(prompt=[20, 21, 22], max_tokens=8, ignore_eos=True)
    engine, rng = make_engine(model), random.Random(0)
    drafter = ScriptedDrafter(lambda *_: [rng.choice([CURSED, 9])])
    engine.driver.install(drafter, use_lookup=False, fixed_length=1)
    assert generate(engine, [request]) == generate(make_engine(tiny_model), [request])
    assert engine.stats.drafts > 0


@pytest.mark.parametrize("name", ["lm_head.weight", "model.norm.weight"])
def test_the_last_layers_count_too(tmp_path, tiny_model, name):
    save_changed(tmp_path, tiny_model, lambda tensors: tensors[name][3:4].fill_(torch.nan))
    ((output,),) = run(make_engine(tmp_path), [Request(prompt=[1], max_tokens=3)])
    assert isinstance(output.error, BrokenModelError)


def test_a_client_gets_a_500_with_the_cause_which_is_counted(model):
    with serving(model) as server:
        response = server.http.post(TEXT, json={"prompt": [CURSED], "logprobs": 1})
        assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
        assert "logits are NaN" in response.json()["error"]["message"]
        *_, last = server.chunks(TEXT, prompt=[1], logit_bias={CURSED: 100})
        assert last["error"]["code"] == "nan_logits"
        assert server.metric("paradraft:failed_requests_total", reason="nan_logits") == 2
        assert server.post(TEXT, prompt=[1], max_tokens=1)["usage"]["completion_tokens"] == 1
