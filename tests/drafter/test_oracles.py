"""Our drafters against the `speculators`, `dflash` and `specforge` packages. A wrong drafter still
gives the right text, so these compare logits."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from oracles.cases import (
    DFLASH2,
    NUM_DRAFTS,
    NUM_VERIFIER_LAYERS,
    RECIPES,
    SEQUENCES,
    SERVED_RECIPES,
    TOKEN_IDS,
    WINDOW,
)
from oracles.relabelled import RELABELLED, relabel
from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.drafter.checkpoint import read_checkpoint
from paradraft.drafter.export import export
from paradraft.drafter.local import LocalDrafter
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.speculation.interface import Context, DraftRequest
from paradraft.speculation.states import StateRows
from paradraft.training.data.batches import Example, pack
from paradraft.training.data.shard import Answer
from paradraft.training.design import build_network
from paradraft.training.pipeline import train
from support.drafters import ALGORITHMS, expected_confidences, save_random_drafter, training_outputs
from support.gguf_files import save_gguf
from support.models import (
    ALL_KERNELS,
    make_backend,
    make_engine,
    prefill,
    save_tiny_model,
    source_of,
)
from support.processes import parse

TESTS = Path(__file__).parents[1]
PYTHON = TESTS.parent / ".venv" / "oracles" / "bin" / "python"
ROUNDS = [one for pair in zip(*SEQUENCES, strict=True) for one in pair]
MADE = RECIPES | SERVED_RECIPES
CASES = [*MADE, *RELABELLED]
# Once read, SpecForge's are networks that other cases already export.
EXPORTED = [
    *(name for name in CASES if not name.startswith("specforge")),
    *(f"ours-{a}" for a in ALGORITHMS),
]
SAMPLINGS = [Sampling(0.8, seed=1), Sampling(0.5, seed=2)]


def ask_oracles(root, make, read):
    assert PYTHON.exists(), "`make test` installs the oracles"
    job = {
        "verifier": str(root / "verifier"),
        "token_ids": TOKEN_IDS,
        "rounds": ROUNDS,
        "make": {str(root / name): recipe for name, recipe in make.items()},
        "read": [str(root / name) for name in read],
    }
    (root / "job.json").write_text(json.dumps(job))
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [PYTHON, TESTS / "oracles" / "oracle.py", root / "job.json"], check=True, env=environment
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("oracles")
    save_tiny_model(root / "verifier", "qwen3", num_hidden_layers=NUM_VERIFIER_LAYERS)
    ask_oracles(root, MADE, MADE)
    for name in RELABELLED:
        relabel(root, name)
    return root


@pytest.fixture(scope="module")
def exports(root):
    for algorithm in ALGORITHMS:
        save_random_drafter(
            root / f"ours-{algorithm}", root / "verifier", algorithm, TOKEN_IDS, WINDOW
        )
    for name in EXPORTED:
        export(str(root / name), str(root / "verifier"), root / "exports" / name)
    ask_oracles(root, {}, [f"exports/{name}" for name in EXPORTED])
    return root / "exports"


@pytest.fixture(scope="module")
def verifier_states(root):
    """Every layer's, for each round's tokens."""
    model, layers = make_engine(root / "verifier").model, range(NUM_VERIFIER_LAYERS + 1)
    return [prefill(model, committed + drafts, layers)[1] for committed, drafts in ROUNDS]


def serve_rounds(root, name, kernels, verifier_states, num_drafts=NUM_DRAFTS):
    """Both sequences together, with the drafter made to draw each round's drafts."""
    backend = make_backend(kernels)
    drafter = LocalDrafter(str(root / name), source_of(root / "verifier"), backend, is_exact=True)
    forced, logits_by_draw = {}, {}

    def sample(logits, draws, token_ids):
        logits_by_draw.update(zip(draws, logits.clone(), strict=True))
        return torch.tensor([token_ids.tolist().index(forced[draw]) for draw in draws])

    backend.sample, logits, confidences, num_sent = sample, [], [], [0, 0]
    for first in range(0, len(ROUNDS), 2):
        requests, draws = [], []
        for owner, (committed, drafts) in enumerate(ROUNDS[first : first + 2]):
            states = verifier_states[first + owner][:, drafter.spec.tap_layers]
            start, end = num_sent[owner], len(committed) - 1
            if start == 0:
                start = end - 2
                drafter.extend(
                    [Context(owner, 0, StateRows.of(states[:start]), committed[1 : start + 1])]
                )
            context = Context(owner, start, StateRows.of(states[start:end]), committed[start + 1 :])
            requests.append(DraftRequest(context, num_drafts, SAMPLINGS[owner]))
            draws.append([SAMPLINGS[owner].draw_at(end + 1 + k) for k in range(num_drafts)])
            forced.update(zip(draws[-1], drafts, strict=False))
            num_sent[owner] = end
        for draft, own_draws in zip(drafter.draft(requests), draws, strict=True):
            assert draft.tokens == [forced[draw] for draw in own_draws]
            logits.append(torch.stack([logits_by_draw[draw] for draw in own_draws]))
            confidences.append(draft.confidences)
    return drafter.config, torch.stack(logits), torch.tensor(confidences)


