"""A guess at which prefixes a verifier has cached, from the prompts that it was sent."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from paradraft.core.generation import Request

TOKENS_PER_KEY = 64
MAX_KEYS = 2**14


def keys_of(request: Request) -> list[int]:
    """Each names all the prompt up to its end."""
    keys = [hash(request.cache_salt)]
    for end in range(TOKENS_PER_KEY, len(request.prompt) + 1, TOKENS_PER_KEY):
        keys.append(hash((keys[-1], *request.prompt[end - TOKENS_PER_KEY : end])))
    return keys[1:]


class Prefixes:
    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()

    def count_known_tokens(self, keys: Sequence[int]) -> int:
        return TOKENS_PER_KEY * sum(1 for _ in takewhile(self._keys.__contains__, keys))

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prompt is forgotten from its end
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > MAX_KEYS:
            self._keys.popitem(last=False)
