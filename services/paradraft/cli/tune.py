"""`paradraft tune`: what each drafter gains for this model on this machine."""

import random
import shlex
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paradraft.cli.command import Command
from paradraft.core.deployment import SELF, WITHOUT_NETWORK
from paradraft.core.errors import UserError
from paradraft.core.settings import values
from paradraft.core.settings.base import setting
from paradraft.core.settings.engine import (
    EngineChoice,
    EngineSettings,
    Hardware,
    Lora,
    ModelChoice,
    Quantization,
)
from paradraft.core.settings.prompts import PromptColumn
from paradraft.core.settings.services import ReplicaSettings
from paradraft.models import open_model
from paradraft.models.hub import NAMED_DRAFTERS, is_downloaded
from paradraft.models.relatives import list_published_drafters, list_siblings
from paradraft.models.source import ModelSource
from paradraft.runtime.default_drafter import default_drafter, why_not_self
from paradraft.text.prompt_files import Chat, read_prompts

if TYPE_CHECKING:
    from paradraft.cli.trials import Tried


@dataclass(frozen=True, kw_only=True)
class TuneSettings(
    ModelChoice, Lora, PromptColumn, EngineSettings, EngineChoice, Hardware, Quantization
):
    prompts: tuple[Path, ...] = setting(
        (), "like your traffic (default: chat, code and arithmetic)", values.path, "FILE", "words"
    )
    drafter: tuple[str, ...] = setting(
        (), "to try, besides those that need no download", metavar="SOURCE", form="words"
    )
    out: Path = setting(Path("paradraft.yaml"), "for the winner's config", values.path, "FILE")
    minutes: float = setting(1, "about, for each drafter", values.positive_number)
    max_tokens: int = setting(256, "in an answer", values.integer(2))
    temperature: float = setting(0.0, "of every request", values.temperature, "T")

    def check(self) -> None:
        super().check()
        self.refuse_on_vllm("device", Quantization)
        if not self.prompts:
            self.refuse("needs --prompts", PromptColumn)

    @property
    def replica(self) -> ReplicaSettings:
        return self.narrow(ReplicaSettings, drafter=None)


def _tune(settings: TuneSettings) -> None:
    from paradraft.cli.trials import format_trials, try_drafters

    if settings.out.exists() or not settings.out.parent.is_dir():
        problem = "already exists" if settings.out.exists() else "is in no folder"
        raise UserError(f"{settings.out} {problem}. Choose another --out.")
    prompts, model = _read_prompts(settings), open_model(settings.model, settings.lora)
    sources = _list_sources(settings, model)
    fields = {"max_tokens": settings.max_tokens, "temperature": settings.temperature}
    tried = try_drafters(sources, settings.replica, prompts, fields, 60 * settings.minutes)
    print(format_trials(tried))
    if others := [
        n for n in (*list_siblings(model), *list_published_drafters(model)) if n not in sources
    ]:
        print(f"These need a download, and may be faster: --drafter {shlex.join(others)}")
    winner = _choose(tried)
    _write_config(settings, winner)
    print(f"The best is {winner}. Serve it with:", end=" ")
    print(shlex.join(["paradraft", "serve", "--config", str(settings.out)]))


def _read_prompts(settings: TuneSettings) -> list[Chat]:
    """In an order of which any first few are a fair sample."""
    from paradraft.training.online.general_prompts import list_general_prompts

    sets = [read_prompts(path, None, settings.prompt_column) for path in settings.prompts]
    for prompts in sets:
        random.Random(0).shuffle(prompts)
    return list(filter(None, chain(*zip_longest(*sets)))) or list_general_prompts()


def _list_sources(settings: TuneSettings, model: ModelSource) -> list[str]:
    at_hand = [
        default_drafter(settings.replica).source,
        *filter(is_downloaded, list_siblings(model)),
    ]
    if obstacle := why_not_self(settings.replica, model):
        print(f"self is left out: {obstacle}.")
    named = (source for source in settings.drafter if source != "none")
    return ["lookup", *[SELF] * (not obstacle), *at_hand, *named]


def _choose(tried: list["Tried"]) -> str:
    """Of those that are about the fastest, the smallest."""
    from paradraft.cli.trials import CLEAR_GAIN

    fastest = max(one.trial.speed_up for one in tried)
    if CLEAR_GAIN * fastest < 1:
        return "none"
    close = (one for one in tried if CLEAR_GAIN * one.trial.speed_up >= fastest)
    return min(close, key=lambda one: one.num_bytes).source


def _write_config(settings: TuneSettings, winner: str) -> None:
    import yaml

    names = settings.given & ReplicaSettings.declared().keys()
    if winner in WITHOUT_NETWORK and settings.engine == "vllm":  # those were the drafter's
        names -= Hardware.declared().keys()
    config: dict[str, Any] = {name: getattr(settings, name) for name in sorted(names)}
    config |= {"model": _anywhere(settings.model), "drafter": _anywhere(winner)}
    with settings.out.open("x", encoding="utf-8") as file:
        flags = {name.replace("_", "-"): value for name, value in config.items()}
        yaml.safe_dump(flags, file, allow_unicode=True, sort_keys=False)


def _anywhere(source: str) -> str:
    """A config's paths are relative to the working directory."""
    is_path = source not in NAMED_DRAFTERS and Path(source).exists()
    return str(Path(source).absolute()) if is_path else source


TUNE = Command(
    "find the fastest drafter for a model, in minutes",
    TuneSettings,
    _tune,
    ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "MODEL --prompts prompts.jsonl --drafter my-drafter"],
    reads_variables=False,
)
