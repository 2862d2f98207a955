"""The settings of each service, and of `serve` and `replica`, which start several."""

from dataclasses import dataclass
from typing import ClassVar

from paradraft.core.deployment import WITHOUT_NETWORK, Role
from paradraft.core.errors import UserError
from paradraft.core.generation import MAX_OPEN_SEQUENCES
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting
from paradraft.core.settings.engine import (
    ALGORITHMS,
    FULL_CACHE_SHARE,
    MODEST_CACHE_SHARE,
    DrafterLink,
    DrafterSource,
    EngineChoice,
    EngineConfig,
    EngineSettings,
    Hardware,
    LearningFolder,
    Lora,
    ModelChoice,
    Quantization,
    RecordingLimits,
    Speculation,
    Template,
    TextSettings,
)

LOOPBACK = "127.0.0.1"
GATEWAY_PORT, VERIFIER_PORT, DRAFTER_PORT, TRAINER_PORT = 8000, 50051, 50052, 50053
DEFAULT_URL = f"http://{LOOPBACK}:{GATEWAY_PORT}"


def _port(default: int) -> int:
    port: int = setting(default, "0 takes a free one", values.integer(0, 65535))
    return port


@dataclass(frozen=True, kw_only=True)
class Service(ModelChoice):
    role: ClassVar[str]  # the command that runs it

    host: str = setting(LOOPBACK, "to listen on", metavar="HOST")
    port: int = _port(GATEWAY_PORT)


@dataclass(frozen=True, kw_only=True)
class Draining(Settings):
    title: ClassVar[str] = "Limits"

    drain_seconds: float = setting(
        30, "that open requests get after SIGTERM", values.positive_number, "S"
    )


@dataclass(frozen=True, kw_only=True)
class Stalling(Draining):
    stall_seconds: float = setting(
        120, "that a step may take, or its verifier exits", values.positive_number, "S"
    )


@dataclass(frozen=True, kw_only=True)
class Admission(Draining):
    max_concurrent_requests: int = setting(
        MAX_OPEN_SEQUENCES, "choices that may run or wait", values.integer(1, 4000)
    )
    failover_seconds: float = setting(
        60, "that requests wait when no replica is left", values.positive_number, "S"
    )


@dataclass(frozen=True, kw_only=True)
class ApiKeys(Settings):
    title: ClassVar[str] = "Access"

    api_key: tuple[str, ...] = setting((), "the API's bearer token; repeatable", metavar="KEY")


@dataclass(frozen=True, kw_only=True)
class Access(ApiKeys):
    admin_key: str | None = setting(None, "opens /admin to this bearer token", metavar="KEY")
    allowed_origins: tuple[str, ...] = setting(
        (), "web pages that may call, besides those on loopback", values.origins, "ORIGIN,..."
    )
    allowed_hosts: tuple[str, ...] = setting(
        (), "the server's names, besides addresses and local names", values.hosts, "NAME,..."
    )
    one_party: bool = setting(False, "all clients trust each other: draft from any past answer")

    def check(self) -> None:
        super().check()
        if self.admin_key in self.api_key:
            raise UserError("--admin-key must differ from --api-key, which every client has.")


@dataclass(frozen=True, kw_only=True)
class Verifiers(Settings):
    verifier_address: tuple[str, ...] = setting(
        (f"{LOOPBACK}:{VERIFIER_PORT}",), "of the verifiers", values.addresses, "HOST:PORT,..."
    )


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    title: ClassVar[str] = "Learning"

    learn_device: str = setting("cpu", "to train on", values.device, "cpu|cuda:N")
    learn_algorithm: str = setting(
        "eagle3", f"of a first drafter: {', '.join(ALGORITHMS)}", values.one_of(*ALGORITHMS), "NAME"
    )


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(Service, Verifiers, Access, TextSettings, Admission, LearningFolder):
    role: ClassVar[str] = "gateway"


@dataclass(frozen=True, kw_only=True)
class VerifierSettings(Service, EngineConfig, Stalling):
    role: ClassVar[Role] = "verifier"

    port: int = _port(VERIFIER_PORT)
    is_supervised: bool = False  # so its parent holds the folder of --learn

    def check(self) -> None:
        super().check()
        if self.drafter:
            self.refuse("cannot go with --drafter", "drafter_address")
        self.refuse_on_vllm("drafter", "draft_sample_method", Hardware, Quantization)
        source = self.drafter or self.drafter_address or ("lookup" if self.lookup else "none")
        self.check_source(source, is_remote=bool(self.drafter_address))


