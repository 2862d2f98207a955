"""What the vLLM engine has that needs no vLLM. tests/with_vllm has the rest."""

import json
import random
from importlib.metadata import requires

import pytest
import torch
from safetensors.torch import load_file, save_file

from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.drafter.checkpoint import read_checkpoint
from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.worker import serving
from paradraft.learning.folder import Folder
from paradraft.runtime.engine import taps_of_versions
from paradraft.speculation.control.budget import ByWidth
from paradraft.speculation.control.policy import FixedLength
from paradraft.speculation.driver import Driver
from paradraft.speculation.interface import Brief
from paradraft.speculation.states import StateRows
from paradraft.verifier.vllm import releases
from paradraft.verifier.vllm.handshake import learn_taps
from paradraft.verifier.vllm.loading import plan_widths
from paradraft.verifier.vllm.options import PluginOptions, draft_widths
from paradraft.verifier.vllm.state_cache import StateCache, extend_keys
from paradraft.verifier.vllm.step_reading import Stepped
from paradraft.verifier.vllm.tracker import SequenceTracker, Settings
from support.models import make_engine, source_of
from support.processes import run_here


def rows_of(values):
    return StateRows.of(torch.tensor(values).bfloat16().view(-1, 1, 1))


@pytest.mark.parametrize(
    ("why", "expected"), [("", [0, 1, 2, 3, 4]), ("pause", [4]), ("request", [])]
)
def test_the_states_of_answers_are_kept_only_if_a_round_may_need_them(why, expected):
    driver, cache = Driver(100, lambda: FixedLength(1)), StateCache(16, 1, 1, torch.device("cpu"))
    driver.install(None, use_lookup=True)
    tracker, tokens, keys = SequenceTracker(driver, [0, 1], [1], cache), [*range(10, 16)], []
    rest = None, Brief(), frozenset(), "none", True
    tracker.add("a", tokens[:2], 0, Settings(Sampling(), 99, why != "request", *rest))
    for start, end in [(0, 2), (2, 3), (3, 4), (4, 5)]:
        driver.speculator.policy.wants_states = why != "pause" or start == 4
        stepped = Stepped("a", 0, start, tokens[start:end], tokens[end], 0, start > 0, 0)
        tracker.step([stepped], rows_of(range(start, end)).table, 1)
    extend_keys(keys, tokens[:5])
    assert cache.read(keys[:2]).copy().flatten().tolist() == [0, 1]
    assert cache.read(keys).copy().flatten().tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_the_state_cache_gives_true_states_and_keeps_the_latest(seed):
    rng, cache = random.Random(seed), StateCache(16, 1, 1, torch.device("cpu"))
    for _ in range(300):
        tokens, keys = [rng.randrange(2) for _ in range(rng.randint(1, 7))], []
        extend_keys(keys, tokens[:2])
        extend_keys(keys, tokens)
        truth = [int("1" + "".join(map(str, tokens[: i + 1])), 2) for i in range(len(tokens))]
        start = rng.randrange(len(tokens))
        cache.renew(keys[:start])
        cache.write(keys[start:], rows_of(truth[start:]))
        found = cache.read(keys).copy().flatten().tolist()
        assert len(found) >= len(tokens) - start
        assert found == truth[-len(found) :]
    assert len(cache._number_of) <= 16


def test_a_prefix_in_use_stays_in_the_state_cache():
    cache = StateCache(16, 1, 1, torch.device("cpu"))
    cache.write([-1, -2], rows_of([1, 1]))
    for key in range(99):
        cache.write([key], rows_of([0]))
        cache.renew([-1, -2])
    assert cache.read([-1, -2]).copy().flatten().tolist() == [1, 1]


@pytest.mark.parametrize(("row_seconds", "width"), [(0.001, 4), (0.05, 2), (0.2, 1), (0.9, 0)])
def test_a_whole_batch_takes_the_width_that_pays_with_its_padding(row_seconds, width):
    rows, survivals = ByWidth([0, 1, 2, 4]), [[0.9, 0.5, 0.1], [0.7, 0.1], []]
    budget, _ = rows.best_budget(survivals, 3, lambda n: 1.6 + row_seconds * n)
    assert (budget, rows.share_out(survivals, budget)) == (3 * width, [width] * 3)


