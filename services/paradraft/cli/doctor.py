"""`paradraft doctor`."""

import sys
from dataclasses import dataclass

from paradraft.cli.command import Command
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    device: str = setting("cuda", "to check", values.device, "cpu|cuda|cuda:N")


def _examine(settings: DoctorSettings) -> None:
    from paradraft.bench.doctor.run import list_checks, run_checks

    if not run_checks(list_checks(settings.device), settings.device):
        sys.exit(1)


DOCTOR = Command(
    "check this machine's GPUs, and say what to do about each failure",
    DoctorSettings,
    _examine,
    ["", "--device cpu"],
    reads_variables=False,
)
