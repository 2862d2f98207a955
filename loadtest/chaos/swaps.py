"""Swaps the drafter for a language model, and for copies of the bundled one, whole or damaged."""

import shutil
import time
from importlib.resources import files
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from requests import Response

from loadtest.chaos.admin import PATIENCE_SECONDS, Admin, comes_true
from loadtest.dialects import Json
from loadtest.figures import Check

BUNDLED = Path(str(files("paradraft"))) / "drafter" / "bundled"
RETRY_SECONDS = 2
LANGUAGE_MODEL_SECONDS = 10


class Identity(NamedTuple):
    source: str | None
    version: int


class Swap(NamedTuple):
    kind: str
    problem: str | None


class Swapper:
    def __init__(self, admin: Admin, folder: Path) -> None:
        self.swaps: list[Swap] = []
        self.num_faults = self.num_retries = 0
        self._admin = admin
        self._folder = folder
        self._expected = _identity(admin.drafter())
        self._turn = Lock()

    def swap(self, kind: str) -> None:
        """A language model does not stay, since its memory would look like a leak."""
        with self._turn:
            if kind == "good":
                self._swap_to("self", kind)
                time.sleep(LANGUAGE_MODEL_SECONDS)
            self._swap_to(str(_copy(kind, self._folder / f"{len(self.swaps)}-{kind}")), kind)
            self.num_faults += 1

    def checks(self) -> list[Check]:
        good = [swap for swap in self.swaps if swap.kind == "good"]
        corrupt = [swap for swap in self.swaps if swap.kind != "good"]
        return [
            _check(good, "good swaps took effect"),
            _check(corrupt, "corrupt swaps were refused and left the drafter in place"),
        ]

    def check_replicas(self) -> Check:
        found = self._in_replicas()
        finding = f"{found.count(self._expected)} of {len(found)} replicas have the latest drafter"
        return Check(set(found) == {self._expected}, finding)

    def _swap_to(self, source: str, kind: str) -> None:
        response = self._post(source)
        before, after = self._expected, _identity(self._admin.drafter())
        if kind == "good":
            is_new = after.source == source and after.version > before.version
            is_right = response.status_code == 200 and is_new and self._is_in_use(after)
        else:
            # If a replica was away, the gateway gives the old drafter a version that prevails.
            is_kept = after.source == before.source and after.version >= before.version
            is_right = response.status_code == 400 and is_kept
        problem = f"{response.status_code} {response.text[:300]}, from {before} to {after}"
        self.swaps.append(Swap(kind, None if is_right else problem))
        self._expected = after

    def _post(self, source: str) -> Response:
        """A 503 says that no replica is whole enough to try the drafter, which faults can cause."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (response := self._admin.swap(source)).status_code == 503:
            if time.monotonic() > deadline:
                break
            self.num_retries += 1
            time.sleep(RETRY_SECONDS)
        return response

    def _is_in_use(self, drafter: Identity) -> bool:
        return comes_true(lambda: drafter in self._in_replicas(), PATIENCE_SECONDS)

    def _in_replicas(self) -> list[Identity]:
        return [_identity(replica) for replica in self._admin.drafter()["replicas"]]


def _copy(kind: str, folder: Path) -> Path:
    shutil.copytree(BUNDLED, folder)
    damaged = {"truncated": "model.safetensors", "misconfigured": "config.json"}.get(kind)
    if damaged:
        with (folder / damaged).open("r+b") as file:
            file.truncate((folder / damaged).stat().st_size // 2)
    return folder


def _identity(drafter: Json) -> Identity:
    return Identity(drafter.get("source"), drafter.get("version", 0))


def _check(swaps: list[Swap], claim: str) -> Check:
    problems = [f"\n        {swap.kind}: {swap.problem}" for swap in swaps if swap.problem]
    finding = f"{len(swaps) - len(problems)} of {len(swaps)} {claim}"
    return Check(bool(swaps) and not problems, finding + "".join(problems))
