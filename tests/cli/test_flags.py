"""Settings arrive where they are used, whether they come as flags, variables or a file."""

import re
from pathlib import Path

import pytest

from paradraft.cli.help import describe_command
from paradraft.cli.main import COMMANDS
from paradraft.cluster.layout import Layout
from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.core.settings.base import flag
from paradraft.core.settings.services import GatewaySettings, Placement, ServeSettings
from paradraft.verifier.vllm.options import PluginOptions
from support.models import save_adapter
from support.processes import TEXT, parse, serving

SHARED = "--max-model-len 300 --kv-cache-memory-bytes 1.5MiB --max-num-seqs 3 --stall-seconds 1e3 "
SHARED += "--max-num-batched-tokens 40 --no-enable-prefix-caching --num-speculative-tokens 2 "
SHARED += "--no-lookup --draft-timeout-ms 5000 --transport grpc --kernels portable --threads 1 "
SHARED += "--learn learned --learn-max-disk 20GiB --learn-max-age 0.5 --learn-device cpu "
SHARED += "--learn-algorithm dflash --chat-template {{messages}} --drafter-device cpu "
NATIVE = (
    SHARED + "--device cpu --draft-sample-method probabilistic --quantization q8_0 --lora lora "
)
NATIVE += "--max-token-gap-ms 90 --kv-cache-dtype float16"
VLLM = SHARED + "--engine vllm --tensor-parallel-size 2 --gpu-memory-utilization 0.5 "
VLLM += "--engine-arg seed=1 --engine-arg=--enforce-eager"


@pytest.mark.parametrize("flags", [NATIVE, VLLM], ids=["native", "vllm"])
def test_each_worker_receives_what_the_user_gave(flags):
    settings, choice = parse("serve", *flags.split()), DrafterChoice("a-drafter", 0, "host:1")
    layout, received = Layout(settings, has_gpus=False), set()
    for sent in (
        layout.for_verifier(choice),
        layout.for_drafter(choice),
        layout.for_trainer(["a"]),
    ):
        worker = type(sent).from_json(sent.to_json())
        assert worker == sent
        received |= (shared := settings.given & worker.declared().keys())
        assert all(getattr(worker, name) == getattr(settings, name) for name in shared)
    assert settings.given - received == {"drafter_device"}
    assert (settings.learn_max_disk, settings.learn_max_age) == (20 * 2**30, 0.5)


def test_every_flag_for_a_worker_is_among_those_tried():
    tried = parse("serve", *NATIVE.split()).given | parse("serve", *VLLM.split()).given
    others = GatewaySettings.declared().keys() | Placement.declared().keys()
    assert ServeSettings.declared().keys() - others - tried == {"drafter", "drafter_in_process"}


def test_a_server_runs_with_them_all(tiny_model, tmp_path):
    save_adapter(tmp_path / "lora", tiny_model)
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
    with pytest.raises(UserError, match="a unit"):
        parse("serve", "--learn=a", "--learn-max-disk=20")


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "c.yaml").write_text("port: 1\nthreads: 1\nreplicas: 3\napi-key: [a]")
    monkeypatch.setenv("PARADRAFT_PORT", "2")
    monkeypatch.setenv("PARADRAFT_THREADS", "2")
    monkeypatch.setenv("PARADRAFT_API_KEY", "one\ntwo\n")
    settings = parse("serve", "--config", config, "--port=3")
    assert (settings.port, settings.threads, settings.replicas) == (3, 2, 3)
    assert settings.api_key == ("one", "two")
    assert parse("serve", "--api-key=three").api_key == ("three",)
    assert parse("bench", "--prompts=a").api_key is None


def test_a_switchs_variable_is_spelled_as_help_shows_it(monkeypatch):
    monkeypatch.setenv("PARADRAFT_NO_ENABLE_PREFIX_CACHING", "1")
    monkeypatch.setenv("PARADRAFT_DRAFTER_IN_PROCESS", "false")
    settings = parse("serve", "--engine=vllm")
    settings.check_drafter("bundled")
    assert not settings.enable_prefix_caching


def test_the_port_that_kubernetes_sets_is_not_a_setting(monkeypatch):
    monkeypatch.setenv("PARADRAFT_PORT", "tcp://10.0.0.1:80")
    assert parse("serve").port == 8000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "model: a/b\nmax-model-len: 300\napi-key: 0123\nno-ray: true\nenable-prefix-caching: false",
        "---\r\n# ours\r\nModel: 'a/b'\r\n\r\nMAX_MODEL_LEN: '300'\r\napi_key:\r\n  - 0123\r\n"
        "ray: No\r\n--no-enable-prefix-caching: on\r\ndrafter-in-process: false\r\n",
    ],
)
def test_a_config_file_gives_what_its_flags_would(tmp_path, text, encoding):
    (config := tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    flags = "a/b --max-model-len 300 --api-key 0123 --no-ray --no-enable-prefix-caching"
    assert parse("serve", "--config", config) == parse("serve", *flags.split())


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("port: 1\nmax-modl-len: 3", "line 2: .* Did you mean max-model-len"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("ray: true\nno-ray: true", "given twice"),
        ("port: [1, 2]", "--port: takes one value"),
        ("port: {a: 1}", "line 1: port takes a value"),
        ("api-key: #Xy7", "line 1: api-key has no value"),
        ("api-key: []", "has no value"),
        ("ray: maybe", "true or false"),
        ("port: 1\n\tapi-key: secret", "line 2: not YAML (?!.*secret)"),
        ("--port 8000", "a line for each flag"),
        ("tensor-parallel-size: 2", r"needs --engine vllm \(it is set in .*c.yaml"),
        pytest.param("a: " + "[" * 5000, "not YAML", id="deep"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, named):
    (config := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=named):
        parse("serve", "--config", config)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("serv", "Did you mean serve?"),
        ("serve --max-modl-len 5", "Did you mean --max-model-len?"),
        ("serve --max_model_len=5", "Did you mean --max-model-len?"),
        ("serve --engine vlm", "Did you mean vllm?"),
        ("learn purg a", "Did you mean learn purge?"),
        ("serve a b", "'b' is one argument too many"),
        ("serve a --model b", "--model differs"),
        ("serve --port x", "--port: must be a whole number"),
        ("serve --no-ray --ray-address auto", "cannot go with --no-ray"),
        ("train --prompts a", "--out is required"),
        ("learn restore a", "VERSION is required"),
    ],
)
def test_a_slip_is_named(command, named):
    with pytest.raises(UserError, match=re.escape(named)):
        parse(*command.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_help_starts_with_examples_that_parse_and_describes_every_flag(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    command = COMMANDS[name]
    text = describe_command(name, command)
    assert text.startswith(f"Examples:\n  paradraft {name}")
    assert len(text.splitlines()) <= 80
    for example in command.examples:
        parse(*name.split(), *example.split())
    for setting, one in command.settings.declared().items():
        shown = one.metavar if one.form == "positional" else flag(setting)[2:]
        assert re.search(rf"{re.escape(shown)}.*  {re.escape(one.help.split()[0])}", text)


def test_every_released_flag_keeps_its_spelling():
    for line in (
        (Path(__file__).parents[1] / "data/release-0.1.0/flags.txt").read_text().splitlines()
    ):
        name, _, flags = line.partition(": ")
        shown = describe_command(name, COMMANDS[name]) + " --enable-prefix-caching"
        assert {*flags.split()} <= {*shown.split()}, name
