"""Where the verifiers are, by their replica's number."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from paradraft.core.deployment import Supervision
from paradraft.rpc.transport import host_of, join_address

LOOKUP_SECONDS = 2.0

Discovery = Callable[[], Awaitable[Mapping[int, str]]]


def supervised(supervision: Supervision) -> Discovery:
    async def find() -> dict[int, str]:
        verifiers = [one for one in supervision.workers() if one.role == "verifier"]
        return {one.replica: one.address for one in verifiers if one.address}

    return find


class ByName:
    """A name stands for all its addresses, and keeps them while it does not resolve."""

    def __init__(self, names: Sequence[str]) -> None:
        self._addresses = {name: list[str]() for name in names}
        self._numbers: dict[str, int] = {}

    async def __call__(self) -> dict[int, str]:
        await asyncio.gather(*map(self._resolve, self._addresses))
        found = dict.fromkeys(itertools.chain(*self._addresses.values()))
        self._numbers = {one: number for one, number in self._numbers.items() if one in found}
        for address in found:
            free = (n for n in itertools.count() if n not in self._numbers.values())
            self._numbers.setdefault(address, next(free))
        return {number: address for address, number in self._numbers.items()}

    async def _resolve(self, name: str) -> None:
        loop, port = asyncio.get_running_loop(), int(name.rpartition(":")[2])
        with suppress(OSError, UnicodeError):
            async with asyncio.timeout(LOOKUP_SECONDS):
                found = await loop.getaddrinfo(host_of(name), port, type=socket.SOCK_STREAM)
            # A verifier with an address in each family must not count twice.
            hosts = [str(entry[4][0]) for entry in found if entry[0] == socket.AF_INET]
            hosts = hosts or [str(entry[4][0]) for entry in found]
            self._addresses[name] = [join_address(host, port) for host in sorted(hosts)]
