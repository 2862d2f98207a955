"""The HTTP routes."""

import asyncio
import secrets
import time
from contextlib import suppress

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from paradraft import generation
from paradraft.gateway.api_errors import ApiError, install_error_handlers
from paradraft.gateway.completion import complete
from paradraft.gateway.logprobs import LogprobWriter
from paradraft.gateway.metrics import Metrics
from paradraft.gateway.replies import Json, Reply
from paradraft.gateway.responses import CompletionResponse
from paradraft.gateway.schemas import ChatBody, CompletionBody
from paradraft.gateway.tokenizer import Tokenizer
from paradraft.gateway.verifier_client import VerifierClient

MAX_BODY_BYTES = 4 * 2**20
DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions; a chat may fill the context


class Gateway:
    def __init__(self, model: str, tokenizer: Tokenizer, verifier: VerifierClient) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._verifier = verifier
        self._metrics = Metrics(model)
        self._created = int(time.time())

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(ChatBody.parse(await _read_body(request)))

    async def completions(self, request: Request) -> Response:
        return await self._generate(CompletionBody.parse(await _read_body(request)))

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._model)]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        description = await self._verifier.describe()
        return {
            "id": self._model,
            "object": "model",
            "created": self._created,
            "owned_by": "paradraft",
            "max_model_len": description.max_model_len,
            "bit_exact": description.is_bit_exact,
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

    async def _generate(self, body: ChatBody | CompletionBody) -> Response:
        arrival = time.monotonic()
        self._check_model(body.model or self._model)
        if not body.stream and body.stream_options.model_fields_set:
            raise ApiError(400, "'stream_options' needs 'stream': true.", param="stream_options")
        limits = await self._verifier.describe()
        prompt = await asyncio.to_thread(body.encode, self._tokenizer, limits.max_model_len)
        request = generation.Request(
            prompt=prompt,
            max_tokens=_token_limit(body, len(prompt), limits.max_model_len),
            sampling=body.make_sampling(),
            is_seeded=body.seed is not None,
            num_logprobs=body.num_logprobs,
            ignore_eos=body.ignore_eos,
            speculation=body.speculation,
            cache_salt=body.cache_salt,
        )
        request.check(limits.vocab_size, limits.max_model_len)
        steps = self._verifier.generate(request)
        pieces = complete(steps, self._tokenizer.codec.decode, prompt, body.stop)
        is_chat, logprobs = isinstance(body, ChatBody), None
        if body.num_logprobs is not None:
            as_ids = body.return_tokens_as_token_ids
            logprobs = LogprobWriter(self._tokenizer, is_chat=is_chat, as_ids=as_ids)
        reply = Reply(self._model, len(prompt), logprobs, is_chat=is_chat)
        return CompletionResponse(body, reply, self._metrics.observe(pieces, arrival))

    def _check_model(self, name: str) -> None:
        if name != self._model:
            message = f"The model {name!r} does not exist. This server has {self._model!r}."
            raise ApiError(404, message, param="model", code="model_not_found")


def create_app(gateway: Gateway, api_key: str | None) -> FastAPI:
    async def check_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(key.encode("latin-1"), (api_key or "").encode())
        if scheme.lower() != "bearer" or not is_right:
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    api = APIRouter(prefix="/v1", dependencies=[Depends(check_key)] if api_key else [])
    api.post("/chat/completions")(gateway.chat_completions)
    api.post("/completions")(gateway.completions)
    api.get("/models")(gateway.models)
    api.get("/models/{name:path}")(gateway.model)

    app = FastAPI(title="Paradraft", openapi_url=None)
    app.include_router(api)
    app.get("/health")(gateway.health)
    app.get("/ready")(gateway.ready)
    app.get("/metrics")(gateway.metrics)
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


def _token_limit(body: ChatBody | CompletionBody, prompt_length: int, max_model_len: int) -> int:
    is_chat, room = isinstance(body, ChatBody), max_model_len - prompt_length
    if room < (body.max_tokens or 1):
        raise ApiError(
            400,
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"at least {prompt_length} and the completion needs {body.max_tokens or 1}.",
            param="messages" if is_chat else "prompt",
            code="context_length_exceeded",
        )
    return body.max_tokens or (room if is_chat else min(room, DEFAULT_COMPLETION_TOKENS))