def test_a_drafter_borrows_from_a_multimodal_verifier(tiny_model, tiny_drafter, tmp_path):
    config = json.loads((tiny_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "text_config": config}))
    tensors = load_file(tiny_model / "model.safetensors")
    nested = {name.replace("model.", "model.language_model."): tensors[name] for name in tensors}
    save_file(nested, tmp_path / "model.safetensors")
    plain, ours = (
        read_checkpoint(str(tiny_drafter), source_of(one)) for one in (tiny_model, tmp_path)
    )
    assert ours.model_fingerprint == plain.model_fingerprint
    assert ours.tensors["embed_tokens.weight"].equal(plain.tensors["embed_tokens.weight"])


def test_the_extra_installs_a_release_that_is_supported_and_another_is_refused(monkeypatch):
    (extra,) = [one for one in requires("paradraft") if one.startswith("vllm")]
    assert f"<={releases.RELEASES[-1]}" in extra
    assert f">={releases.RELEASES[0]}" in extra
    monkeypatch.setattr(releases, "version", lambda _: "0.36.0+cu130")
    assert releases.check_release() == "0.36.0"
    monkeypatch.setattr(releases, "version", lambda _: "0.35.1")
    with pytest.raises(UserError, match=r"needs vLLM 0\.35\.0 or 0\.36\.0, and finds 0\.35\.1"):
        releases.check_release()


def test_a_small_budget_of_rows_narrows_drafts_before_it_leaves_sequences_out():
    assert plan_widths(7, 256, 256) == [(1, 32, 7), (33, 51, 4), (52, 128, 1), (129, 256, 0)]
    assert plan_widths(7, 4, 6) == [(1, 1, 4), (2, 3, 1), (4, 4, 0)]


@pytest.mark.parametrize("max_sequences", [32, 256, 1024])
@pytest.mark.parametrize("widest", [1, 3, 7, 16])
def test_every_width_has_batches_and_leaves_rows_for_prompts(widest, max_sequences):
    schedule = plan_widths(widest, max_sequences, 1024)
    by_batch = [width for first, last, width in schedule for _ in range(first, last + 1)]
    assert len(by_batch) == max_sequences
    assert sorted(set(by_batch)) == draft_widths(widest)
    assert by_batch[:29] == [widest] * 29
    assert max(batch * (1 + width) for batch, width in enumerate(by_batch, 1)) <= 1024


@pytest.mark.parametrize("options", [{"drafter_adress": "a:1"}, {"transport": "mpi"}], ids=str)
def test_a_wrong_option_of_the_plugin_is_named(options):
    with pytest.raises(UserError, match=min(options)):
        PluginOptions.parse(options)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve --tensor-parallel-size 2", "needs --engine vllm"),
        ("train --prompts a --out b --engine-arg a", "needs --engine vllm"),
        ("serve --kv-cache-dtype fp8", "int8_per_token_head. Others need --engine vllm"),
        ("serve --engine vllm --max-token-gap-ms 90", "needs --engine native"),
        ("serve --engine vllm --drafter-in-process", "needs --engine native"),
        ("serve --engine vllm --draft-sample-method probabilistic", "needs --engine native"),
        ("serve --engine vllm --drafter lookup --threads 2", "needs --engine native"),
        ("verifier --engine vllm --drafter bundled", "needs --engine native"),
        ("serve --drafter lookup --drafter-device cpu", "needs a neural drafter"),
        ("serve --gpu-memory 40GB", "for --dry-run"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(command, cause):
    with pytest.raises(UserError, match=cause):
        run_here(*command.split())


def test_vllm_taps_what_the_learned_versions_read_as_well_as_the_first_drafter(
    tmp_path, tiny_model, tiny_drafter
):
    folder, model = Folder.prepare(tmp_path), source_of(tiny_model)
    config = json.loads((tiny_drafter / "config.json").read_text())
    for number, text in enumerate(
        [json.dumps(config | {"aux_hidden_state_layer_ids": [1, 2]}), ""]
    ):
        (folder.versions / str(number)).mkdir()
        (folder.versions / str(number) / "config.json").write_text(text)
    drafter = LocalDrafter(str(tiny_drafter), model, make_engine(tiny_model).model.backend)
    with serving(drafter, "127.0.0.1", 0) as address:
        options = PluginOptions(
            drafter_address=address, tap_layers=taps_of_versions(tmp_path, model)
        )
        options, spec = learn_taps(options, model)
    assert (spec.tap_layers, options.tap_layers) == ((1, 3), [1, 2, 3])
