"""`paradraft export`."""

import json
import shlex
from dataclasses import MISSING, dataclass
from pathlib import Path

from paradraft.cli.command import Command
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    drafter: str = setting(
        MISSING, "a folder, a hub id or bundled", metavar="DRAFTER", form="positional"
    )
    out: Path = setting(MISSING, "for the checkpoint", values.path, "DIR")
    model: str | None = setting(
        None, "its verifier (default: the one that it names)", metavar="MODEL"
    )


def _export(settings: ExportSettings) -> None:
    from paradraft.drafter.export import export, vllm_settings

    config = export(settings.drafter, settings.model, settings.out)
    what = f"{config.algorithm} for {config.origin.name}"
    print(f"Wrote {settings.out}: {what}, in the Speculators format.")
    for_vllm = json.dumps(vllm_settings(config, settings.out))
    releases = " up to 0.33" if config.algorithm == "peagle" else ""
    print(f"For vLLM{releases}:", shlex.join(["--speculative-config", for_vllm]))


EXPORT = Command(
    "write a drafter as a Speculators checkpoint",
    ExportSettings,
    _export,
    ["my-drafter --out exported"],
    reads_variables=False,
)
