"""`paradraft export`."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from paradraft.cli.command import Command
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, choice, setting


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    drafter: str = setting(
        MISSING, "a folder, a hub id or bundled", metavar="DRAFTER", form="positional"
    )
    out: Path = setting(MISSING, "for the checkpoint", values.path, "DIR")
    model: str | None = setting(
        None, "its verifier (default: the one that it names)", metavar="MODEL"
    )
    engine: str | None = choice(
        None, "that is to run it (default: the Speculators format)", "vllm", "sglang", "llama.cpp"
    )


def _export(settings: ExportSettings) -> None:
    from paradraft.drafter.export import export

    config, format_name, advice = export(
        settings.drafter, settings.model, settings.out, settings.engine
    )
    what = f"{config.kind} for {config.origin.name}"
    print(f"Wrote {settings.out}: {what}, in the {format_name} format.")
    print(*advice.values(), sep="\n")


EXPORT = Command(
    "write a drafter for vLLM, SGLang or llama.cpp",
    ExportSettings,
    _export,
    [
        "my-drafter --out exported",
        "my-drafter --out exported --engine llama.cpp --model model.gguf",
    ],
    reads_variables=False,
)
