"""Writes a verifier's requests to the store, on a thread of its own. No step waits for it."""

import logging
import threading
import time
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch

from paradraft.core.errors import UserError
from paradraft.learning.folder import Folder
from paradraft.learning.records import Record, encode_record
from paradraft.learning.store import Entry, Kind, Limits, RecordingSettings, key_of_prompt
from paradraft.models.source import ModelSource
from paradraft.models.weights import is_finite
from paradraft.speculation.interface import usual_taps
from paradraft.speculation.recording import Ended, RecorderStats

log = logging.getLogger(__name__)

MAX_ROWS, MAX_PROMPT_ROWS = 1024, 256  # the last of a request
MIN_GENERATED = 4
MAX_QUEUED_BYTES = 256 * 2**20
# Between writes. Each lists the store, which takes the interpreter's lock from the engine.
PAUSE_SECONDS, PAUSE_SECONDS_PER_RECORD = 0.5, 0.0003
EXPIRY_SECONDS = 5.0


class _Queued(NamedTuple):
    time: int
    prompt: list[int]
    layers: tuple[int, ...]
    kind: Kind
    record: Record


def prepare_recording(folder: Folder, model: ModelSource, limits: Limits) -> RecordingSettings:
    """Refuses a folder whose states came from other weights."""
    fingerprint = "".join(model.fingerprint)
    with folder.edit() as ledger:
        if ledger.model_fingerprint not in ("", fingerprint):
            raise UserError(
                f"{folder.path} has learned from another model than {model.name}. "
                "Choose another --learn folder."
            )
        ledger.model_fingerprint = fingerprint
    try:
        folder.set_age_limit(limits.max_age_hours)
    except OSError as error:  # a full disk must not keep a verifier from starting
        log.warning("Only verifiers will know of --learn-max-age: %s", error)
    return RecordingSettings(
        folder=str(folder.path), num_layers=model.dimensions.num_layers, **limits._asdict()
    )


def layers_to_record(drafter_layers: tuple[int, ...], num_layers: int) -> tuple[int, ...]:
    """What the drafter reads, or a new one would, and the last layer, which teaches."""
    return tuple(sorted({*(drafter_layers or usual_taps(num_layers)), num_layers}))


class TrafficRecorder:
    def __init__(self, settings: RecordingSettings) -> None:
        self.stats = RecorderStats()
        self._store = Folder(settings.folder).store
        self._limits = Limits(settings.max_bytes, settings.max_age_hours)
        self._num_layers = settings.num_layers
        self._queue: SimpleQueue[_Queued] = SimpleQueue()
        self._bytes_in = self._bytes_out = 0  # of the queue. Each has one writer
        self._is_failing = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """What is still queued may be lost."""
        self._closed.set()

    def layers_beside(self, drafter_layers: tuple[int, ...]) -> tuple[int, ...]:
        return layers_to_record(drafter_layers, self._num_layers)

    def record(self, ended: Ended) -> None:
        tokens, num_prompt_tokens = ended.tokens, ended.num_prompt_tokens
        if ended.recording == "none" or len(tokens) - num_prompt_tokens < MIN_GENERATED:
            return
        if self._bytes_in - self._bytes_out >= MAX_QUEUED_BYTES:
            self.stats.dropped["behind"] += 1
            return
        end = len(tokens) - 1
        start = max(0, end - MAX_ROWS, num_prompt_tokens - MAX_PROMPT_ROWS)
        try:
            states = ended.read_states(start, end).copy()
        except torch.OutOfMemoryError:
            states = torch.empty(0)
        if len(states) < MIN_GENERATED:
            self.stats.dropped["no_states"] += 1
            return
        start = end - len(states)
        record = Record(max(1, num_prompt_tokens - start), torch.tensor(tokens[start:]), states)
        prompt = [*tokens[:num_prompt_tokens]]
        self._bytes_in += states.nbytes
        self._queue.put(_Queued(time.time_ns(), prompt, ended.layers, ended.recording, record))

    def _run(self) -> None:
        queued: list[_Queued] = []
        while True:
            self._write(queued)
            self._bytes_out += sum(one.record.states.nbytes for one in queued)
            queued.clear()
            if self._closed.wait(
                PAUSE_SECONDS + PAUSE_SECONDS_PER_RECORD * self.stats.stored_requests
            ):
                return
            try:
                queued.append(self._queue.get(timeout=EXPIRY_SECONDS))
            except Empty:
                continue
            queued += [self._queue.get() for _ in range(self._queue.qsize())]

    def _write(self, queued: list[_Queued]) -> None:
        stats, written = self.stats, list[Entry]()
        try:
            sound = [one for one in queued if is_finite(one.record.states)]  # or training fails
            stats.dropped["no_states"] += len(queued) - len(sound)
            queued = sound
            records = dict(map(_encode, queued))
            held = self._store.add([*records.items()], self._limits)
            written = [entry for entry in held if entry in records]
            stats.stored_requests = sum(entry.kind == "traffic" for entry in held)
            stats.stored_bytes = sum(entry.num_bytes for entry in held)
            cause = "--learn-max-disk or the disk has no room, or it cannot be written to"
        except Exception as error:  # this thread also enforces the age limit, so it must go on
            cause = str(error)
        traffic = [entry for entry in written if entry.kind == "traffic"]
        stats.requests += len(traffic)
        stats.tokens += sum(entry.num_generated for entry in traffic)
        stats.dropped["disk"] += len(queued) - len(written)
        if queued:
            was_failing, self._is_failing = self._is_failing, len(written) < len(queued)
            if self._is_failing and not was_failing:
                log.warning("Requests go unrecorded: %s.", cause)


def _encode(queued: _Queued) -> tuple[Entry, bytes]:
    moment, prompt, layers, kind, record = queued
    content, num_generated = encode_record(record), len(record.tokens) - record.num_prompt_tokens
    return Entry(moment, key_of_prompt(prompt), num_generated, len(content), layers, kind), content
