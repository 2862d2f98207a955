"""Every flag of `serve` arrives where it is used, with its value."""

import argparse

import pytest

from paradraft.cli import learning, options, serve, values, workers
from paradraft.cli.main import build_parser
from paradraft.core.deployment import DrafterChoice
from paradraft.verifier.vllm.options import PluginOptions
from support.processes import TEXT, serving

OF_THE_GATEWAY = {
    *("help", "model", "drafter", "host", "port", "drain_seconds", "api_key", "admin_key"),
    *("allowed_origins", "allowed_hosts", "served_model_name", "tool_call_parser"),
    *("max_concurrent_requests", "failover_seconds", "replicas", "ray_address", "no_ray"),
    *("dry_run", "gpu_memory"),
}
SHARED = "--max-model-len 300 --kv-cache-memory-bytes 1.5MiB --max-num-seqs 3 --stall-seconds 1e3 "
SHARED += "--max-num-batched-tokens 40 --no-enable-prefix-caching --num-speculative-tokens 2 "
SHARED += "--no-lookup --draft-timeout-ms 5000 --transport grpc --kernels portable --threads 1 "
SHARED += "--learn learned --learn-max-disk 20GiB --learn-max-age 0.5 --learn-device cpu "
SHARED += "--learn-algorithm dflash --chat-template {{messages}} --drafter-device cpu "
NATIVE = SHARED + "--device cpu --draft-sample-method probabilistic"
VLLM = SHARED + "--engine vllm --tensor-parallel-size 2 --gpu-memory-utilization 0.5 "
VLLM += "--engine-arg seed=1 --engine-arg=--enforce-eager"


def parse(*command):
    return build_parser().parse_args(command)


def test_every_flag_for_a_worker_is_among_those_tried():
    serve.define(parser := argparse.ArgumentParser())
    tried = {word[2:].replace("-", "_") for word in f"{NATIVE} {VLLM}".split()}
    assert {one.dest for one in parser._actions} - OF_THE_GATEWAY - tried == {"drafter_in_process"}


@pytest.mark.parametrize("flags", [NATIVE, VLLM], ids=["native", "vllm"])
def test_each_worker_reads_what_the_user_gave(flags):
    args = parse("serve", *flags.split())
    commands, choice = serve._commands(args), DrafterChoice("a-drafter", 0, "host:1")
    verifier = parse("verifier", *commands.for_verifier(choice))
    drafter = parse("drafter", *commands.for_drafter(choice))
    trainer = parse("trainer", *commands.for_trainer(["host:2"]))
    owners = dict.fromkeys(workers.FOR_TRAINER, trainer)
    owners |= dict.fromkeys(options.HARDWARE_FLAGS, drafter)
    given = vars(args).keys() - OF_THE_GATEWAY - {"command", "run", "drafter_in_process"}
    for name in given - {"drafter_device", "device"}:
        assert getattr(owners.get(name, verifier), name) == getattr(args, name), name
    assert drafter.device == args.drafter_device
    assert learning.limits(verifier) == (20 * 2**30, 0.5)


def test_a_server_runs_with_them_all(tiny_model, tmp_path):
    with serving(tiny_model, "--drafter=none", *NATIVE.split(), cwd=tmp_path) as server:
        for _ in range(2):
            usage = server.post(TEXT, prompt=[5] * 100)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 300


def test_every_size_takes_units():
    for command in ("serve", "verifier", "replica"):
        for given, size in [("2GiB", 2**31), ("0.3 gb", 3 * 10**8), ("4096", 4096)]:
            assert parse(command, "--kv-cache-memory-bytes", given).kv_cache_memory_bytes == size
    assert PluginOptions.parse({"state_cache_bytes": "2GiB"}).state_cache_bytes == 2**31
    with pytest.raises(argparse.ArgumentTypeError, match="a unit"):
        values.byte_size("20")


def test_the_variable_holds_a_key_a_line(monkeypatch):
    monkeypatch.setenv(options.API_KEY_VARIABLE, "one\ntwo\n")
    assert options.api_keys(parse("serve")) == ["one", "two"]
    assert options.api_keys(parse("serve", "--api-key=three")) == ["three"]
