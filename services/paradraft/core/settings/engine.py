"""The settings of a model and its drafter, wherever they run."""

from dataclasses import dataclass
from typing import ClassVar, get_args

from paradraft.core.cores import count_cores
from paradraft.core.deployment import SELF, WITHOUT_NETWORK
from paradraft.core.errors import UserError
from paradraft.core.generation import DEFAULT_DRAFT_TIMEOUT_MS, Transport
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, choice, setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALGORITHMS = ("eagle3", "peagle", "dflash", "dspark")
# The fastest first.
INSTRUCTION_SETS = ("avx512-vnni", "avx512", "avx2", "neon-dot", "neon", "portable")
CACHE_BYTES_PER_NUMBER = {"auto": 4, "float16": 2, "int8_per_token_head": 1}  # on the C kernels
MIN_LEARNING_BYTES = 10**6
# Unless told otherwise, the cache holds at least one sequence of full length, within these bounds.
MIN_DEFAULT_CACHE_BYTES = 768 * 2**20
MAX_DEFAULT_CACHE_BYTES = 4 * 2**30
# On a GPU it takes so much of the spare memory, unless others may yet come to that GPU.
FULL_CACHE_SHARE, MODEST_CACHE_SHARE = 0.9, 0.5


@dataclass(frozen=True, kw_only=True)
class ModelChoice(Settings):
    model: str = setting(
        DEFAULT_MODEL,
        "a hub id, a folder, a GGUF file or REPO:Q4_K_M",
        metavar="MODEL",
        form="positional",
    )


@dataclass(frozen=True, kw_only=True)
class Quantization(Settings):
    title: ClassVar[str] = "Hardware"

    quantization: str | None = choice(
        None, "round the weights on loading, which changes the model", "q8_0", "q4_0"
    )


@dataclass(frozen=True, kw_only=True)
class Lora(Settings):
    lora: str | None = setting(None, "a PEFT adapter, merged on loading", values.folder, "DIR")


@dataclass(frozen=True, kw_only=True)
class DrafterSource(Settings):
    drafter: str | None = setting(
        None,
        "a folder, hub id or GGUF, self, mtp, bundled, lookup or none (default: the best here)",
        metavar="SOURCE",
    )


@dataclass(frozen=True, kw_only=True)
class Hardware(Settings):
    title: ClassVar[str] = "Hardware"

    device: str = setting("cpu", "to run on", values.device, "cpu|cuda|cuda:N")
    kernels: str = setting(
        "auto",
        f"or {', '.join(INSTRUCTION_SETS)}, torch",
        values.one_of("auto", *INSTRUCTION_SETS, "torch"),
        "NAME",
    )
    threads: int | None = setting(
        None, "of the kernels (default: one a core)", values.integer(1, 1024)
    )

    @property
    def num_threads(self) -> int:
        return self.threads or count_cores()


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    """None leaves the choice to the engine."""

    title: ClassVar[str] = "Capacity, with the native engine's defaults"

    max_model_len: int | None = setting(
        None, "tokens in a prompt and its answer (default: the model's)", values.integer(1)
    )
    max_num_seqs: int | None = setting(
        None, "sequences in a step (default: 64, or 256 on a GPU)", values.integer(1)
    )
    max_num_batched_tokens: int | None = setting(
        None, "tokens in a step (default: 384, or 1024 on a GPU)", values.integer(1)
    )
    max_token_gap_ms: int | None = setting(
        None,
        "in a stream, while others' prompts are read (default: six usual gaps)",
        values.integer(1, 10_000),
    )
    kv_cache_dtype: str = setting(
        "auto", "or float16 or int8_per_token_head, which change answers a little", metavar="TYPE"
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        "such as 2GiB (default: one sequence, or what a GPU can spare)",
        values.cache_size,
        "SIZE",
    )
    enable_prefix_caching: bool = setting(True, "let no request use what another has computed")

    def choose_cache_bytes(self, of_one_sequence: int) -> int:
        limit = of_one_sequence if self.max_model_len else MAX_DEFAULT_CACHE_BYTES
        default = max(MIN_DEFAULT_CACHE_BYTES, min(of_one_sequence, limit))
        return self.kv_cache_memory_bytes or default


@dataclass(frozen=True, kw_only=True)
class VllmOptions(Settings):
    title: ClassVar[str] = "Engine"

    tensor_parallel_size: int = setting(1, "vLLM's GPUs", values.integer(1, 64))
    gpu_memory_utilization: float | None = setting(
        None, "vLLM's (default: 0.92, or what the drafter leaves)", values.share, "SHARE"
    )
    engine_arg: tuple[str, ...] = setting(
        (), "another of vLLM's, such as enforce-eager; repeatable", metavar="NAME[=VALUE]"
    )


