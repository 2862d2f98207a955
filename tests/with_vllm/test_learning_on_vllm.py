"""`--learn` on vLLM, from no drafter at all."""

from paradraft.learning.folder import Folder
from paradraft.learning.records import read_record
from paradraft.learning.store import Limits, key_of_prompt
from paradraft.training.online.general_answers import ENOUGH_TOKENS, read_general_prompts
from support.learning import (
    assert_states_are_the_models,
    learning_of,
    made_up_record,
    save_learnable_model,
    send_traffic,
)
from support.models import ALIGNED, source_of
from support.processes import TEXT, serving, wait_until

FLAGS = [
    "--engine=vllm",
    "--drafter=none",
    "--num-speculative-tokens=3",
    "--draft-timeout-ms=20000",
]


def test_it_records_the_models_states_and_swaps_in_what_it_learns(tmp_path, monkeypatch):
    """vLLM's kernels are interpreted here, so the native engine records most of the requests."""
    # As users run it. In one process, vLLM tells of a request's end only with the next request.
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    model = save_learnable_model(tmp_path / "model", **ALIGNED["qwen3"])
    folder = Folder.prepare(tmp_path / "learned")
    with folder.edit() as ledger:
        ledger.pinned_by = "command"
    with serving(model, "--learn", folder.path) as native:
        send_traffic(native, range(100))
        wait_until(lambda: learning_of(native)["stored"]["requests"] == 100)
    keys = map(key_of_prompt, read_general_prompts(source_of(model))[1:])
    answered = [made_up_record(key, ENOUGH_TOKENS, "general", 0, (1, 2, 3, 4), 64) for key in keys]
    folder.store.add(answered, Limits())

    def check_last_record(count):
        wait_until(lambda: len(folder.store.entries("traffic")) == count, 60)
        entry = folder.store.entries("traffic")[-1]
        record = read_record(folder.store.path_of(entry))
        assert (entry.num_generated, entry.layers) == (20, (1, 2, 3, 4))
        assert_states_are_the_models(record, entry.layers, model, tolerance=0.03)

    with serving(model, "--learn", folder.path, *FLAGS) as server:
        server.post(TEXT, prompt="A secret", max_tokens=8, ignore_eos=True, learn=False)
        before = send_traffic(server, [1000], max_tokens=20)
        check_last_record(101)

        with folder.edit() as ledger:
            ledger.pinned_by = None
        wait_until(lambda: learning_of(server)["version"] == 1, 240)
        assert len(folder.store.entries("general")) == len(answered) + 1
        assert send_traffic(server, [1000], max_tokens=20) == before
        assert server.accepted() > 0
        check_last_record(102)
        assert learning_of(server)["recorded"] == {"requests": 2, "tokens": 40, "dropped": 0}