def comparable(config, oracle_folder):
    """[rounds, drafts]. Speculators trains with a window that does not move along a chain."""
    mask = torch.ones(len(ROUNDS), NUM_DRAFTS, dtype=torch.bool)
    stored = json.loads((oracle_folder / "config.json").read_text())
    by_speculators = oracle_folder.name in RELABELLED or "speculators_model_type" in stored
    if (
        any(m.window for m in config.decoder.attentions)
        and config.algorithm != "peagle"
        and by_speculators
    ):
        mask[[len(committed) + NUM_DRAFTS > WINDOW for committed, _ in ROUNDS]] = False
        mask[:, 0] |= config.algorithm == "eagle3"
    assert mask.all(1).sum() >= 4
    return mask


def assert_matches(oracle_folder, config, logits, confidences):
    expected, count = load_file(oracle_folder / "oracle.safetensors"), logits.shape[1]
    mask = comparable(config, oracle_folder)[:, :count]
    torch.testing.assert_close(logits[mask], expected["logits"][:, :count][mask], atol=2e-3, rtol=0)
    chances = expected_confidences(expected["logits"], expected.get("confidence_logits"))
    torch.testing.assert_close(confidences[mask], chances[:, :count][mask], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_served_rounds_match_the_oracle(root, verifier_states, name):
    for kernels in ALL_KERNELS:
        assert_matches(root / name, *serve_rounds(root, name, kernels, verifier_states))


@pytest.mark.parametrize("name", ["peagle", "dflash", "dspark-fill-in", "dspark-non-causal"])
@pytest.mark.parametrize("num_drafts", [1, 2])
def test_a_shorter_draft_is_the_start_of_the_full_one(root, verifier_states, name, num_drafts):
    assert_matches(root / name, *serve_rounds(root, name, "auto", verifier_states, num_drafts))


@pytest.mark.parametrize("name", EXPORTED)
def test_their_loader_drafts_from_our_export_as_we_do(root, exports, verifier_states, name):
    config, logits, confidences = serve_rounds(root, name, "auto", verifier_states)
    assert_matches(exports / name, config, logits, confidences)
    assert serve_rounds(root, f"exports/{name}", "auto", verifier_states)[1].equal(logits)


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("specforge-eagle3", "sglang"),
        ("classic-eagle3", "llama.cpp"),
        ("dflash", "llama.cpp"),
        ("dflash-mixed", "vllm"),
        ("dspark-fill-in", "llama.cpp"),
        ("dspark-no-confidence", "llama.cpp"),
        ("specforge-dspark-sliding", "sglang"),
        ("zlab-dflash2", "sglang"),
    ],
)
def test_a_flat_export_is_the_same_drafter(root, verifier_states, name, engine):
    exported = export(str(root / name), str(root / "verifier"), root / f"{name}-flat", engine)
    assert exported.format == "flat"
    before, after = (serve_rounds(root, n, "auto", verifier_states) for n in (name, f"{name}-flat"))
    torch.testing.assert_close(after[1:], before[1:], atol=0, rtol=0)


