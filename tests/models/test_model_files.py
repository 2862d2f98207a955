"""A model's files: a hub cache that another program has filled in part, and stored tensors."""

import os
import shutil
import subprocess
import sys
from hashlib import sha256

import pytest
import torch
from safetensors.torch import save_file

from paradraft.models.layers import DTYPES
from paradraft.models.tensors import EMBEDDING, take_fingerprint
from paradraft.models.weights import Weights
from support.hub import COMMIT, serving_hub
from support.models import source_of

FIND = "from paradraft.models import open_model; print(open_model('team/model').folder)"


@pytest.fixture
def snapshot(tmp_path, tiny_model):
    cached = tmp_path / "models--team--model"
    folder = shutil.copytree(tiny_model, cached / "snapshots" / COMMIT)
    (folder / "generation_config.json").unlink()
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    return folder


def find(snapshot, url, **variables):
    """What it logged."""
    cache = str(snapshot.parents[2])
    env = os.environ | {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HOME": cache} | variables
    result = subprocess.run([sys.executable, "-c", FIND], env=env, capture_output=True, text=True)
    assert result.stdout == f"{snapshot}\n", result.stderr
    return result.stderr


def test_optional_files_are_asked_for_once(snapshot, tiny_model):
    with serving_hub(tiny_model, "team/model", "main") as (url, fetched):
        assert "may lack" not in find(snapshot, url)
        assert (snapshot / "generation_config.json").exists()
        assert fetched[-1].endswith("chat_template.jinja")
        fetched.clear()
        assert "may lack" not in find(snapshot, url)
        assert not fetched


def test_offline_it_warns_and_goes_on(snapshot, tiny_model):
    with serving_hub(tiny_model, "team/model", "main") as (url, fetched):
        assert "generation_config.json" in find(snapshot, url, HF_HUB_OFFLINE="1")
    assert not fetched


@pytest.mark.parametrize("stored_as", DTYPES)
def test_a_fingerprint_hashes_the_values_that_torch_reads(tmp_path, stored_as):
    torch.manual_seed(0)
    table = (torch.randn(200, 7) * torch.logspace(-4, 1, 7)).to(DTYPES[stored_as])
    save_file(
        {EMBEDDING: table, "a": torch.ones(3, dtype=torch.int8)}, tmp_path / "model.safetensors"
    )
    tensors = source_of(tmp_path).tensors(may_download=False)
    assert Weights(tensors, "it").read(EMBEDDING, 200, 7).float().equal(table.float())
    expected = sha256(table[::3].float().numpy().tobytes()).hexdigest()[:16]
    assert take_fingerprint(tensors, 1).embedding == expected
