"""OpenAI's chat and text completions, with vLLM's additions."""

from collections.abc import Mapping
from functools import partial

from paradraft.gateway.dialects.base import Call, Route, read_usual_key
from paradraft.gateway.dialects.openai.bodies import ChatBody, CompletionBody
from paradraft.gateway.dialects.openai.replies import OpenAiReply, describe_error
from paradraft.gateway.dialects.openai.tokenizing import QUERIES
from paradraft.text.served_model import ServedModel

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


class OpenAi:
    routes: Mapping[str, Route] = {
        CHAT: Route(ChatBody, "chatcmpl-"),
        TEXT: Route(CompletionBody, "cmpl-"),
    }
    queries = QUERIES
    describe_error = staticmethod(describe_error)
    read_key = staticmethod(read_usual_key)

    def parse(self, path: str, body: bytes, api_key: str, model: ServedModel) -> Call:
        parsed = ChatBody.parse(body) if path == CHAT else CompletionBody.parse(body)
        model.check_name(parsed.model)
        return Call(parsed.as_job(api_key), partial(OpenAiReply, parsed, model))
