import gc
from functools import cache

import pytest

from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.models import open_model
from support.drafters import save_random_drafter
from support.families import save_family
from support.gguf_files import save_gguf
from support.models import save_tiny_model
from support.processes import serving

SLOW_FILES = {
    "serve",
    "learning",
    "docs",
    "training",
    "oracles",
    "check",
    "services",
    "bench",
    "trainer",
    "quantised_models",
    "tune",
    "stored_files",
    "controller",
    "lossless",
    "every_format",
}


def pytest_collection_modifyitems(items):
    """The slow files first, so that no worker is left to finish one of them alone."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW_FILES)
    gc.freeze()  # or each full collection would walk all of torch and Transformers


@pytest.fixture(scope="session")
def smollm():
    (model := open_model(DEFAULT_MODEL)).tensors()
    return model.folder


@pytest.fixture(scope="session")
def smollm_gguf(tmp_path_factory, smollm):
    def kind(name):
        return "Q5_0" if "ffn_up" in name or "attn_k" in name else "Q8_0"

    return save_gguf(tmp_path_factory.mktemp("smollm_gguf") / "smollm.gguf", smollm, kind)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny_model"), "qwen3")


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """From a name in FAMILIES to its folder."""
    root = tmp_path_factory.mktemp("families")
    return cache(lambda name: save_family(root / name, name))


@pytest.fixture(scope="session")
def tiny_drafter(tmp_path_factory, tiny_model):
    return save_random_drafter(tmp_path_factory.mktemp("tiny_drafter"), tiny_model)


@pytest.fixture(scope="session")
def server(smollm):
    """What `make serve` starts."""
    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def drafting_server(smollm):
    """It always drafts, however busy the machine, so every test can expect accepted drafts."""
    with serving("--num-speculative-tokens", 4, "--draft-timeout-ms", 5000) as running:
        yield running
