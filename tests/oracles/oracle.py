"""Checkpoints and logits from the `speculators`, `dflash` and `specforge` packages.

    oracle.py JOB.json

It runs in their environment. The job names a verifier, drafters to make, folders to read, and
rounds. Each folder gets an oracle.safetensors with the logits of every round.
Nothing here imports Paradraft.
"""

import json
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import by_specforge
import torch
from dflash import model as zlab
from safetensors.torch import save_file
from speculators import SpeculatorModel, SpeculatorModelConfig, models
from speculators.losses import resolve_loss_config
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

CLASSES = {
    "eagle3": models.Eagle3DraftModel,
    "peagle": models.PEagleDraftModel,
    "dflash": models.DFlashDraftModel,
    "dflash2": models.DFlash2DraftModel,
    "dspark": models.DSparkDraftModel,
}
LOSS = {"loss_config": resolve_loss_config("kl_div", "eager")}


def make(folder, verifier_folder, token_ids, algorithm, layers, options):
    config = AutoConfig.for_model(**layers)
    if algorithm == "specforge":
        drafter = by_specforge.make(layers | options, token_ids)
    elif algorithm == "zlab":
        config.update(options)
        drafter = zlab_class(options)(config)
    else:
        vocabulary = {"draft_vocab_size": config.vocab_size}
        if options.pop("reduced", False):
            ids, every = torch.tensor(token_ids), torch.arange(config.vocab_size)
            vocabulary = {"t2d": torch.isin(every, ids), "d2t": ids - every[: len(ids)]}
            vocabulary["draft_vocab_size"] = len(ids)
        drafter = CLASSES[algorithm].from_training_args(
            config,
            verifier_name_or_path=verifier_folder,
            draft_attn_impl="eager",
            **vocabulary,
            **options,
        )
    for name, parameter in drafter.named_parameters():  # gains too, or a swapped norm would hide
        if name.endswith("base_kernel"):  # z-lab leaves it unset
            parameter.fill_(0.5)
        if not name.startswith("verifier_"):
            parameter += 0.15 * torch.randn_like(parameter)
    drafter.save_pretrained(folder)


def zlab_class(config):
    is_dflash2 = "selector_rank" in config["dflash_config"]
    return zlab.DFlash2DraftModel if is_dflash2 else zlab.DFlashDraftModel


def open_drafter(folder, verifier):
    """A function that runs a round. `tokens` go on past the anchor with the drafts."""
    stored = json.loads((folder / "config.json").read_text())
    if "speculators_model_type" in stored:
        config = SpeculatorModelConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        drafter = SpeculatorModel.from_pretrained(folder, config=config).float().eval()
        return partial(run_speculators, drafter)
    if stored["architectures"] in (["DFlashDraftModel"], ["DFlash2DraftModel"]):
        return partial(run_zlab, zlab_class(stored).from_pretrained(folder).float(), verifier)
    tokenizer = AutoTokenizer.from_pretrained(verifier.name_or_path)
    return by_specforge.Drafter(folder, verifier, tokenizer).run_round


def among(candidates, scores, vocab_size):
    """DFlash2's scores as logits."""
    return scores.new_full((*scores.shape[:-1], vocab_size), -torch.inf).scatter(
        -1, candidates, scores
    )


def run_zlab(drafter, verifier, states, tokens, anchor, _):
    block = torch.tensor([[tokens[anchor], *[drafter.mask_token_id] * (drafter.block_size - 1)]])
    scale = zlab._draft_value(drafter.config, "input_embedding_scale", 1.0)
    slots = drafter(
        position_ids=torch.arange(anchor + drafter.block_size)[None],
        noise_embedding=zlab._raw_input_embeddings(verifier, block, scale),
        target_hidden=zlab.extract_context_feature(states, drafter.target_layer_ids)[:, :anchor],
    )[0, 1:]
    if not isinstance(drafter, zlab.DFlash2DraftModel):
        return {"logits": drafter.compute_logits(slots, verifier.lm_head)}
    # Each slot goes in as a block of its own, so that it follows the round's draft.
    before = torch.tensor(tokens[anchor : anchor + len(slots)])
    with patch.object(zlab, "_sampling_probs", wraps=zlab._sampling_probs) as softmax:
        _, candidates, _ = drafter.propose(slots[:, None], before, verifier.lm_head, 1.0)
    return {"logits": among(candidates, softmax.call_args.args[0], verifier.vocab_size)[:, 0]}


