"""The trainer as a service. It loads no torch, so it is small while it waits."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import Any

import grpc

from paradraft.core.errors import UserError
from paradraft.core.gpus import gpu_number, list_gpus
from paradraft.core.settings.services import TrainerSettings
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


class TrainerService(trainer_pb2_grpc.TrainerServicer):
    async def Ping(
        self, request: trainer_pb2.PingRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> trainer_pb2.PingResponse:
        return trainer_pb2.PingResponse()


async def serve(settings: TrainerSettings, announce: Callable[[str], None]) -> None:
    device, verifiers = settings.learn_device, settings.verifier_address
    if device != "cpu" and gpu_number(device) >= (count := len(list_gpus())):
        raise UserError(f"--learn-device {device} needs a GPU, and there are {count}.")
    folder = Folder.prepare(str(settings.learn))
    template = Attempt(
        model=settings.model,
        lora=settings.lora,
        folder=str(folder.path),
        algorithm=settings.learn_algorithm,
        device=device,
        threads=settings.threads,
    )
    prompts = read_general_prompts(open_model(settings.model), settings.chat_template)
    general = GeneralAnswers(prompts, verifiers[0])
    traffic = TrafficWatch([] if settings.dedicated else verifiers)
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
