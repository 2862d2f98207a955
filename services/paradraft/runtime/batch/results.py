"""The output file, in OpenAI's format. It only grows, by whole rows in the input's order.

Rows that wait for an earlier one are kept in a file beside it, so that a kill loses none of them.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from paradraft.core.errors import UserError
from paradraft.core.files import Json, try_to_lock
from paradraft.runtime.batch.requests import BatchRequest


class Results:
    def __init__(self, file: BinaryIO, requests: Sequence[BatchRequest]) -> None:
        self.num_written = self.num_failed = 0
        self.first_failure = ""
        self._file, self._requests = file, requests
        self._early: dict[int, Json] = {}
        self._waiting: Path | None = None

    def resume(self, path: Path) -> None:
        """Keeps the rows that are whole. Anything that these requests did not write is refused."""
        size = 0
        with path.open("rb") as lines:
            for line in lines:
                rest = self._requests[self.num_written : self.num_written + 1]
                opening = json.dumps({"id": rest[0].id}).encode()[:-1] if rest else b"\0"
                if not (line.startswith(opening) or opening.startswith(line)):
                    raise UserError(
                        f"{path}, line {self.num_written + 1}, is not a result of this input with "
                        "these settings. Delete the file, or choose another --output-file."
                    )
                try:
                    row = json.loads(line) if line.endswith(b"\n") else None
                except ValueError as error:
                    raise UserError(f"{path}, line {self.num_written + 1}: {error}.") from error
                if row:
                    self._count(row)
                    size += len(line)
        self._file.truncate(size)
        self._waiting = path.with_name(f".{path.name}.waiting")
        indexes = {self._requests[n].id: n for n in range(self.num_written, len(self._requests))}
        for line in self._waiting.read_bytes().splitlines() if self._waiting.exists() else ():
            with suppress(ValueError, KeyError):  # torn, or of another run
                self._early[indexes[json.loads(line)["id"]]] = json.loads(line)
        self._write_due()

    def lacks(self, index: int) -> bool:
        return index >= self.num_written and index not in self._early

    def add(self, index: int, reply: Json | UserError) -> None:
        request = self._requests[index]
        row: Json = {
            "id": request.id,
            "custom_id": request.custom_id,
            "response": None,
            "error": None,
        }
        if isinstance(reply, UserError):
            message = f"Line {request.line}: {reply}"
            row["error"] = {"code": reply.code or "invalid_request", "message": message}
        else:
            row["response"] = {"status_code": 200, "request_id": request.id, "body": reply}
        self._early[index] = row
        if self._waiting and index > self.num_written:
            with self._waiting.open("a") as file:
                file.write(f"\n{json.dumps(row)}")
        self._write_due()

    def _write_due(self) -> None:
        while due := self._early.pop(self.num_written, None):
            self._file.write(json.dumps(due).encode() + b"\n")
            self._file.flush()
            self._count(due)
        if self._waiting and not self._early:
            self._waiting.unlink(missing_ok=True)

    def _count(self, row: Json) -> None:
        self.num_written += 1
        if error := row.get("error"):
            self.num_failed += 1
            self.first_failure = self.first_failure or error["message"]


@contextmanager
def open_results(path: Path, requests: Sequence[BatchRequest]) -> Iterator[Results]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        results = Results(file, requests)
        if path.is_file():  # and not a pipe
            if not try_to_lock(file.fileno()):
                raise UserError(f"Another run is writing to {path}.")
            results.resume(path)
        yield results
