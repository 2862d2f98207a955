"""The settings of commands that read prompt files."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting


@dataclass(frozen=True, kw_only=True)
class PromptFiles(Settings):
    prompts: tuple[Path, ...] = setting(
        MISSING, "JSON Lines, JSON, CSV, or text with one prompt a line", Path, "FILE", "words"
    )
    max_prompts: int | None = setting(None, "from each file (default: all)", values.integer(1))
    prompt_column: str | None = setting(
        None, "the key or column of the prompts (default: a usual name)", metavar="NAME"
    )
