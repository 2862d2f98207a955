"""Lets a drafter with a short vocabulary draft the words of new traffic."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from paradraft.drafter.checkpoint import HEAD, Checkpoint
from paradraft.models.source import ModelSource
from paradraft.models.weights import ModelWeights, is_copy
from paradraft.training.data.shard import Answer

MAX_GROWN_SIZE = 6144  # each output costs time in every round
MIN_COUNT = 2  # for a token to come in, and to take the place of one that did not occur
SIZE_STEP = 64

_MARKOV_OUTPUTS = "markov_head.markov_w2.weight"


def adapt_vocabulary(
    drafter: Checkpoint, model: ModelSource, answers: Sequence[Answer]
) -> Checkpoint:
    """Only if its head is rows of the model's. A head of its own has no rows for other tokens."""
    weights, old_ids = ModelWeights(model), drafter.token_ids
    origin, num_tokens = drafter.config.origin, model.dimensions.vocab_size
    is_from_a_gguf = origin.norms_fingerprint and not origin.fingerprint  # perhaps a coarser one
    rounded_to = "Q4_0" if is_from_a_gguf else weights.head_format()
    if not is_copy(drafter.tensors[HEAD].bfloat16(), weights.output_head(old_ids), rounded_to):
        return drafter

    generated = torch.cat([answer.tokens[answer.num_prompt_tokens :] for answer in answers])
    claims = generated.bincount(minlength=num_tokens).float()
    claims[old_ids] += MIN_COUNT - 0.5
    wanted = -(-int((claims > MIN_COUNT - 1).sum()) // SIZE_STEP) * SIZE_STEP
    size = max(len(old_ids), min(wanted, MAX_GROWN_SIZE, num_tokens))
    token_ids = claims.argsort(descending=True, stable=True)[:size].sort().values

    tensors = drafter.tensors | {HEAD: weights.output_head(token_ids)}
    if (outputs := tensors.get(_MARKOV_OUTPUTS)) is not None:
        by_token = outputs.new_zeros(num_tokens, outputs.shape[1]).index_copy(0, old_ids, outputs)
        tensors[_MARKOV_OUTPUTS] = by_token[token_ids]
    config = replace(drafter.config, draft_vocab_size=size)
    return replace(drafter, config=config, tensors=tensors, token_ids=token_ids)
