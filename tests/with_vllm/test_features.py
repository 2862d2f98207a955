"""What reaches the drafter from each architecture, through chunks, hits and preemptions."""

import random
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from paradraft.core.generation import Request
from paradraft.core.settings.engine import VllmSettings
from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.worker import serving
from paradraft.speculation.interface import Draft
from paradraft.verifier.vllm.loading import load_engine
from paradraft.verifier.vllm.options import PluginOptions
from support.drafters import save_random_drafter, snapshot
from support.models import (
    ALIGNED,
    VOCAB_SIZE,
    generate,
    load_reference,
    make_backend,
    random_tokens,
    save_tiny_model,
    source_of,
)
from support.processes import wait_until

NUM_NEW = 20


class Informed(LocalDrafter):
    """It runs its network, but answers with the true text, spoiled now and then."""

    def __init__(self, texts, *arguments):
        super().__init__(*arguments)
        self.texts, self.received, self._rng = texts, defaultdict(list), random.Random(0)

    def extend(self, contexts):
        super().extend(contexts)
        for context in contexts:
            self.received[context.sequence_id].append(snapshot(context))

    def draft(self, requests):
        assert all(draft.tokens for draft in super().draft(requests))
        drafts = []
        for context, num_tokens, *_ in requests:
            self.received[context.sequence_id].append(snapshot(context))
            future = self.text_of(context.sequence_id)[context.anchor + 1 :][:num_tokens]
            tokens = [1 if self._rng.random() < 0.25 else token for token in future]
            drafts.append(Draft(tokens, [0.9] * len(tokens)))
        return drafts

    def text_of(self, sequence_id):
        contexts = self.received[sequence_id]
        seen = [token for context in contexts for token in context.next_tokens]
        (text,) = [t for t in self.texts if t[contexts[0].start + 1 :][: len(seen)] == seen]
        return text


def continue_greedily(model, tokens):
    for _ in range(NUM_NEW):
        tokens = [*tokens, model(torch.tensor([tokens])).logits[0, -1].argmax().item()]
    return tokens


@pytest.mark.parametrize(
    ("architecture", "algorithm", "transport"),
    [
        ("qwen3", "peagle", "auto"),
        ("qwen3", "eagle3", "nccl"),
        ("qwen3_moe", "dflash", "grpc"),
        ("gemma4_text", "dspark", "auto"),
    ],
)
def test_the_features_are_those_of_transformers(
    tmp_path, monkeypatch, architecture, algorithm, transport
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a folder needs no hub
    folder = save_tiny_model(tmp_path / "model", architecture, **ALIGNED[architecture])
    save_random_drafter(tmp_path / "drafter", folder, algorithm, range(VOCAB_SIZE), 200)
    reference, rng = load_reference(folder), random.Random(0)
    shared = random_tokens(rng, 50)
    prompts = [shared + random_tokens(rng, 9) for _ in range(2)] + [random_tokens(rng, 60)]
    texts = [continue_greedily(reference, prompt) for prompt in prompts]
    requests = [Request(prompt=one, max_tokens=NUM_NEW, ignore_eos=True) for one in prompts]

    drafter = Informed(texts, str(tmp_path / "drafter"), source_of(folder), make_backend("torch"))
    empty = drafter.cache.num_free
    few_blocks = [] if architecture == "gemma4_text" else ["num-gpu-blocks-override=6"]
    settings = VllmSettings(
        max_model_len=96, max_num_seqs=4, max_num_batched_tokens=40, engine_arg=few_blocks
    )
    with serving(drafter, "127.0.0.1", 0) as address:
        plugin = PluginOptions(
            drafter_address=address, lookup=False, draft_timeout_ms=20_000, transport=transport
        )
        with closing(load_engine(source_of(folder), settings, plugin, 4)) as engine:
            results = generate(engine, requests[:1]) + generate(engine, requests[1:], 1)
            stats, num_seen = engine.status().stats, len(drafter.received)
            plain = replace(requests[0], max_tokens=3, speculation=False)
            assert generate(engine, [plain], 3) == [results[0][:3]]
            wait_until(lambda: drafter.cache.num_free == empty)

    assert results == [text[-NUM_NEW:] for text in texts]
    assert stats.accepted_by_source["model"] > NUM_NEW
    assert stats.prefix_cache_hits >= 32
    assert bool(stats.preemptions) == bool(few_blocks)
    assert num_seen == len(drafter.received) >= 3
    for sequence_id, contexts in drafter.received.items():
        text = torch.tensor([drafter.text_of(sequence_id)])
        by_layer = reference(text, output_hidden_states=True).hidden_states
        expected = torch.stack([by_layer[layer][0] for layer in drafter.spec.tap_layers], dim=1)
        states = torch.cat([context.states for context in contexts]).float()
        torch.testing.assert_close(states, expected[: len(states)], rtol=0.01, atol=0.002)
