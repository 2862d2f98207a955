"""`paradraft serve --dry-run`."""

from argparse import Namespace
from dataclasses import replace

import psutil

from paradraft.cli import engines, options, workers
from paradraft.core.deployment import WITHOUT_NETWORK
from paradraft.core.gpus import list_gpus
from paradraft.models import open_model
from paradraft.plan.budget import GIB, MemoryPlan, plan_drafter, plan_native, plan_vllm
from paradraft.rpc.tensor_link import why_no_link
from paradraft.verifier.native.loading import EngineSettings

A100_BYTES = 79 * GIB + GIB // 4  # what CUDA finds on the 80 GB card
MAX_ASSUMED_GPUS = 64


def run(args: Namespace, source: str, *, may_swap: bool) -> None:
    is_vllm, sizes = args.engine == "vllm", [gpu.total_bytes for gpu in list_gpus()]
    if is_assumed := bool(args.gpu_memory or not sizes):
        sizes = [args.gpu_memory or A100_BYTES] * (MAX_ASSUMED_GPUS * args.replicas)
    gpus = {f"cuda:{index}": size for index, size in enumerate(sizes)}
    budget, drafter = MemoryPlan({"cpu": psutil.virtual_memory().total, **gpus}), None
    device = "cuda:0" if is_vllm else _numbered(args.device or "cpu")
    hardware = replace(options.hardware(args), device=device)

    if source not in WITHOUT_NETWORK or args.learn:
        flags = options.given(args, workers.SERVE_FLAGS)
        place = replace(hardware, device=_numbered(workers.place_drafter(flags, has_gpus=True)))
        drafter = engines.expect_drafter(
            open_model(args.model), source, place, may_be_swapped=may_swap
        )
        plan_drafter(budget, drafter)
    if is_vllm:
        plan_vllm(budget, open_model(args.model), engines.vllm_settings(args), drafter)
    else:
        settings = EngineSettings(**options.given(args, options.ENGINE_FLAGS))
        plan_native(budget, open_model(args.model), settings, hardware, drafter)
    if args.replicas > 1 and args.ray_address:
        budget.notes.append("Each replica takes as much, wherever it runs.")
    elif args.replicas > 1:
        budget.replicate(args.replicas)

    print(f"{args.model} on the {args.engine or 'native'} engine, with the drafter {source}")
    _show(budget)
    if drafter and args.transport == "nccl" and (obstacle := why_no_link(device, drafter.device)):
        print(f"Hidden states would go by gRPC: {obstacle}.")
    if is_assumed and gpus.keys() & budget.holdings.keys():
        print(f"GPUs of {sizes[0] / GIB:.1f} GiB are assumed. --gpu-memory sets their size.")
    if args.engine_arg:
        print("These figures leave out any --engine-arg.")
    if args.learn:
        print("These figures leave out what --learn records and trains.")
    budget.check()
    print("It fits.")


def _show(budget: MemoryPlan) -> None:
    for device, held in sorted(budget.holdings.items()):
        print(f"\n{device}, {budget.capacities[device] / GIB:.1f} GiB")
        for what, num_bytes in [*held.items(), ("Free", budget.left_on(device))]:
            print(f"  {what:<30}{num_bytes / GIB:7.1f}")
    print("", *budget.notes, sep="\n")


def _numbered(device: str) -> str:
    return "cuda:0" if device == "cuda" else device
