"""The plugin's `speculator_options`. docs/guides/gpus.md lists those that users may set."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import pydantic

from paradraft.core.errors import UserError
from paradraft.core.generation import DEFAULT_DRAFT_TIMEOUT_MS, Transport
from paradraft.learning.store import RecordingSettings
from paradraft.models.gguf.finding import is_gguf

METHOD = "paradraft"
WORKER_CLASS = "paradraft.verifier.vllm.worker.Worker"
STATE_CACHE_BYTES = 2**30

# Keys of a request's `extra_args`, which `vllm serve` calls `vllm_xargs`.
SPECULATION, COUNT_DRAFTS_AS = "speculation", "paradraft_count_drafts_as"
RECORDING, PREDICTION = "paradraft_recording", "paradraft_prediction"
CALL_OUTLINES = "paradraft_call_outlines"
PARTY, CACHE_SALT = "paradraft_party", "paradraft_cache_salt"

_with_units = pydantic.BeforeValidator(pydantic.TypeAdapter(pydantic.ByteSize).validate_python)
_Size = Annotated[pydantic.PositiveInt, _with_units]


@dataclass(frozen=True, kw_only=True)
class PluginOptions:
    __pydantic_config__ = pydantic.ConfigDict(extra="forbid")

    drafter_address: str = ""
    lookup: bool = True
    fixed_length: bool = False  # as it is anyway where vLLM's scheduler cannot be told of another
    draft_timeout_ms: pydantic.PositiveInt = DEFAULT_DRAFT_TIMEOUT_MS
    transport: Transport = "auto"
    state_cache_bytes: _Size = STATE_CACHE_BYTES

    # For the engine and the plugin themselves.
    tap_layers: list[int] = field(default_factory=list)
    fingerprint: tuple[str, str] = ("", "")
    side_channel_key: str = ""
    shares_states: bool = False
    recording: RecordingSettings | None = None

    @property
    def lacks_taps(self) -> bool:
        return bool(self.drafter_address) and not any(self.fingerprint)

    @classmethod
    def parse(cls, given: dict[str, Any] | None) -> Self:
        try:
            return pydantic.TypeAdapter(cls).validate_python(given or {})
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"speculator_options, {problem['loc'][0]}: {problem['msg']}."
            ) from error


def draft_widths(widest: int) -> list[int]:
    """What a batch's drafts may be padded to. Each takes a set of CUDA graphs."""
    return sorted({0, 1, -(-widest // 2), widest})


def check_model(name: str) -> None:
    if is_gguf(name):
        raise UserError(f"{name} is a GGUF, which only --engine native runs.")
