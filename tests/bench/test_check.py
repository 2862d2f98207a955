"""`paradraft check`, on sound servers and on one with a bug."""

import re
import sys

import pytest
import torch

from paradraft.bench.check import Answer, Case, Position, find_difference
from paradraft.core.sampling import Sampling
from paradraft.text.prompt_files import Chat
from support.models import make_backend
from support.processes import Server, run_cli, running, serving

# A verifier that accepts every draft's first token.
BROKEN = """
from paradraft.cli.main import main
from paradraft.verifier.native import acceptance, engine
def accept(chunk, logits, drawn, backend):
    first = chunk.draft.tokens[:1]
    return acceptance.accept(chunk, logits, [*first, *drawn[len(first):]], backend)
engine.accept = accept
main()
"""
# One whose screened head misses the winner.
BROKEN_SCREEN = """
from paradraft.cli.main import main
from paradraft.inference.model import LanguageModel
draw = LanguageModel.draw
LanguageModel.draw = lambda *args: draw(*args) ^ 1
main()
"""


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "sums.txt").write_text("\n".join(f"What is {n} + 17? Explain." for n in range(3)))
    return tmp_path / "sums.txt"


def check(prompts, server, *flags):
    return run_cli("check", "--prompts", prompts, "--url", server.url, "--max-tokens", 24, *flags)


def test_the_default_server_passes(server, prompts):
    result = check(prompts, server, "--concurrency", 3)
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"6 requests, \d+ tokens, (\d+) draft", result.stdout)[1]) > 10
    assert "bit for bit" in result.stdout
    assert "this one is" in check(prompts, server, "--max-margin", 1).stderr


def test_rounding_on_the_torch_path_passes_and_is_named(tiny_model, prompts):
    with serving(tiny_model, "--kernels", "torch", "--num-speculative-tokens", 4) as server:
        result = check(prompts, server, "--max-tokens", 100)
        assert (result.returncode, "not bit-exact" in result.stdout) == (0, True), result
        assert "FAULT" in check(prompts, server, "--max-margin", 1e-12).stdout


def check_broken(prompts, model, program, kernels="auto"):
    flags = [model, "--port=0", "--kernels", kernels, "--num-speculative-tokens=2"]
    with (
        running("verifier", *flags, program=[sys.executable, "-c", program]) as verifier,
        running("gateway", *flags[:2], "--verifier-address", verifier.address) as gateway,
    ):
        return check(prompts, Server(gateway))


def test_a_bug_that_spares_requests_with_logprobs_fails(tiny_model, prompts):
    result = check_broken(prompts, tiny_model, BROKEN_SCREEN)
    assert (result.returncode, "0 in any bit" in result.stdout) == (1, True)
    assert "line 1, greedy: the text changes when no logprobs" in result.stdout


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_bug_fails_with_its_margin(tiny_model, prompts, kernels):
    result = check_broken(prompts, tiny_model, BROKEN, kernels)
    assert result.returncode == 1
    margins = re.findall(r"FAULT: .*sums.txt, line \d, .* margin of ([\d.]+)\.", result.stdout)
    assert max(map(float, margins)) > 0.5


def test_a_server_that_never_speculates_proves_nothing(tiny_model, prompts):
    with serving(tiny_model, "--drafter", "none") as server:
        result = check(prompts, server)
    assert (result.returncode, "no draft was accepted" in result.stderr) == (1, True)


def test_a_sampled_tokens_margin_is_what_would_overturn_the_draw():
    sampling, logprobs = Sampling(0.7, seed=4), torch.tensor([0.5, 0.2, 0.3]).log()

    def draw(logits):
        return make_backend().sample(logits[None], [sampling.draw_at(9)]).item()

    winner = draw(logprobs)
    loser = (winner + 1) % 3
    plain, other = (
        Answer(9, [Position(token, "", dict(enumerate(logprobs.tolist())))])
        for token in (winner, loser)
    )
    margin = find_difference(Case("", Chat([]), sampling, 1), plain, other).margin
    lift = torch.eye(3)[loser]
    assert draw(logprobs + 0.99 * margin * lift) == winner
    assert draw(logprobs + 1.01 * margin * lift) == loser
