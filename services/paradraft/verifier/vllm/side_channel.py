"""What the engine asks of the plugin, which runs in another process. No figure waits for a step."""

import json
import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from paradraft.core.deployment import MAX_SWAP_SECONDS, DrafterChoice
from paradraft.core.errors import OverloadedError, UserError
from paradraft.rpc.local_channel import LocalChannel, LocalServer
from paradraft.rpc.tensors import decode_tensor, encode_tensor
from paradraft.rpc.transport import MAX_MESSAGE_BYTES
from paradraft.speculation.speculator import SpeculationStatus
from paradraft.speculation.states import STATE_DTYPE
from paradraft.verifier.stats import EngineStats
from paradraft.verifier.vllm.state_cache import StateCache, extend_keys
from paradraft.verifier.vllm.tracker import SequenceTracker

FIGURES_SECONDS, STATES_SECONDS = 1.0, 60.0

_STATUS = TypeAdapter(tuple[EngineStats, SpeculationStatus])


def serve(key: str, tracker: SequenceTracker, states: StateCache | None) -> LocalServer:
    """States tell which texts were served, so only training shares them."""

    def answer(request: bytes) -> bytes:
        match json.loads(request):
            case ["status"]:
                return _STATUS.dump_json((tracker.stats, tracker.driver.status()))
            case ["switch", choice]:
                try:
                    tracker.driver.switch(DrafterChoice(*choice), tracker.between_steps)
                except (UserError, OverloadedError) as refusal:
                    may_pass = isinstance(refusal, OverloadedError)
                    return json.dumps([may_pass, str(refusal)]).encode()
                except ConnectionError as error:
                    raise UserError(str(error)) from error  # which is one again at the other end
                return b""
            case ["draft counts", places]:
                counts = [tracker.draft_counts.get(tuple(place), 0) for place in places]
                return json.dumps(counts).encode()
            case ["states", keys] if states:
                return encode_tensor(states.read(keys).copy())
        raise UserError("The plugin does not answer that.")

    return LocalServer(answer, key)


class SideChannel:
    """Every failure is an OSError."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._connection: LocalChannel | None = None
        self._lock = threading.Lock()

    def status(self) -> tuple[EngineStats, SpeculationStatus]:
        return _STATUS.validate_json(self._ask(["status"], FIGURES_SECONDS))

    def switch_drafter(self, choice: DrafterChoice) -> None:
        """On a connection of its own, since it is slow. It refuses as the manager does."""
        with closing(LocalChannel(self._key)) as connection:
            refusal = connection.call(json.dumps(["switch", choice]).encode(), MAX_SWAP_SECONDS)
        if refusal:
            may_pass, reason = json.loads(refusal)
            raise (OverloadedError if may_pass else UserError)(reason)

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
            connection, self._connection = self._connection or LocalChannel(self._key), None
            answer = connection.call(json.dumps(question).encode(), seconds)
            self._connection = connection
            return answer
