"""OpenAI's Responses API."""

from collections.abc import Mapping
from functools import partial

from paradraft.gateway.dialects.base import Call, Query, Route, read_usual_key
from paradraft.gateway.dialects.openai.replies import describe_error
from paradraft.gateway.dialects.responses.bodies import ResponseBody
from paradraft.gateway.dialects.responses.replies import ResponseReply
from paradraft.gateway.dialects.responses.store import ResponseStore
from paradraft.text.served_model import ServedModel


class Responses:
    routes: Mapping[str, Route] = {"/v1/responses": Route(ResponseBody, "resp_")}
    queries: Mapping[str, Query] = {}
    describe_error = staticmethod(describe_error)
    read_key = staticmethod(read_usual_key)

    def __init__(self) -> None:
        self._store = ResponseStore()

    def parse(self, path: str, body: bytes, api_key: str, model: ServedModel) -> Call:
        parsed = ResponseBody.parse(body)
        model.check_name(parsed.model)
        parsed.model = parsed.model or model.names[0]
        previous = parsed.previous_response_id
        transcript = parsed.go_on(self._store.find(api_key, previous) if previous else [])
        keep = partial(self._store.keep, api_key) if parsed.store else None
        job = parsed.as_job(transcript, api_key)
        return Call(job, partial(ResponseReply, parsed, transcript, keep))
