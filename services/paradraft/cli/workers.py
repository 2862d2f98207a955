"""The command lines of the workers, from the flags of `serve` or `bench`."""

import json
import logging
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from paradraft.cli import learning, options, services
from paradraft.cluster.child import Child
from paradraft.core.deployment import WITHOUT_NETWORK, DrafterChoice
from paradraft.core.errors import UserError
from paradraft.core.gpus import gpu_number, list_gpus

log = logging.getLogger(__name__)

FLAGS = (*options.HARDWARE_FLAGS, *options.SPECULATION_FLAGS, "drafter_in_process")
SERVE_FLAGS = (*FLAGS, *options.ENGINE_FLAGS, *options.VLLM_FLAGS, "engine", "drafter_device")
FOR_TRAINER = (*learning.TRAINER_FLAGS, "chat_template")


@dataclass(frozen=True)
class Commands:
    model: str
    flags: dict[str, Any]  # by their names in a Namespace
    has_gpus: bool
    threads: int | None = None  # unless the flags have them
    may_swap: bool = False

    @classmethod
    def for_this_machine(cls, model: str, flags: dict[str, Any]) -> Self:
        return cls(model, flags, flags.get("engine") == "vllm" and bool(list_gpus()))

    @property
    def has_drafter_worker(self) -> bool:
        return not self.flags.get("drafter_in_process")

    @property
    def has_trainer(self) -> bool:
        return "learn" in self.flags

    @property
    def num_gpus(self) -> int:
        """Up to the last that a replica names."""
        return max(map(_count_gpus_up_to, self._serving_devices))

    @property
    def num_gpus_with_trainer(self) -> int:
        return max(self.num_gpus, _count_gpus_up_to(self._trainer_device))

    def for_trainer(self, verifiers: Sequence[str]) -> list[str]:
        names = ("learn", "threads", *FOR_TRAINER)
        flags = {name: value for name, value in self._flags.items() if name in names}
        flags["verifier_address"] = list(verifiers)
        taken = set(map(_count_gpus_up_to, self._serving_devices))
        if _count_gpus_up_to(self._trainer_device) not in taken:
            flags["dedicated"] = True
            if self._trainer_device == "cpu" and "threads" in flags:  # the gateway needs some too
                flags["threads"] = max(1, flags["threads"] // 2)
        return [*spell(flags), self.model]

    def for_drafter(self, choice: DrafterChoice) -> list[str]:
        flags = {
            name: value for name, value in self._flags.items() if name in options.HARDWARE_FLAGS
        }
        is_unplaced = self.flags.get("engine") == "vllm" and "drafter_device" not in self.flags
        if is_unplaced and not self.has_gpus:
            log.warning("No GPU was found, so the drafter runs on the CPU. See --drafter-device.")
        flags |= {"device": self._drafter_device, "drafter": choice.source}
        return [*spell(flags), f"--drafter-version={choice.version}", self.model]

    def for_verifier(self, choice: DrafterChoice) -> list[str]:
        not_its_own = {"drafter_in_process", "drafter_device", *FOR_TRAINER}
        if self.flags.get("engine") == "vllm":
            not_its_own.update(options.HARDWARE_FLAGS)
        flags = {name: value for name, value in self._flags.items() if name not in not_its_own}
        if choice[:2] == ("none", 0):  # after a swap the gateway sees to it, and lookup can return
            flags["no_lookup"] = True
        elif choice.is_neural and self.has_drafter_worker:
            flags["drafter_address"] = choice.address
        elif choice.is_neural:
            flags["drafter"] = choice.source
        may_need_room = self.may_swap and (choice.is_neural or self.has_trainer)
        if may_need_room and flags.get("engine") == "vllm" and self._drafter_device != "cpu":
            flags["swap_room"] = json.dumps([choice.source, self._drafter_device])
        return [*spell(flags), "--checked", self.model]

    @property
    def _flags(self) -> dict[str, Any]:
        return ({"threads": self.threads} if self.threads else {}) | self.flags

    @property
    def _serving_devices(self) -> list[str]:
        if self.flags.get("engine") == "vllm" and self.has_gpus:
            ranks = range(self.flags.get("tensor_parallel_size", 1))
            return [*(f"cuda:{rank}" for rank in ranks), self._drafter_device]
        return [self.flags.get("device", "cpu"), self._drafter_device]

    @property
    def _trainer_device(self) -> str:
        return self.flags.get("learn_device", "cpu")

    @property
    def _drafter_device(self) -> str:
        return place_drafter(self.flags, has_gpus=self.has_gpus)


def _count_gpus_up_to(device: str) -> int:
    return 0 if device == "cpu" else gpu_number(device) + 1


def start_verifier(children: ExitStack, model: str, source: str, flags: dict[str, Any]) -> Child:
    """With its drafter. Neither is restarted."""
    commands, choice = Commands.for_this_machine(model, flags), DrafterChoice(source)
    if choice.is_neural and commands.has_drafter_worker:
        drafter = children.enter_context(Child("drafter", commands.for_drafter(choice)))
        choice = choice._replace(address=drafter.wait_for_address())
    return children.enter_context(Child("verifier", commands.for_verifier(choice)))


def place_drafter(flags: dict[str, Any], *, has_gpus: bool) -> str:
    """Beside vLLM it takes the last rank's GPU, which NCCL can reach from the first rank's."""
    if device := flags.get("drafter_device") or flags.get("device"):
        return device
    if flags.get("engine") == "vllm" and has_gpus:
        return f"cuda:{flags.get('tensor_parallel_size', 1) - 1}"
    return "cpu"


def check_source(args: Namespace, source: str, *, will_learn: bool = False) -> None:
    if source == "lookup" and args.no_lookup:
        raise UserError("--no-lookup leaves nothing to draft with. Did you mean --drafter none?")
    has_drafter = source not in WITHOUT_NETWORK
    if args.drafter_in_process and not has_drafter:
        raise UserError("--drafter-in-process needs a neural drafter.")
    services.check_speculation(
        args,
        has_drafter=has_drafter or will_learn,
        is_remote=(has_drafter or will_learn) and not args.drafter_in_process,
        has_lookup=source != "none" and not args.no_lookup,
    )


def spell(flags: dict[str, Any]) -> list[str]:
    return [
        options.flag(name) if one is True else f"{options.flag(name)}={one}"
        for name, value in flags.items()
        for one in (value if isinstance(value, list) else [value])
    ]