@dataclass(frozen=True, kw_only=True)
class DrafterSettings(Service, Lora, Hardware):
    role: ClassVar[Role] = "drafter"

    drafter: str = setting("bundled", "a folder, a hub id, self, mtp or bundled", metavar="SOURCE")
    port: int = _port(DRAFTER_PORT)
    version: int = 0  # each swap raises it


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(Service, Lora, Verifiers, LearningFolder, Training, Template):
    role: ClassVar[Role] = "trainer"

    port: int = _port(TRAINER_PORT)
    threads: int | None = setting(
        None, "to train with (default: one a core)", values.integer(1, 1024)
    )
    dedicated: bool = setting(False, "train all the time, and not only while the verifiers idle")

    def check(self) -> None:
        super().check()
        if not self.learn:
            raise UserError("--learn is required.")


WorkerSettings = VerifierSettings | DrafterSettings | TrainerSettings


@dataclass(frozen=True, kw_only=True)
class InProcess(Settings):
    title: ClassVar[str] = "Speculation"

    drafter_in_process: bool = setting(
        False, "no hop, but the drafter's failures are the verifier's"
    )


@dataclass(frozen=True, kw_only=True)
class ReplicaSettings(
    Service,
    Lora,
    DrafterSource,
    Speculation,
    DrafterLink,
    InProcess,
    EngineSettings,
    EngineChoice,
    Hardware,
    Quantization,
    RecordingLimits,
    Stalling,
):
    """A verifier and its drafter."""

    port: int = _port(VERIFIER_PORT)
    drafter_device: str | None = setting(
        None, "the drafter's (default: --device, or vLLM's last GPU)", values.device, "cpu|cuda:N"
    )

    @property
    def may_swap(self) -> bool:
        """A replica cannot know what its gateways will ask."""
        return not self.drafter_in_process

    @property
    def has_trainer(self) -> bool:
        return False

    @property
    def cache_share(self) -> float:
        """Recording and training take memory that cannot be foreseen."""
        return MODEST_CACHE_SHARE if self.learn else FULL_CACHE_SHARE

    def place_drafter(self, *, has_gpus: bool) -> str:
        """Beside vLLM it takes the last rank's GPU, which NCCL can reach from the first rank's."""
        usual = (
            f"cuda:{self.tensor_parallel_size - 1}"
            if self.engine == "vllm" and has_gpus
            else self.device
        )
        return self.drafter_device or usual

    def check_drafter(self, source: str) -> None:
        will_learn = self.has_trainer
        if self.drafter_in_process and self.learn:
            raise UserError("--learn swaps drafters, which --drafter-in-process rules out.")
        if self.drafter_in_process and source in WITHOUT_NETWORK:
            raise UserError("--drafter-in-process needs a neural drafter.")
        self.refuse_on_vllm("draft_sample_method", "device", InProcess, Quantization)
        self.check_source(source, is_remote=not self.drafter_in_process, will_learn=will_learn)
        if self.drafter_in_process or (source in WITHOUT_NETWORK and not will_learn):
            self.refuse_on_vllm(Hardware)
            self.refuse("needs a neural drafter in a process of its own", "drafter_device")


@dataclass(frozen=True, kw_only=True)
class Placement(Settings):
    title: ClassVar[str] = "Placement"

    replicas: int = setting(1, "verifiers, each with a drafter", values.integer(1, 256))
    ray_address: str | None = setting(
        None, "join this cluster, from one of its nodes", metavar="auto|HOST:PORT"
    )
    ray: bool = setting(True, "run the workers as child processes")
    dry_run: bool = setting(False, "only show placement and memory, from the configs")
    gpu_memory: int | None = setting(
        None, "of each GPU in a dry run (default: as found, or an A100's)", values.byte_size, "SIZE"
    )

    def check(self) -> None:
        super().check()
        if not self.ray:
            self.refuse("cannot go with --no-ray", "ray_address")
        if self.gpu_memory is not None and not (self.dry_run and self.gpu_memory):
            raise UserError("--gpu-memory is a size above 0, for --dry-run.")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(ReplicaSettings, Training, Admission, Access, TextSettings, Placement):
    port: int = _port(GATEWAY_PORT)

    @property
    def may_swap(self) -> bool:
        return bool(self.admin_key or self.learn) and not self.drafter_in_process

    def check(self) -> None:
        super().check()
        if not self.learn:
            self.refuse("needs --learn", Training)

    @property
    def has_trainer(self) -> bool:
        return bool(self.learn)

    def check_drafter(self, source: str) -> None:
        super().check_drafter(source)
        if source not in WITHOUT_NETWORK:
            reason = f"is for a model without a drafter, and {source} keeps its own"
            self.refuse(f"{reason}. Add --drafter lookup to start from nothing", "learn_algorithm")
