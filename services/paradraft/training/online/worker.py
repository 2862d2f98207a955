"""The trainer as a service. It loads no torch, so it is small while it waits."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import grpc

from paradraft.learning.folder import Folder
from paradraft.learning.presence import Presence
from paradraft.models import open_model
from paradraft.rpc import trainer_pb2, trainer_pb2_grpc
from paradraft.rpc.security import AsyncTokenCheck, listen
from paradraft.rpc.transport import SERVER_OPTIONS
from paradraft.training.online.attempt import Attempt
from paradraft.training.online.general_answers import GeneralAnswers, read_general_prompts
from paradraft.training.online.learner import Learner
from paradraft.training.online.traffic_watch import TrafficWatch


class TrainerSettings(NamedTuple):
    host: str
    port: int
    verifiers: Sequence[str]  # the first answers the general prompts
    is_dedicated: bool  # otherwise it shares their cores
    chat_template: str | None  # for the general prompts, in place of the model's


class TrainerService(trainer_pb2_grpc.TrainerServicer):
    async def Ping(
        self, request: trainer_pb2.PingRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> trainer_pb2.PingResponse:
        return trainer_pb2.PingResponse()


async def serve(
    template: Attempt, settings: TrainerSettings, announce: Callable[[str], None]
) -> None:
    folder = Folder.prepare(template.folder)
    prompts = read_general_prompts(open_model(template.model), settings.chat_template)
    general = GeneralAnswers(prompts, settings.verifiers[0])
    traffic = TrafficWatch([] if settings.is_dedicated else settings.verifiers)
    server = grpc.aio.server(interceptors=[AsyncTokenCheck()], options=SERVER_OPTIONS)
    trainer_pb2_grpc.add_TrainerServicer_to_server(TrainerService(), server)
    with closing(Presence(folder.path)) as presence:
        address = listen(server, settings.host, settings.port)
        await server.start()
        announce(address)
        try:
            learner = Learner(folder, presence, traffic, general, template)
            await asyncio.gather(traffic.run(), learner.run(), folder.keep_expiring())
        finally:
            await server.stop(grace=None)
