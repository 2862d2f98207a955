"""`paradraft serve --dry-run`."""

import psutil

from paradraft.core.deployment import WITHOUT_NETWORK
from paradraft.core.gpus import list_gpus
from paradraft.core.settings.engine import Hardware, VllmSettings
from paradraft.core.settings.services import ServeSettings
from paradraft.models.source import ModelSource
from paradraft.rpc.tensor_link import why_no_link
from paradraft.runtime.memory_plan import (
    GIB,
    MemoryPlan,
    expect_drafter,
    plan_drafter,
    plan_native,
    plan_vllm,
)

A100_BYTES = 79 * GIB + GIB // 4  # what CUDA finds on the 80 GB card
MAX_ASSUMED_GPUS = 64


def dry_run(settings: ServeSettings, model: ModelSource, source: str) -> None:
    is_vllm, sizes = settings.engine == "vllm", [gpu.total_bytes for gpu in list_gpus()]
    if is_assumed := bool(settings.gpu_memory or not sizes):
        sizes = [settings.gpu_memory or A100_BYTES] * (MAX_ASSUMED_GPUS * settings.replicas)
    gpus = {f"cuda:{index}": size for index, size in enumerate(sizes)}
    plan, drafter = MemoryPlan({"cpu": psutil.virtual_memory().total, **gpus}), None
    device = "cuda:0" if is_vllm else _numbered(settings.device)
    if source not in WITHOUT_NETWORK or settings.learn:
        place = settings.narrow(Hardware, device=_numbered(settings.place_drafter(has_gpus=True)))
        drafter = expect_drafter(model, source, place, may_be_swapped=settings.may_swap)
        plan_drafter(plan, drafter)
    if is_vllm:
        plan_vllm(plan, model, settings.narrow(VllmSettings), drafter)
    else:
        hardware = settings.narrow(Hardware, device=device)
        plan_native(
            plan, model, settings, hardware, drafter, settings.quantization, settings.cache_share
        )
    if settings.replicas > 1 and settings.ray_address:
        plan.notes.append("Each replica takes as much, wherever it runs.")
    elif settings.replicas > 1:
        plan.replicate(settings.replicas)

    print(f"{settings.model} on the {settings.engine} engine, with the drafter {source}")
    _show(plan)
    if drafter and settings.transport in ("ipc", "nccl") and device != drafter.device:
        obstacle = why_no_link(device, drafter.device)
        if obstacle or settings.transport == "ipc":
            print(f"Hidden states would go through the host: {obstacle or 'the devices differ'}.")
    if is_assumed and gpus.keys() & plan.holdings.keys():
        print(f"GPUs of {sizes[0] / GIB:.1f} GiB are assumed. --gpu-memory sets their size.")
    if settings.engine_arg:
        print("These figures leave out any --engine-arg.")
    if settings.learn:
        print("These figures leave out what --learn records and trains.")
    plan.check()
    print("It fits.")


def _show(plan: MemoryPlan) -> None:
    for device, held in sorted(plan.holdings.items()):
        print(f"\n{device}, {plan.capacities[device] / GIB:.1f} GiB")
        for what, num_bytes in [*held.items(), ("Free", plan.left_on(device))]:
            print(f"  {what:<30}{num_bytes / GIB:7.1f}")
    print("", *plan.notes, sep="\n")


def _numbered(device: str) -> str:
    return "cuda:0" if device == "cuda" else device
