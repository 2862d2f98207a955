"""Sweeps kept in a file, to compare servers that cannot run at the same time."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from paradraft.bench.sweep import Point
from paradraft.core.errors import UserError

FORMAT_VERSION = 1


class SavedSweeps:
    """JSON Lines, one sweep a line. A contender that is measured again replaces its old points."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._points: dict[str, dict[tuple[str, int], Point]] = {}
        path.touch()  # fails now rather than after the measuring
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                if line.strip():
                    record = json.loads(line)
                    if record["format_version"] != FORMAT_VERSION:
                        raise ValueError(f"its format_version is not {FORMAT_VERSION}")
                    self._take(record["prompts"], [Point(**point) for point in record["points"]])
            except (ValueError, LookupError, TypeError) as error:
                raise UserError(f"{path}, line {number}, is not a saved sweep: {error}") from error

    def add(self, prompts: str, points: list[Point]) -> list[Point]:
        """Returns all for those prompts. Speed-ups are over the first contender at each load."""
        record = {
            "format_version": FORMAT_VERSION,
            "prompts": prompts,
            "points": [*map(asdict, points)],
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(record)}" if file.tell() else json.dumps(record))
        self._take(prompts, points)
        known = sorted(self._points[prompts].values(), key=lambda point: point.concurrency)
        first = {point.concurrency: point.tokens_per_second for point in reversed(known)}
        return [
            replace(one, speed_up=one.tokens_per_second / first[one.concurrency]) for one in known
        ]

    def _take(self, prompts: str, points: list[Point]) -> None:
        self._points.setdefault(prompts, {}).update({(p.name, p.concurrency): p for p in points})
