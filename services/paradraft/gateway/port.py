"""The gateway's socket. It is claimed first, so that a taken port fails before a model loads."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from paradraft.core.errors import UserError
from paradraft.rpc.transport import join_address


class Port:
    def __init__(self, host: str, number: int) -> None:
        self._asked_for = join_address(host, number)
        with self._explaining_failure():
            family, *_, address = socket.getaddrinfo(host, number, type=socket.SOCK_STREAM)[0]
            self.socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
        self.url = f"http://{join_address(host, self.socket.getsockname()[1])}"

    def listen(self) -> None:
        with self._explaining_failure():
            self.socket.listen()

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:  # the second for a malformed host name
            raise UserError(
                f"Cannot listen on {self._asked_for}: {error}. Choose another --port or --host."
            ) from error
