"""Drafters with random weights, and one whose guesses a test chooses."""

from collections import defaultdict
from dataclasses import replace

import torch

from paradraft.drafter import checkpoint
from paradraft.drafter.design import Shape, design_config
from paradraft.speculation.interface import Draft, DrafterSpec
from paradraft.training.algorithms import NETWORKS
from paradraft.training.algorithms.network import Frozen, Teacher
from support.models import VOCAB_SIZE, load_reference, source_of

ALGORITHMS = list(NETWORKS)


def random_network(model_folder, algorithm="dspark", token_ids=None, window=40):
    """What `paradraft train` would make, with every weight random."""
    verifier = load_reference(model_folder)
    torch.manual_seed(1)
    token_ids = torch.tensor(token_ids or range(1, VOCAB_SIZE, 3))
    shape = Shape(
        algorithm=algorithm,
        num_layers=1 if algorithm == "eagle3" else 2,
        draft_vocab_size=len(token_ids),
    )
    config = design_config(shape, source_of(model_folder).dimensions)
    config = replace(config, tap_layers=(1, 3), layers=config.layers | {"sliding_window": window})
    head = verifier.lm_head.weight[token_ids]
    frozen = Frozen(
        embedding=verifier.model.embed_tokens.weight,
        head=head,
        token_ids=token_ids,
        feature_scales=0.5 + torch.rand(config.feature_width),
        teacher=Teacher(verifier.model.norm.weight, verifier.config.rms_norm_eps, head),
    )
    network = NETWORKS[algorithm](checkpoint.made_for(config, source_of(model_folder)), frozen)
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return network


def training_outputs(network, batch):
    """The outputs and the previous tokens of all drafts, anchor by anchor."""
    steps = [
        (chains.going, outputs, chains.previous_tokens(step))
        for step, (chains, outputs) in enumerate(network(batch))
    ]
    anchors, outputs, previous_tokens = map(torch.cat, zip(*steps, strict=True))
    order = anchors.argsort(stable=True)
    return outputs[order], previous_tokens[order]


def save_network(folder, network):
    tensors = network.standard_tensors() | {checkpoint.HEAD: network.frozen.head}
    checkpoint.write_checkpoint(folder, network.config, tensors, network.frozen.token_ids)
    return folder


def save_random_drafter(folder, *arguments):
    return save_network(folder, random_network(*arguments))


def snapshot(context):
    return context._replace(states=context.states.copy())


class ScriptedDrafter:
    """`guess(tokens, request)` gets the sequence from its second token on, as a drafter sees it."""

    is_available, num_misses, pass_seconds, reading_seconds = True, 0, 0.0, 0.0
    reads_beside = False

    def __init__(self, guess, block_size=4, max_context=10_000):
        self.spec = DrafterSpec(1, (1, 3), block_size, max_context)
        self.contexts = defaultdict(list)
        self.released = []
        self._guess = guess

    def extend(self, contexts):
        for context in contexts:
            self.contexts[context.sequence_id].append(snapshot(context))

    def await_backlog(self):
        pass

    def draft(self, requests):
        self.extend([request.context for request in requests])
        return [self._draft_one(request) for request in requests]

    def release(self, sequence_id):
        self.released.append(sequence_id)

    def _draft_one(self, request):
        received = self.contexts[request.context.sequence_id]
        guess = self._guess([token for c in received for token in c.next_tokens], request)
        return guess if isinstance(guess, Draft) else Draft(guess, [0.9] * len(guess))


def foresight(texts, rng=None):
    """Guesses what plain decoding gave; with `rng`, a token in five is wrong."""

    def guess(_, request):
        context = request.context
        known = context.anchor + 1
        future = texts[context.sequence_id][known : known + request.num_tokens]
        return [1 if rng and rng.random() < 0.2 else token for token in future]

    return guess


def expected_confidences(logits, confidence_logits=None):
    peaks = logits.detach().softmax(-1).amax(-1)
    if confidence_logits is None:
        return peaks
    return (0.75 * peaks.logit(1e-4) + 0.25 * confidence_logits.detach().view_as(peaks)).sigmoid()