@pytest.mark.parametrize(
    "name", ["classic-eagle3", "dflash", "dspark-fill-in", "dspark-no-confidence", "zlab-dflash2"]
)
def test_a_gguf_export_is_the_same_drafter(root, verifier_states, tmp_path, name):
    model = save_gguf(tmp_path / "model.gguf", root / "verifier", "BF16")
    exported = export(str(root / name), str(model), root / f"{name}-gguf", "llama.cpp")
    assert exported.format == "GGUF"
    assert "convert" not in exported.advice["llama.cpp"]
    names = name, f"{name}-gguf/drafter.gguf"
    before, after = (serve_rounds(root, one, "auto", verifier_states) for one in names)
    torch.testing.assert_close(after[1:], before[1:], atol=1e-5, rtol=0)
    with pytest.raises(UserError, match="is a language model"):
        read_checkpoint(str(model), source_of(root / "verifier"))


def test_gemmas_drafter_scales_the_embedding_though_no_key_says_so(root, verifier_states, tmp_path):
    for name in ("verifier", "zlab-gemma"):
        shutil.copytree(root / name, tmp_path / name)
        config = json.loads((root / name / "config.json").read_text())
        if name == "verifier":
            config |= {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"]}
        else:
            del config["dflash_config"]["input_embedding_scale"]
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    served = serve_rounds(tmp_path, "zlab-gemma", "auto", verifier_states)
    assert_matches(root / "zlab-gemma", *served)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_dflash2_drafts_among_its_candidates_in_the_served_precisions(
    root, verifier_states, precision
):
    as_on_gpus = TorchBackend(torch.device("cpu"), torch.bfloat16)
    backend = make_backend() if precision == "int8" else as_on_gpus
    drafter = LocalDrafter(str(root / "zlab-dflash2"), source_of(root / "verifier"), backend)
    requests = []
    for number, ((committed, _), states) in enumerate(zip(ROUNDS, verifier_states, strict=True)):
        tapped = states[: len(committed) - 1, drafter.spec.tap_layers]
        context = Context(number, 0, StateRows.of(tapped), committed[1:])
        requests.append(DraftRequest(context, NUM_DRAFTS, Sampling(1.0, seed=number), True))
    expected = load_file(root / "zlab-dflash2" / "oracle.safetensors")["logits"][:, 0].softmax(-1)
    overlaps = []
    for draft, theirs in zip(drafter.draft(requests), expected, strict=True):
        for token, (support, _) in zip(draft.tokens, draft.distributions, strict=True):
            assert token in support
            assert len(support) <= DFLASH2["selector_top_k"]
        support, shares = draft.distributions[0]
        overlaps.append(torch.minimum(theirs[support], torch.tensor(shares)).sum())
    assert torch.stack(overlaps).median() > 0.9


@pytest.mark.parametrize(
    ("name", "named"), [("dflash2", "convolutions"), ("zlab-gemma", "softcapping")]
)
def test_what_training_does_not_compute_is_not_trained(root, name, named, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    flags = ["--init", root / name, "--prompts", prompts, "--out", tmp_path / "out"]
    with pytest.raises(UserError, match=f"{named} can be served, but not trained"):
        train(parse("train", root / "verifier", *flags))


@pytest.mark.parametrize("name", RECIPES)
def test_training_goes_on_from_the_same_function(root, verifier_states, name, monkeypatch):
    monkeypatch.setattr("paradraft.training.design.fastest_dtype", lambda _: torch.float32)
    model, cpu = str(root / "verifier"), torch.device("cpu")
    start = read_checkpoint(str(root / name), source_of(model))
    taps = [*start.config.tap_layers, NUM_VERIFIER_LAYERS]
    examples = [
        Example(torch.tensor(committed + drafts), states[:-1, taps], [len(committed) - 1])
        for (committed, drafts), states in zip(ROUNDS, verifier_states, strict=True)
    ]
    answers = [Answer(0, 1, examples[-1].tokens)]
    network = build_network(start, source_of(model), answers, lambda _: examples[-1].states, cpu)
    batch = pack(examples, network.config, cpu)
    outputs = training_outputs(network, batch)
    logits = network.logits(*outputs).detach().unflatten(0, (-1, NUM_DRAFTS))
    has_head = network.config.enable_confidence_head
    chances = expected_confidences(
        logits, network.confidence_logits(*outputs) if has_head else None
    )
    assert_matches(root / name, network.config, logits, chances)
    for tensor_name, tensor in network.standard_tensors().items():
        torch.testing.assert_close(tensor, start.tensors[tensor_name])