def run_speculators(drafter, states, tokens, anchor, num_drafts):
    features = torch.cat([states[layer] for layer in drafter.target_layer_ids], dim=-1)
    inputs = {
        "input_ids": torch.tensor([tokens]),
        "document_ids": torch.zeros(1, len(tokens), dtype=torch.long),
        "verifier_last_hidden_states": states[-1],
        "loss_mask": torch.arange(len(tokens))[None] == anchor,
    }
    if isinstance(drafter, models.DFlashDraftModel):
        return run_block(drafter, {"hidden_states": features, **inputs, "max_anchors": 1})
    shifted = {name: value[:, 1:] for name, value in inputs.items()}
    return run_eagle(
        drafter, {"hidden_states": features[:, :-1], **shifted}, anchor - 1, num_drafts
    )


def run_block(drafter, inputs):
    first = 0 if drafter.config.sample_from_anchor else 1
    if isinstance(drafter, models.DFlash2DraftModel):
        slots, logits, _, _, places = drafter._backbone_forward(**inputs)
        before = drafter._predecessor_ids(inputs["input_ids"], places)
        candidates, scores = drafter.candidate_selector.select(logits, slots, before)
        return {"logits": among(candidates, scores, logits.shape[-1])[0, first:]}
    if not isinstance(drafter, models.DSparkDraftModel):
        return {"logits": drafter._backbone_forward(**inputs)[1][0, first:]}
    with patch("speculators.models.dspark.core.compute_metrics", return_value=(0, {})) as metrics:
        drafter(**inputs)
    logits, _, confidences = metrics.call_args.args[:3]
    outputs = {"logits": logits, "confidence_logits": confidences}
    return {name: value[0, first:] for name, value in outputs.items() if value is not None}


def run_eagle(drafter, inputs, row, num_drafts):
    seen, num_rows = [], inputs["input_ids"].shape[1]
    with drafter.lm_head.register_forward_hook(lambda _, __, logits: seen.append(logits[0])):
        if not isinstance(drafter, models.PEagleDraftModel):
            drafter(**inputs, **LOSS, ttt_steps=num_drafts)
            return {"logits": torch.stack([logits[row] for logits in seen])}
        starts = torch.tensor([*range(num_rows), *[row] * (num_drafts - 1)])
        depths = torch.tensor([*[0] * num_rows, *range(1, num_drafts)])
        sampler = "speculators.models.peagle.core.generate_cod_sample_indices"
        with patch(sampler, return_value=(starts, depths)):
            drafter(**inputs, **LOSS, num_depths=num_drafts)
        return {"logits": seen[0][starts == row]}


@torch.no_grad()
def main(job):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for folder, recipe in job["make"].items():
        make(folder, job["verifier"], job["token_ids"], **recipe)
    verifier = AutoModelForCausalLM.from_pretrained(job["verifier"], dtype=torch.float32)
    rounds = []
    for committed, drafts in job["rounds"]:
        tokens = committed + drafts + [0] * 4  # the package takes no anchor near the end
        states = verifier(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        rounds.append((states, tokens, len(committed) - 1, len(drafts)))
    for folder in map(Path, job["read"]):
        run_round = open_drafter(folder, verifier)
        results = [run_round(*one) for one in rounds]
        stacked = {name: torch.stack([result[name] for result in results]) for name in results[0]}
        save_file(stacked, folder / "oracle.safetensors")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
