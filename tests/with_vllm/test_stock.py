"""vLLM by itself: with our plugin under its own front end, and with our exports in its methods."""

import json
import random
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from vllm import LLM, SamplingParams

from paradraft.core.generation import Request
from paradraft.drafter.engines import vllm_settings
from paradraft.drafter.export import export
from paradraft.drafter.local import LocalDrafter
from support.drafters import save_random_drafter
from support.models import VOCAB_SIZE, generate, make_backend, make_engine, random_tokens, source_of
from support.processes import TEXT, running, wait_until


def test_the_plugin_drafts_under_vllm_serve(qwen3, tmp_path):
    save_random_drafter(tmp_path, qwen3, "peagle", [5])  # which can only draft that token
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with running("drafter", qwen3, "--drafter", tmp_path, "--port=0") as drafter:
        options = {"drafter_address": drafter.address, "lookup": False, "draft_timeout_ms": 9000}
        config = {"method": "paradraft", "num_speculative_tokens": 3, "speculator_options": options}
        command = [Path(sys.executable).with_name("vllm"), "serve", qwen3, "--host=127.0.0.1"]
        command += [f"--port={port}", "--speculative-config", json.dumps(config)]
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60)

        def is_ready():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        with psutil.Popen(command) as server:
            try:
                wait_until(is_ready, 240)
                body = {"prompt": [9] * 20, "logit_bias": {"5": 100}, "return_token_ids": True}
                assert http.post(TEXT, json=body).json()["choices"][0]["token_ids"] == [5] * 16
                metrics = http.get("/metrics").text
            finally:
                for process in [*server.children(recursive=True), server]:
                    process.kill()
    assert float(re.search(r"spec_decode_num_accepted_tokens_total{.*} (\S+)", metrics)[1]) >= 11


@pytest.mark.parametrize("algorithm", ["eagle3", "dflash", "dspark"])
def test_vllms_own_method_drafts_from_our_export_as_we_do(qwen3, tmp_path, algorithm):
    source = save_random_drafter(tmp_path / "ours", qwen3, algorithm, range(0, VOCAB_SIZE, 2), 200)
    exported = export(str(source), None, tmp_path / "export", "vllm")
    settings = vllm_settings(exported.config, tmp_path / "export")
    prompt, ours, theirs = random_tokens(random.Random(0), 30), [], []

    engine, drafter = (
        make_engine(qwen3),
        LocalDrafter(str(source), source_of(qwen3), make_backend()),
    )
    draft = drafter.draft
    drafter.draft = lambda requests: ours.extend(draft(requests)) or ours[-1:]
    engine.driver.install(drafter, use_lookup=False, fixed_length=4)
    (text,) = generate(engine, [Request(prompt=prompt, max_tokens=14, ignore_eos=True)])

    vllm = LLM(str(qwen3), speculative_config=settings, max_model_len=128, max_num_seqs=2)
    (speculator,) = vllm.collective_rpc(lambda worker: worker.model_runner.speculator)
    propose = speculator.propose

    def record(*args, **kwargs):
        theirs.append((drafts := propose(*args, **kwargs))[0].tolist())
        return drafts

    speculator.propose = record
    params = SamplingParams(temperature=0, max_tokens=14, ignore_eos=True)
    (result,) = vllm.generate([{"prompt_token_ids": prompt}], params)
    vllm.llm_engine.engine_core.shutdown()
    assert result.outputs[0].token_ids == text
    # Our states travel as bf16, which may tip a random network's near-tie.
    assert sum(a.tokens == b for a, b in zip(ours[:8], theirs[:8], strict=True)) >= 6
