"""The HTTP routes."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from paradraft.gateway import tokenizing
from paradraft.gateway.api_errors import ApiError, install_error_handlers
from paradraft.gateway.bodies.chat import ChatBody
from paradraft.gateway.bodies.schema import Json
from paradraft.gateway.bodies.text import CompletionBody
from paradraft.gateway.job import Body, Limits, plan_job
from paradraft.gateway.metrics import Metrics
from paradraft.gateway.offload import offload
from paradraft.gateway.openapi import describe_api
from paradraft.gateway.replies import Reply
from paradraft.gateway.responses import CompletionResponse
from paradraft.gateway.runner import Runner
from paradraft.gateway.served_model import ServedModel
from paradraft.gateway.verifier_client import VerifierClient

MAX_BODY_BYTES = 4 * 2**20
LARGE_BODY_BYTES = 2**17


class Gateway:
    def __init__(self, model: ServedModel, verifier: VerifierClient) -> None:
        self.served = model
        self._verifier = verifier
        self._metrics = Metrics(model.names[0])
        self._runner = Runner(verifier, model.tokenizer, self._metrics)
        self._created = int(time.time())

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatBody.parse)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody.parse)

    async def tokenize(self, request: Request) -> Response:
        return await self._answer(request, tokenizing.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._answer(request, tokenizing.detokenize)

    async def tokenizer_info(self) -> Json:
        return tokenizing.describe_tokenizer(self.served)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(name) for name in self.served.names]}

    async def model(self, name: str) -> Json:
        self.served.check_name(name)
        description = await self._verifier.describe()
        return {
            "id": name or self.served.names[0],
            "object": "model",
            "created": self._created,
            "owned_by": "paradraft",
            "max_model_len": description.max_model_len,
            "bit_exact": description.is_bit_exact,
            "engine": description.engine or "native",
        }

    async def health(self) -> Json:
        return {"status": "ok"}

    async def ready(self) -> Json:
        await self._verifier.describe(refresh=True)
        return {"status": "ready"}

    async def metrics(self) -> Response:
        stats = None
        with suppress(ApiError):
            stats = await self._verifier.stats()
        return Response(self._metrics.render(stats), media_type=CONTENT_TYPE_LATEST)

    async def _generate(self, request: Request, parse: Callable[[bytes], Body]) -> Response:
        arrival = time.monotonic()
        self._runner.check_room(1)
        data, limits = await _read_body(request), await self._limits()
        job = await offload(
            lambda: plan_job(parse(data), self.served, limits),
            is_large=len(data) > LARGE_BODY_BYTES,
        )
        return CompletionResponse(Reply(job, self.served), self._runner.run(job, arrival))

    async def _answer(
        self, request: Request, answer: Callable[[bytes, ServedModel, Limits], Json]
    ) -> Response:
        data, limits = await _read_body(request), await self._limits()
        return await offload(
            lambda: JSONResponse(answer(data, self.served, limits)),
            is_large=len(data) > LARGE_BODY_BYTES,
        )

    async def _limits(self) -> Limits:
        description = await self._verifier.describe()
        return Limits(description.vocab_size, description.max_model_len)


def create_app(gateway: Gateway, api_key: str | None) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.encode("latin-1"), (api_key or "").encode())
        if scheme.lower() != "bearer" or not is_right:
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    api = APIRouter(dependencies=[Depends(check_key)] if api_key else [])
    api.post("/v1/chat/completions")(gateway.chat_completions)
    api.post("/v1/completions")(gateway.completions)
    api.get("/v1/models")(gateway.models)
    api.get("/v1/models/{name:path}")(gateway.model)
    api.post("/tokenize")(gateway.tokenize)
    api.post("/detokenize")(gateway.detokenize)
    api.get("/tokenizer_info")(gateway.tokenizer_info)

    app = FastAPI(title="Paradraft", openapi_url=None)
    app.include_router(api)
    app.get("/health")(gateway.health)
    app.get("/ready")(gateway.ready)
    app.get("/metrics")(gateway.metrics)
    spec = describe_api(app, gateway.served.names)
    app.get("/openapi.json")(lambda: JSONResponse(spec))
    install_error_handlers(app)
    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")
    except ClientDisconnect as error:
        raise ApiError(400, "The body was cut short.") from error
    return bytes(body)
