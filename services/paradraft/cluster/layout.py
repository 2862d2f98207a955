"""What each worker of a replica is told, and which devices they take."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from paradraft.core.deployment import DrafterChoice
from paradraft.core.gpus import gpu_number, list_gpus
from paradraft.core.settings.services import (
    LOOPBACK,
    DrafterSettings,
    ReplicaSettings,
    TrainerSettings,
    Training,
    VerifierSettings,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    settings: ReplicaSettings
    has_gpus: bool

    @classmethod
    def for_this_machine(cls, settings: ReplicaSettings) -> Self:
        return cls(settings, settings.engine == "vllm" and bool(list_gpus()))

    @property
    def num_gpus(self) -> int:
        """Up to the last that a replica names."""
        return max(map(_count_gpus_up_to, self._serving_devices))

    @property
    def num_gpus_with_trainer(self) -> int:
        return max(self.num_gpus, _count_gpus_up_to(self.settings.narrow(Training).learn_device))

    @property
    def starts_drafter_first(self) -> bool:
        """vLLM must know its taps, and a verifier on a GPU what memory is left."""
        return self.settings.engine == "vllm" or self.settings.device != "cpu"

    def needs_drafter_worker(self, choice: DrafterChoice) -> bool:
        return choice.is_neural and not self.settings.drafter_in_process

    def for_trainer(self, verifiers: Sequence[str]) -> TrainerSettings:
        device, threads = self.settings.narrow(Training).learn_device, self.settings.threads
        is_dedicated = _count_gpus_up_to(device) not in map(
            _count_gpus_up_to, self._serving_devices
        )
        if is_dedicated and device == "cpu" and threads:  # the gateway needs some too
            threads = max(1, threads // 2)
        return self.settings.narrow(
            TrainerSettings,
            host=LOOPBACK,
            port=0,
            verifier_address=tuple(verifiers),
            dedicated=is_dedicated,
            threads=threads,
        )

    def for_drafter(self, choice: DrafterChoice) -> DrafterSettings:
        if self.settings.engine == "vllm" and not (self.settings.drafter_device or self.has_gpus):
            log.warning("No GPU was found, so the drafter runs on the CPU. See --drafter-device.")
        return self.settings.narrow(
            DrafterSettings,
            host=LOOPBACK,
            port=0,
            device=self._drafter_device,
            drafter=choice.source,
            version=choice.version,
        )

    def for_verifier(self, choice: DrafterChoice) -> VerifierSettings:
        settings, is_remote = self.settings, self.needs_drafter_worker(choice)
        needs_room = self._drafter_device != "cpu" and (is_remote or settings.learn)
        return settings.narrow(
            VerifierSettings,
            host=LOOPBACK,
            port=0,
            is_supervised=True,
            # After a swap to none the gateway sees to it, and lookup can return.
            lookup=settings.lookup and choice[:2] != ("none", 0),
            drafter=choice.source if choice.is_neural and not is_remote else None,
            drafter_address=choice.address if is_remote else None,
            gpu_drafter=(choice.source, self._drafter_device) if needs_room else None,
            may_swap_drafter=settings.may_swap,
            cache_share=settings.cache_share,
        )

    @property
    def _serving_devices(self) -> list[str]:
        if self.settings.engine == "vllm" and self.has_gpus:
            ranks = range(self.settings.tensor_parallel_size)
            return [*(f"cuda:{rank}" for rank in ranks), self._drafter_device]
        return [self.settings.device, self._drafter_device]

    @property
    def _drafter_device(self) -> str:
        return self.settings.place_drafter(has_gpus=self.has_gpus)


def _count_gpus_up_to(device: str) -> int:
    return 0 if device == "cpu" else gpu_number(device) + 1
