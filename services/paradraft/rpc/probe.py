"""What a supervisor asks of its workers: a sign of life, and to meet each other."""

import grpc

from paradraft.core.deployment import MAX_SWAP_SECONDS, DrafterChoice, Role
from paradraft.core.errors import UserError
from paradraft.rpc import (
    drafter_pb2,
    drafter_pb2_grpc,
    trainer_pb2,
    trainer_pb2_grpc,
    verifier_pb2,
    verifier_pb2_grpc,
)
from paradraft.rpc.security import call_metadata, open_channel

PATIENCE_SECONDS = 15.0


class Probe:
    def __init__(self, role: Role, address: str) -> None:
        self._role = role
        self._channel = open_channel(address)

    def find_fault(self) -> str:
        """Empty if it answers."""
        try:
            if self._role == "verifier":
                describe = verifier_pb2_grpc.VerifierStub(self._channel).Describe
                describe(verifier_pb2.DescribeRequest(), PATIENCE_SECONDS, call_metadata())
            elif self._role == "trainer":
                greet = trainer_pb2_grpc.TrainerStub(self._channel).Ping
                greet(trainer_pb2.PingRequest(), PATIENCE_SECONDS, call_metadata())
            else:
                ping = drafter_pb2_grpc.DrafterStub(self._channel).Ping
                ping(drafter_pb2.PingRequest(), PATIENCE_SECONDS, call_metadata())
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
        return ""

    def close(self) -> None:
        self._channel.close()


def introduce_drafter(verifier_address: str, choice: DrafterChoice) -> None:
    with open_channel(verifier_address) as channel:
        message = verifier_pb2.DrafterChoice(**choice._asdict())
        try:
            verifier_pb2_grpc.VerifierStub(channel).SetDrafter(
                message, MAX_SWAP_SECONDS, call_metadata()
            )
        except grpc.RpcError as error:
            raise UserError(f"The verifier cannot take the drafter: {error.details()}") from error
