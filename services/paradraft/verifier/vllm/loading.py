"""From a model's name and the user's settings to a running vLLM."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from paradraft.core.errors import UserError
from paradraft.core.generation import LARGEST_USUAL_BATCH
from paradraft.core.gpus import Gpu, list_gpus, share_for_vllm
from paradraft.core.settings.engine import VllmSettings
from paradraft.learning.recorder import layers_to_record
from paradraft.models.source import ModelSource
from paradraft.rpc.local_channel import make_key
from paradraft.verifier.vllm.handshake import learn_taps
from paradraft.verifier.vllm.options import (
    METHOD,
    WORKER_CLASS,
    PluginOptions,
    check_model,
    draft_widths,
)
from paradraft.verifier.vllm.releases import check_release
from paradraft.verifier.vllm.side_channel import SideChannel

if TYPE_CHECKING:
    from paradraft.verifier.vllm.engine import VllmEngine

log = logging.getLogger(__name__)

LOOKUP_WIDTH = 8
MIN_SEQUENCES_TO_SPARE_THREE = 32
USUAL_BATCHED_TOKENS = 2048  # vLLM's smallest default

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # gRPC's threads do not survive a fork
}
# vLLM's arguments that the gateway or the plugin depends on.
_TAKEN = (
    *("model", "revision", "tokenizer", "skip_tokenizer_init", "runner", "disable_log_stats"),
    *("speculative_config", "worker_cls", "structured_outputs_config", "stream_interval"),
    *("logprobs_mode", "max_logprobs", "data_parallel_size", "pipeline_parallel_size"),
    "distributed_executor_backend",
)


def load_engine(
    model: ModelSource,
    settings: VllmSettings,
    plugin: PluginOptions | None,
    draft_length: int | None,
    reserved: Mapping[int, int] | None = None,
) -> "VllmEngine":
    """Without a `draft_length`, the length follows the load. `reserved` is bytes, by GPU."""
    check_model(model.name)
    check_release()
    settings = replace(settings, max_num_seqs=settings.max_num_seqs or LARGEST_USUAL_BATCH)
    os.environ.update(_ENVIRONMENT | os.environ)
    from vllm.usage.usage_lib import UsageContext

    from paradraft.verifier.vllm.engine import VllmEngine

    arguments = _parse_arguments(model.name, settings)
    arguments.structured_outputs_config.backend = "guidance"
    if plugin:
        plugin, drafter = learn_taps(plugin, model)
        if plugin.recording:
            layers = layers_to_record(tuple(plugin.tap_layers), plugin.recording.num_layers)
            fingerprint = model.fingerprint  # for a later drafter
            plugin = replace(plugin, tap_layers=list(layers), fingerprint=fingerprint)
        plugin = replace(plugin, side_channel_key=make_key(), fixed_length=bool(draft_length))
        widest = draft_length or (drafter.block_size if drafter else LOOKUP_WIDTH)
        arguments.speculative_config = _describe_speculation(plugin, widest, arguments)
        arguments.worker_cls = WORKER_CLASS
    if not settings.gpu_memory_utilization:
        arguments.gpu_memory_utilization = choose_share(settings, reserved or {})

    try:
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        channel = SideChannel(plugin.side_channel_key) if plugin else None
        return VllmEngine(config, model.eos_tokens, channel)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"vLLM did not start: {error}") from error


def _parse_arguments(model: str, settings: VllmSettings) -> Any:
    """With vLLM's own parser, so that each is spelled as for `vllm serve`."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise UserError(f"--engine-arg: {message}")

    own = {name: getattr(settings, name) for name in VllmSettings.declared()}
    del own["engine_arg"], own["enable_prefix_caching"], own["max_token_gap_ms"]
    if settings.kv_cache_dtype == "auto":
        del own["kv_cache_dtype"]
    taken = {*_TAKEN, *own}
    for given in settings.engine_arg:
        name = given.partition("=")[0].partition(".")[0].removeprefix("--").replace("-", "_")
        if name in own:
            refuse(f"give --{name.replace('_', '-')} as a flag of its own.")
        if name.removeprefix("no_") in taken:
            refuse(f"Paradraft sets {name} itself.")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    parser.error = refuse
    parser.set_defaults(scheduling_policy="priority")  # among equals, that is first come first
    parsed = parser.parse_args([f"--{given.removeprefix('--')}" for given in settings.engine_arg])
    vars(parsed).update({name: value for name, value in own.items() if value})
    name, _, revision = (model, "", "") if Path(model).is_dir() else model.partition("@")
    parsed.model, parsed.revision = name, revision or None  # offline, vLLM looks it up at once
    parsed.language_model_only = True  # the gateway takes no images
    if not settings.enable_prefix_caching:
        parsed.enable_prefix_caching = False
    if settings.tensor_parallel_size > 1:  # in a Ray actor, vLLM would ask Ray for its GPUs again
        parsed.distributed_executor_backend = "mp"
    return EngineArgs.from_cli_args(parsed)


def _describe_speculation(plugin: PluginOptions, widest: int, arguments: Any) -> dict[str, Any]:
    config = {
        "method": METHOD,
        "num_speculative_tokens": widest,
        "speculator_options": asdict(plugin),
    }
    num_sequences = arguments.max_num_seqs
    num_rows = (
        min(arguments.max_num_batched_tokens or USUAL_BATCHED_TOKENS, USUAL_BATCHED_TOKENS) // 2
    )
    may_narrow = (
        num_sequences >= MIN_SEQUENCES_TO_SPARE_THREE or num_sequences * (1 + widest) > num_rows
    )
    if may_narrow and not plugin.fixed_length:
        config["num_speculative_tokens_per_batch_size"] = plan_widths(
            widest, num_sequences, num_rows
        )
    return config


def plan_widths(widest: int, max_sequences: int, max_rows: int) -> list[tuple[int, int, int]]:
    """The widest draft for each range of batches. The scheduler sets its rows aside, used or not.

    vLLM captures a width for every batch up to the last that has it here. So each width gets some.
    """
    schedule, first = [], 1
    for num_narrower, width in reversed(list(enumerate(draft_widths(widest)))):
        last = (
            min(max_sequences - num_narrower, max_rows // (1 + width)) if width else max_sequences
        )
        if first <= last:
            schedule.append((first, last, width))
            first = last + 1
    return schedule


def choose_share(settings: VllmSettings, reserved: Mapping[int, int]) -> float | None:
    """The drafter is running by now, so what it holds is not free."""
    if not (gpus := list_gpus()[: settings.tensor_parallel_size]):
        return None
    share = share_for_vllm(
        [Gpu(total, free - reserved.get(index, 0)) for index, (total, free) in enumerate(gpus)]
    )
    if share <= 0:
        raise UserError("A GPU has no memory left for vLLM.")
    log.info("vLLM takes %.0f%% of each GPU's memory.", 100 * share)
    return share
