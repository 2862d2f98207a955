"""The rows of a batch file or a prompt file, as the requests that a server would get."""

import json
from hashlib import sha256
from typing import Any, NamedTuple

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.core.settings.engine import TextSettings
from paradraft.core.settings.prompts import BatchSettings
from paradraft.gateway.dialects import DIALECTS
from paradraft.gateway.dialects.openai import CHAT
from paradraft.gateway.dialects.openai.bodies import ChatBody
from paradraft.text.prompt_files import parse_row, read_rows
from paradraft.text.prompt_files.conversations import fold_keys
from paradraft.text.prompt_files.rows import BadRowError, Row

# A result's id stands for its request, so that the output itself tells what has been done.
ID_PREFIX = "batch_req_v1_"
_ID_KEYS = ("custom_id", "custom id", "custom-id", "customid", "id")
_PATHS = [path for dialect in DIALECTS for path in dialect.routes]
_OTHER_FIELDS = {"messages", "tools", "model", "user", "stream"}
_OTHER_FIELDS |= {"reasoning", "thinking"}  # in a data set, these hold text
_ANSWER_FIELDS = ChatBody.model_fields.keys() - _OTHER_FIELDS


class BatchRequest(NamedTuple):
    id: str
    custom_id: str | int
    line: int
    path: str
    body: bytes | UserError


def read_requests(settings: BatchSettings) -> list[BatchRequest]:
    made_by = [settings.model, settings.max_model_len, settings.narrow(TextSettings).to_json()]
    made_by += [settings.quantization] if settings.quantization else []
    requests = []
    for number, row in enumerate(read_rows(settings.input_file, settings.prompt_column), 1):
        fields, body = fold_keys(row.content), b""
        result: bytes | UserError
        try:
            path, content = _as_request(row, fields, settings)
            result = body = json.dumps(content).encode()
        except (BadRowError, RecursionError) as error:
            path, result = CHAT, UserError(f"{str(error)[:1].upper()}{str(error)[1:]}.")
        named = (fields.get(key) for key in _ID_KEYS)
        custom_id = next((one for one in named if one not in (None, "")), f"row-{number}")
        custom_id = custom_id if isinstance(custom_id, str | int) else str(custom_id)
        digest = sha256(json.dumps([*made_by, number, custom_id, path]).encode() + body).hexdigest()
        requests.append(BatchRequest(ID_PREFIX + digest[:24], custom_id, row.line, path, result))
    return requests


def _as_request(row: Row, fields: Json, settings: BatchSettings) -> tuple[str, Json]:
    """Flags give only what a row leaves open."""
    body: Any = fields.get("body")
    if "body" in fields and {"custom_id", "url"} & fields.keys() and not settings.prompt_column:
        path = str(fields.get("url") or CHAT)
        if path not in _PATHS or str(fields.get("method", "POST")).upper() != "POST":
            raise BadRowError(row.line, f"a row must POST to {' or '.join(_PATHS)}")
        if not isinstance(body, dict) or body.get("stream"):
            raise BadRowError(row.line, "its body must be a request that does not stream")
    else:
        # Beside `messages` such keys are a request's. Beside a prompt, they may be any data.
        own = fields.keys() & _ANSWER_FIELDS if "messages" in fields else ()
        body = {key: fields[key] for key in sorted(own) if fields[key] != ""}
        path, body = CHAT, body | parse_row(row, settings.prompt_column).fields
    usual = settings.request_fields
    if body.get("max_completion_tokens") or body.get("max_output_tokens"):
        usual.pop("max_tokens", None)
    return path, body | {name: value for name, value in usual.items() if body.get(name) is None}
