"""The HTTP routes."""

import time
from collections.abc import Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.core.generation import MAX_OPTIONAL_PROPERTIES
from paradraft.gateway import playground
from paradraft.gateway.access import key_of, require_key
from paradraft.gateway.admin import Admin
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.dialects import DIALECTS, dialect_of
from paradraft.gateway.dialects.base import Reply
from paradraft.gateway.dialects.openai import tokenizing
from paradraft.gateway.metrics import Metrics
from paradraft.gateway.offload import offload
from paradraft.gateway.openapi import describe_api
from paradraft.gateway.request_record import RequestRecord
from paradraft.gateway.routing.fleet import Fleet
from paradraft.gateway.runner import Runner
from paradraft.gateway.streaming import CompletionResponse
from paradraft.gateway.web import install_error_handlers, read_body
from paradraft.text.planning import JobPlan, Limits, plan_job
from paradraft.text.served_model import ServedModel

LARGE_BODY_BYTES = 2**17


class Gateway:
    def __init__(self, model: ServedModel, fleet: Fleet, runner: Runner, metrics: Metrics) -> None:
        self.served = model
        self._fleet, self._runner, self._metrics = fleet, runner, metrics
        self._created = int(time.time())

    async def query(self, request: Request) -> Response:
        path = request.scope["path"]
        answer = dialect_of(path).queries[path].answer
        data, limits = await read_body(request), self._limits()
        return await offload(
            lambda: JSONResponse(answer(data, self.served, limits)),
            is_large=len(data) > LARGE_BODY_BYTES,
        )

    async def tokenizer_info(self) -> Json:
        return tokenizing.describe_tokenizer(self.served)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(name) for name in self.served.names]}

    async def model(self, name: str) -> Json:
        self.served.check_name(name)
        description = self._fleet.describe()
        return {
            "id": name or self.served.names[0],
            "object": "model",
            "created": self._created,
            "owned_by": "paradraft",
            "max_model_len": description.max_model_len,
            "bit_exact": description.is_bit_exact,
            "engine": description.engine,
        }

    async def health(self) -> Json:
        return {"status": "ok"}

    async def ready(self) -> Json:
        self._runner.check_not_draining()
        if not self._fleet.ready:
            raise self._fleet.explain_outage()
        return {"status": "ready"}

    async def metrics(self) -> Response:
        await self._fleet.glance()
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def generate(self, request: Request) -> Response:
        def plan() -> tuple[JobPlan, Reply]:
            job, make_reply = dialect_of(path).parse(path, data, key_of(request), self.served)
            planned = plan_job(job, self.served, limits)
            return planned, make_reply(planned, record.id)

        path = request.scope["path"]
        record = RequestRecord(path, self._metrics)
        try:
            self._runner.check_not_draining()
            self._runner.check_room(1)
            data, limits = await read_body(request), self._limits()
            planned, reply = await offload(plan, is_large=len(data) > LARGE_BODY_BYTES)
        except (ApiError, UserError) as error:
            raise record.refuse(error) from None
        deltas = record.follow(self._runner.run(planned, record.arrival))
        return CompletionResponse(planned, reply, record.id, deltas)

    def _limits(self) -> Limits:
        description = self._fleet.describe()
        max_width = MAX_OPTIONAL_PROPERTIES[description.engine]
        return Limits(description.vocab_size, description.max_model_len, max_width)


def create_app(
    gateway: Gateway, admin: Admin, api_keys: Sequence[str], admin_key: str | None
) -> FastAPI:
    api = APIRouter(dependencies=[require_key(api_keys, "API")] if api_keys else [])
    for dialect in DIALECTS:
        for path in dialect.routes:
            api.post(path)(gateway.generate)
        for path in dialect.queries:
            api.post(path)(gateway.query)
    api.get("/v1/models")(gateway.models)
    api.get("/v1/models/{name:path}")(gateway.model)
    api.get("/tokenizer_info")(gateway.tokenizer_info)
    api.get("/learning")(admin.learning)

    app = FastAPI(title="Paradraft", openapi_url=None)
    app.include_router(api)
    app.get("/health")(gateway.health)
    app.get("/ready")(gateway.ready)
    app.get("/metrics")(gateway.metrics)
    spec = describe_api(app, gateway.served.names)
    app.get("/openapi.json")(lambda: JSONResponse(spec))
    app.get("/")(playground.page)
    if admin_key:
        closed = APIRouter(prefix="/admin", dependencies=[require_key([admin_key], "admin")])
        closed.get("/workers")(admin.workers)
        closed.get("/drafter")(admin.drafter)
        closed.post("/drafter")(admin.swap_drafter)
        app.include_router(closed)
    install_error_handlers(app)
    return app
