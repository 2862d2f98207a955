"""The settings of commands that read prompts and answer them."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, ClassVar

from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting
from paradraft.core.settings.engine import OfflineSettings


@dataclass(frozen=True, kw_only=True)
class PromptColumn(Settings):
    prompt_column: str | None = setting(
        None, "the key or column of the prompts (default: a usual name)", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class PromptFiles(PromptColumn):
    prompts: tuple[Path, ...] = setting(
        MISSING,
        "JSON Lines, JSON, CSV, or text with one prompt a line",
        values.path,
        "FILE",
        "words",
    )
    max_prompts: int | None = setting(None, "from each file (default: all)", values.integer(1))


@dataclass(frozen=True, kw_only=True)
class Answering(Settings):
    """Named as a request's fields are."""

    title: ClassVar[str] = "Answers"

    max_tokens: int | None = setting(
        None, "in an answer (default: as many as fit)", values.integer(1)
    )
    temperature: float | None = setting(
        None, "0 is greedy (default: the model's, or 1)", values.temperature, "T"
    )
    seed: int | None = setting(
        None, "makes sampled answers repeatable", values.integer(0, 2**64 - 1)
    )

    @property
    def request_fields(self) -> dict[str, Any]:
        chosen = {name: getattr(self, name) for name in Answering.declared()}
        return {name: value for name, value in chosen.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class BatchSettings(PromptColumn, Answering, OfflineSettings):
    input_file: Path = setting(
        MISSING, "a batch file of OpenAI's, or any prompt file", values.path, "FILE", short="-i"
    )
    output_file: Path = setting(
        MISSING,
        "a line of JSON for each row; a killed run resumes",
        values.path,
        "FILE",
        short="-o",
    )
