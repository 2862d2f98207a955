"""Servers for the commands that measure. Each service is a child process."""

from contextlib import ExitStack
from dataclasses import replace
from secrets import token_hex

import psutil

from paradraft.bench.endpoint import find_contenders
from paradraft.cluster.child import Child
from paradraft.cluster.layout import Layout
from paradraft.core.deployment import DrafterChoice
from paradraft.core.settings.services import GatewaySettings, ReplicaSettings, Service
from paradraft.rpc.security import ensure_token


class Server:
    def __init__(self, name: str, source: str, replica: ReplicaSettings, owner: ExitStack) -> None:
        """It ends with `owner`."""
        ensure_token()
        self._owner, self._pids = owner, list[int]()
        layout, choice, key = Layout.for_this_machine(replica), DrafterChoice(source), token_hex()
        if layout.needs_drafter_worker(choice):
            choice = choice._replace(address=self._run(layout.for_drafter(choice)))
        verifier = self._run(replace(layout.for_verifier(choice), cache_share=0))  # others follow
        gateway = GatewaySettings(
            model=replica.model, port=0, verifier_address=(verifier,), api_key=(key,)
        )
        _, speculative = find_contenders(self._run(gateway), replica.model, key)
        self.contender = replace(speculative, name=name)

    def count_bytes(self) -> int:
        """Of the host's memory, without libraries that other processes share."""
        services = list(map(psutil.Process, self._pids))
        processes = [one for top in services for one in (top, *top.children(recursive=True))]
        return sum(process.memory_full_info().uss for process in processes)

    def _run(self, service: Service) -> str:
        child = self._owner.enter_context(Child(service))
        self._pids.append(child.pid)
        return child.wait_for_address()
