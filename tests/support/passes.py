"""A model's passes, cut and mixed as an engine's might be."""

import torch

from paradraft.inference.block_pool import BlockPool
from paradraft.inference.cached_text import CachedText
from support.models import random_tokens

SIZES = (1, 2, 3, 5, 9, 33, 110)


def run_in_random_chunks(model, texts, rng, sizes=SIZES):
    """Each text's logits, from random chunks in random company, with right and wrong drafts."""
    pool = BlockPool(model.capacity, window=model.config.cached_window, max_rows=max(sizes) + 9)
    held = [CachedText(tokens=[], cache_salt=str(index)) for index in range(len(texts))]
    assert all(map(pool.admit, held))
    logits = [[] for _ in texts]
    while unfinished := [i for i, text in enumerate(texts) if len(logits[i]) < len(text)]:
        mates, tokens, spans, ends = (
            rng.sample(unfinished, rng.randint(1, len(unfinished))),
            [],
            [],
            [],
        )
        for i in mates:
            start = len(logits[i])
            held[i].tokens = texts[i][: start + rng.choice(sizes)]
            ends.append(min(len(texts[i]), len(held[i].tokens) + rng.choice([0, 0, 1, 6])))
            rows = texts[i][start : ends[-1]] + random_tokens(rng, rng.choice([0, 3]))
            assert pool.grow(held[i], start + len(rows))
            spans.append(pool.begin_pass(held[i], start, len(rows), 0))
            tokens += rows
        with model.backend.working():
            found = model.logits(model.forward(tokens, spans)[0]).split([s.num_rows for s in spans])
        for i, end, rows in zip(mates, ends, found, strict=True):
            logits[i] += rows[: end - len(logits[i])]
            held[i].tokens = texts[i][:end]
            pool.advance(held[i], end)
    return [torch.stack(rows) for rows in logits]
