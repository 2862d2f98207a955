"""Anthropic's Messages API."""

from collections.abc import Mapping
from functools import partial

from paradraft.core.files import Json
from paradraft.gateway.dialects.anthropic.bodies import MessagesBody
from paradraft.gateway.dialects.anthropic.replies import MessageReply, describe_error
from paradraft.gateway.dialects.base import Call, Query, Route, read_usual_key
from paradraft.gateway.dialects.openai.tokenizing import encode_within_limit
from paradraft.text.planning import Limits
from paradraft.text.served_model import ServedModel


def count_tokens(data: bytes, model: ServedModel, limits: Limits) -> Json:
    body = MessagesBody.parse(data)
    model.check_name(body.model)
    body.add_reasoning_to(prompt := body.as_prompt())
    text = model.render(prompt)
    tokens = encode_within_limit(text, model.tokenizer, add_special_tokens=False)
    return {"input_tokens": len(tokens)}


class Anthropic:
    routes: Mapping[str, Route] = {"/v1/messages": Route(MessagesBody, "msg_")}
    queries: Mapping[str, Query] = {
        "/v1/messages/count_tokens": Query([MessagesBody], count_tokens)
    }
    describe_error = staticmethod(describe_error)
    read_key = staticmethod(read_usual_key)

    def parse(self, path: str, body: bytes, api_key: str, model: ServedModel) -> Call:
        parsed = MessagesBody.parse(body)
        model.check_name(parsed.model)
        return Call(parsed.as_job(api_key), partial(MessageReply, parsed.model or model.names[0]))