@dataclass(frozen=True, kw_only=True)
class VllmSettings(VllmOptions, EngineSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class EngineChoice(VllmOptions):
    engine: str = choice("native", "that runs the model", "native", "vllm")

    def check(self) -> None:
        super().check()
        if self.engine != "vllm":
            self.refuse("needs --engine vllm", VllmOptions)
            self._check_cache_dtype()
        elif self.narrow(EngineSettings).max_token_gap_ms:
            raise UserError(
                "--max-token-gap-ms needs --engine native. vLLM counts a step's tokens."
            )
        elif self.narrow(Lora).lora:
            raise UserError("--lora needs --engine native. For vLLM, merge the adapter with PEFT.")

    def _check_cache_dtype(self) -> None:
        dtype = self.narrow(EngineSettings).kv_cache_dtype
        if dtype not in CACHE_BYTES_PER_NUMBER:
            raise UserError(
                f"--kv-cache-dtype {dtype} is none of the native engine's: "
                f"{', '.join(CACHE_BYTES_PER_NUMBER)}. Others need --engine vllm."
            )

    def refuse_on_vllm(self, *settings: str | type[Settings]) -> None:
        if self.engine == "vllm":
            self.refuse("needs --engine native", *settings)


@dataclass(frozen=True, kw_only=True)
class Speculation(Settings):
    title: ClassVar[str] = "Speculation"

    num_speculative_tokens: int | None = setting(
        None, "fix the draft length (default: the fastest at the load)", values.draft_length
    )
    lookup: bool = setting(True, "never draft from the request's own text or past answers")
    draft_sample_method: str = setting(
        "shared-noise",
        "or probabilistic, for unseeded requests",
        values.one_of("shared-noise", "probabilistic"),
        "NAME",
    )

    def check_source(self, source: str, *, is_remote: bool, will_learn: bool = False) -> None:
        """`is_remote` if a neural drafter has, or would have, a process of its own."""
        has_drafter = source not in WITHOUT_NETWORK or will_learn
        if source == "lookup" and not self.lookup:
            raise UserError(
                "--no-lookup leaves nothing to draft with. Did you mean --drafter none?"
            )
        if source == SELF and self.narrow(Quantization).quantization == "q4_0":
            raise UserError("With --quantization q4_0, --drafter self would be no smaller.")
        if source == "none" and not has_drafter:
            self.refuse("needs a drafter or lookup", "num_speculative_tokens")
        if not has_drafter:
            self.refuse("needs a neural drafter", "draft_sample_method")
        if not (has_drafter and is_remote):
            self.refuse("needs a neural drafter in a process of its own", DrafterLink)


@dataclass(frozen=True, kw_only=True)
class DrafterLink(Settings):
    title: ClassVar[str] = "Speculation"

    draft_timeout_ms: int = setting(
        DEFAULT_DRAFT_TIMEOUT_MS, "by which a draft round may be late", values.integer(1)
    )
    transport: Transport = choice("auto", "of hidden states to the drafter", *get_args(Transport))


@dataclass(frozen=True, kw_only=True)
class LearningFolder(Settings):
    title: ClassVar[str] = "Learning"

    learn: str | None = setting(
        None, "learn better drafters from requests, whose text it keeps", values.folder, "DIR"
    )


@dataclass(frozen=True, kw_only=True)
class RecordingLimits(LearningFolder):
    learn_max_disk: int = setting(
        4 * 2**30, "for recorded requests (default: 4GiB)", values.byte_size, "SIZE"
    )
    learn_max_age: float = setting(
        7 * 24, "after which they are deleted", values.positive_number, "HOURS"
    )

    def check(self) -> None:
        super().check()
        if not self.learn:
            self.refuse("needs --learn", RecordingLimits)
        if self.learn_max_disk < MIN_LEARNING_BYTES:
            raise UserError("--learn-max-disk must be at least 1MB.")


@dataclass(frozen=True, kw_only=True)
class Template(Settings):
    title: ClassVar[str] = "Text"

    chat_template: str | None = setting(
        None, "in Jinja (default: the model's)", values.template_source, "FILE|TEMPLATE"
    )


@dataclass(frozen=True, kw_only=True)
class TextSettings(Template):
    served_model_name: tuple[str, ...] = setting(
        (), "what clients call the model; repeatable (default: MODEL)", metavar="NAME"
    )
    tool_call_parser: str | None = setting(
        None, "such as hermes (default: as the chat template shows)", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class EngineConfig(
    ModelChoice,
    Lora,
    Speculation,
    DrafterLink,
    EngineSettings,
    EngineChoice,
    Hardware,
    Quantization,
    RecordingLimits,
):
    """All that `build_engine` needs."""

    drafter: str | None = setting(
        None, "a folder, a hub id, self, mtp or bundled, run in this process", metavar="SOURCE"
    )
    drafter_address: str | None = setting(
        None, "of a drafter worker (default: lookup alone)", metavar="HOST:PORT"
    )
    gpu_drafter: tuple[str, str] | None = None  # the source and the GPU of a drafter worker
    may_swap_drafter: bool = False
    cache_share: float = MODEST_CACHE_SHARE


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(
    ModelChoice,
    Lora,
    DrafterSource,
    Speculation,
    EngineSettings,
    EngineChoice,
    Hardware,
    Quantization,
    TextSettings,
):
    """For a model in this process, with no server."""

    def check(self) -> None:
        super().check()
        self.refuse_on_vllm("draft_sample_method", Quantization)
