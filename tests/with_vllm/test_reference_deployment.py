"""Ray actors, vLLM in a process of its own, and `--transport nccl`, which is gloo here."""

import os

import pytest

from paradraft.bench.events import read_events
from support.drafters import save_random_drafter
from support.processes import ADMIN_KEY, TEXT, has_ended, num_accepted, serving, wait_until


@pytest.mark.timeout(1200)
def test_it_drafts_over_the_link_and_survives_a_swap_and_both_workers_deaths(qwen3, tmp_path):
    def drafts_well(token):
        body = {"prompt": "a", "logit_bias": {token: 100}, "max_tokens": 8, "return_metrics": True}
        return num_accepted(server.post(TEXT, **body, temperature=0)) >= 4

    def stream_while(disturb):
        body = {"prompt": [5, 9], "temperature": 0, "max_tokens": 24, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        with server.http.stream("POST", TEXT, json=body, timeout=600) as response:
            disturb()
            events = list(read_events(response.iter_bytes()))
        return [token for event in events for token in event["choices"][0]["token_ids"]]

    for token in (5, 6):
        save_random_drafter(tmp_path / str(token), qwen3, "peagle", [token])
    flags = ["--engine=vllm", "--transport=nccl", "--drafter", tmp_path / "5", "--no-lookup"]
    flags += ["--num-speculative-tokens=2", "--draft-timeout-ms=9000", "--failover-seconds=600"]
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with (
        (tmp_path / "log").open("w") as log,
        serving(qwen3, *flags, "--admin-key", ADMIN_KEY, ray=True, env=env, stderr=log) as server,
    ):
        text = stream_while(lambda: None)
        assert drafts_well(5)
        assert server.admin("drafter", source="bundled").status_code == 400
        assert server.admin("drafter", source=str(tmp_path / "6")).json()["version"] == 1
        assert drafts_well(6)

        assert stream_while(server.ready_workers("drafter")[0].kill) == text
        wait_until(lambda: server.ready_workers("drafter") and drafts_well(6), 120)

        (verifier,) = server.ready_workers("verifier")
        assert "ray::Verifier" in verifier.cmdline()[0]
        its_own = verifier.children()
        assert stream_while(verifier.kill) == text
        assert server.metric("paradraft:resumed_streams_total") == 1
        assert [*map(has_ended, its_own)] == [True] * max(1, len(its_own))
        assert drafts_well(6)
    log = (tmp_path / "log").read_text()
    assert log.count("Hidden states go by gloo") >= 4
    assert "go by gRPC" not in log
    assert "side_channel_key" not in log
