"""Has a verifier answer the bundled prompts. It records them as it does users' requests."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import grpc

from paradraft.core.errors import UserError
from paradraft.core.generation import Request
from paradraft.core.settings.engine import TextSettings
from paradraft.learning.store import Entry, key_of_prompt
from paradraft.models.source import ModelSource
from paradraft.rpc import verifier_pb2, verifier_pb2_grpc
from paradraft.rpc.messages import encode_request
from paradraft.rpc.security import call_metadata, open_async_channel
from paradraft.text.prompt_files import Chat
from paradraft.text.served_model import ServedModel
from paradraft.training.online.general_prompts import list_general_prompts

MAX_TOKENS = 192
ENOUGH_TOKENS = 64  # of an answer that was cut off by a user's request
AT_A_TIME = 8
ANSWER_SECONDS = 600.0

Prompt = tuple[int, ...]


def read_general_prompts(model: ModelSource, chat_template: str | None = None) -> list[Prompt]:
    served = ServedModel(model, TextSettings(chat_template=chat_template))

    def encode(chat: Chat) -> Prompt:
        with suppress(UserError):  # it may have no chat template
            return tuple(served.encode_chat(chat))
        return tuple(served.tokenizer.encode(chat.messages[0]["content"]))

    return list(map(encode, list_general_prompts()))


class GeneralAnswers:
    def __init__(self, prompts: Sequence[Prompt], address: str) -> None:
        self._prompts, self._address = prompts, address
        self._answered: set[Prompt] = set()  # the store may have no room for them all

    def forget(self) -> None:
        self._answered.clear()

    def find_missing(self, stored: Sequence[Entry]) -> list[Prompt]:
        keys = {entry.prompt_key for entry in stored if entry.num_generated >= ENOUGH_TOKENS}
        unanswered = (prompt for prompt in self._prompts if prompt not in self._answered)
        return [prompt for prompt in unanswered if key_of_prompt(prompt) not in keys]

    async def ask(self, prompts: Sequence[Prompt]) -> None:
        """Cancelling it frees the verifier after its step, which holds one prompt at most."""
        waiting, prefill = iter(prompts), asyncio.Lock()

        async def ask_in_turn() -> None:
            for prompt in waiting:
                try:
                    async with prefill:
                        request = _encode(prompt, found.max_model_len)
                        call = stub.Generate(request, timeout=ANSWER_SECONDS, metadata=metadata)
                        await call.read()
                    while await call.read():
                        pass
                except grpc.aio.AioRpcError as error:
                    if error.code() != grpc.StatusCode.INVALID_ARGUMENT:  # too long for this model
                        raise
                self._answered.add(prompt)

        async with open_async_channel(self._address) as channel:
            stub = cast(
                "verifier_pb2_grpc.VerifierAsyncStub", verifier_pb2_grpc.VerifierStub(channel)
            )
            metadata, question = call_metadata(), verifier_pb2.DescribeRequest()
            found = await stub.Describe(question, timeout=ANSWER_SECONDS, metadata=metadata)
            await asyncio.gather(*(ask_in_turn() for _ in range(AT_A_TIME)))


def _encode(prompt: Prompt, max_model_len: int) -> verifier_pb2.GenerateRequest:
    max_tokens = max(1, min(MAX_TOKENS, max_model_len - len(prompt)))
    return encode_request(
        Request(prompt=prompt, max_tokens=max_tokens, speculation=False, recording="general")
    )
