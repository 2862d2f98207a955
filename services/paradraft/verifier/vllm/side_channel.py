"""What the engine asks of the plugin, which runs in another process. No answer waits for a step."""

import json
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paradraft.errors import UserError
from paradraft.rpc.shortcut import Shortcut, ShortcutServer
from paradraft.rpc.tensors import decode_tensor, encode_tensor
from paradraft.rpc.transport import MAX_MESSAGE_BYTES
from paradraft.speculation.interface import STATE_DTYPE
from paradraft.speculation.speculator import SpeculationStatus
from paradraft.verifier.stats import EngineStats
from paradraft.verifier.vllm.follower import Follower
from paradraft.verifier.vllm.state_cache import StateCache, extend_keys

FIGURES_SECONDS, STATES_SECONDS = 1.0, 60.0


def serve(name: str, follower: Follower, states: StateCache | None) -> ShortcutServer:
    """States tell which texts were served, so only training shares them."""

    def answer(request: bytes) -> bytes:
        match json.loads(request):
            case ["status"]:
                return json.dumps([vars(follower.stats), follower.speculator.status()]).encode()
            case ["draft counts", places]:
                counts = [follower.draft_counts.get(tuple(place), 0) for place in places]
                return json.dumps(counts).encode()
            case ["states", keys] if states:
                return encode_tensor(states.read(keys))
        raise UserError("The plugin does not answer that.")

    return ShortcutServer(answer, name)


class SideChannel:
    """Every failure is an OSError."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._connection: Shortcut | None = None
        self._lock = threading.Lock()

    def status(self) -> tuple[EngineStats, SpeculationStatus]:
        stats, status = json.loads(self._ask(["status"], FIGURES_SECONDS))
        return EngineStats(**stats), SpeculationStatus(*status)

    def draft_counts(self, places: Sequence[tuple[int, int]]) -> list[int]:
        """The draft tokens that were verified, by request and by the position of the first."""
        return json.loads(self._ask(["draft counts", places], FIGURES_SECONDS))

    def states(self, tokens: Sequence[int], num_taps: int, width: int) -> Tensor:
        """Only while vLLM is idle."""
        keys, pages = list[int](), []
        extend_keys(keys, tokens)
        num_rows = MAX_MESSAGE_BYTES // (num_taps * width * STATE_DTYPE.itemsize)
        for start in range(0, len(keys), num_rows):
            page = keys[start : start + num_rows]
            data = self._ask(["states", page], STATES_SECONDS)
            pages.append(decode_tensor(data, STATE_DTYPE, len(page), num_taps, width))
        return torch.cat(pages)

    def _ask(self, question: list[Any], seconds: float) -> bytes:
        with self._lock:
            connection, self._connection = self._connection or Shortcut(self._name), None
            answer = connection.call(json.dumps(question).encode(), seconds)
            self._connection = connection
            return answer
