"""Real vLLM on a CPU. `make test-vllm` installs it and sets its environment."""

import pytest

from support.models import ALIGNED, save_tiny_model


@pytest.fixture(scope="session", autouse=True)
def _in_one_process():
    """Each further process takes ten seconds to import vLLM. Tensor parallelism has them anyway."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        yield


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **ALIGNED["qwen3"])
