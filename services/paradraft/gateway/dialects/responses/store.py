"""The conversations that `previous_response_id` may go on from. They are only in memory."""

import json
import threading
from collections import OrderedDict
from hashlib import sha256

from pydantic_core import from_json, to_json

from paradraft.core.errors import UserError
from paradraft.core.files import Json

MAX_BYTES = 128 * 2**20
MAX_RESPONSES = 10_000
MAX_CONVERSATION_BYTES = 8 * 2**20  # a template may drop reasoning, so the context is no bound


class ResponseStore:
    """The one that has gone unused longest makes room."""

    def __init__(self) -> None:
        self._conversations = OrderedDict[bytes, bytes]()
        self._num_bytes = 0
        self._lock = threading.Lock()

    def keep(self, api_key: str, response_id: str, messages: list[Json]) -> None:
        data, place = to_json(messages), _place(api_key, response_id)
        if len(data) > MAX_CONVERSATION_BYTES:
            return
        with self._lock:
            self._num_bytes += len(data) - len(self._conversations.pop(place, b""))
            self._conversations[place] = data
            while self._num_bytes > MAX_BYTES or len(self._conversations) > MAX_RESPONSES:
                self._num_bytes -= len(self._conversations.popitem(last=False)[1])

    def find(self, api_key: str, response_id: str) -> list[Json]:
        place = _place(api_key, response_id)
        with self._lock:
            if data := self._conversations.get(place):
                self._conversations.move_to_end(place)
        if not data:
            raise UserError(
                "The previous response is not stored here, or no longer. Send the whole "
                "conversation as 'input'.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        return from_json(data)


def _place(api_key: str, response_id: str) -> bytes:
    return sha256(json.dumps([api_key, response_id]).encode()).digest()
