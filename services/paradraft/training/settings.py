"""The settings of `paradraft train`."""

from dataclasses import MISSING, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting
from paradraft.core.settings.engine import (
    ALGORITHMS,
    EngineChoice,
    Hardware,
    Lora,
    ModelChoice,
    Quantization,
)
from paradraft.core.settings.prompts import PromptFiles
from paradraft.models import open_model
from paradraft.models.source import ModelSource


@dataclass(frozen=True, kw_only=True)
class NewDrafter(Settings):
    """None leaves the choice to `drafter/design.py`."""

    title: ClassVar[str] = "A new drafter"

    algorithm: str | None = setting(
        None, f"{', '.join(ALGORITHMS)} (default: eagle3)", values.one_of(*ALGORITHMS), "NAME"
    )
    num_speculative_tokens: int | None = setting(
        None, "drafts a round (default: 4)", values.draft_length
    )
    num_layers: int | None = setting(
        None, "its depth (default: 1 for eagle3, else 2)", values.integer(1, 16)
    )
    draft_vocab_size: int | None = setting(
        None, "the commonest tokens that it can draft (default: 4096)", values.integer(2)
    )


@dataclass(frozen=True, kw_only=True)
class Answers(Settings):
    title: ClassVar[str] = "The model's answers"

    data_dir: Path | None = setting(
        None, "keeps them, for any run to share (default: OUT.data)", values.path, "DIR"
    )
    max_disk: int | None = setting(
        None, "for their hidden states (default: half of what is free)", values.byte_size, "SIZE"
    )
    max_tokens: int = setting(256, "in an answer", values.integer(2))
    quantize_answers: bool = setting(
        False, "answer sooner on a CPU, with the model rounded to 8 bits"
    )


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    ModelChoice, Lora, PromptFiles, NewDrafter, Answers, EngineChoice, Hardware, Quantization
):
    out: Path = setting(MISSING, "for the drafter", values.path, "DIR")
    init: str | None = setting(
        None, "a drafter to go on from, whose shape is kept", metavar="SOURCE"
    )
    minutes: float = setting(30, "the optimiser's time", values.positive_number)
    steps: int | None = setting(
        None, "in place of --minutes: the same work on any machine", values.integer(1)
    )
    timing: bool = setting(True, "do not serve and time the drafter at the end")
    device: str = setting(
        "cpu", "to run on (default: cuda when there is a GPU)", values.device, "cpu|cuda|cuda:N"
    )

    def check(self) -> None:
        super().check()
        self.refuse_on_vllm("quantize_answers", Quantization)
        if self.steps:
            self.refuse("cannot go with --steps", "minutes")

    @cached_property
    def source(self) -> ModelSource:
        return open_model(self.model, self.lora)

    @property
    def shape(self) -> dict[str, Any]:
        """The part of it that the user set."""
        return {name: getattr(self, name) for name in NewDrafter.declared() if getattr(self, name)}

    @property
    def answers_folder(self) -> Path:
        return self.data_dir or Path(f"{self.out.resolve()}.data")
