"""What /tokenize, /detokenize and /tokenizer_info answer, in vLLM's shapes."""

from contextlib import suppress

from pydantic import Field
from pydantic_core import from_json

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.core.generation import check_tokens
from paradraft.gateway.dialects.base import Query
from paradraft.gateway.dialects.fields import ModelBody
from paradraft.text.conversation import Conversation
from paradraft.text.planning import Limits
from paradraft.text.served_model import ServedModel
from paradraft.text.tokenizer import Tokenizer

MAX_TOKENIZED = 2**18


class TokenizeChatBody(Conversation, ModelBody):
    return_token_strs: bool = False


class TokenizeTextBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: list[int] = Field(max_length=MAX_TOKENIZED, fail_fast=True)


def tokenize(data: bytes, model: ServedModel, limits: Limits) -> Json:
    body = TokenizeChatBody.parse(data) if _has_messages(data) else TokenizeTextBody.parse(data)
    model.check_name(body.model)
    text = model.render(body) if isinstance(body, TokenizeChatBody) else body.prompt
    tokenizer = model.tokenizer
    tokens = encode_within_limit(text, tokenizer, add_special_tokens=body.add_special_tokens)
    names = list(map(tokenizer.codec.id_to_token, tokens)) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": limits.max_model_len,
        "tokens": tokens,
        "token_strs": names,
    }


def encode_within_limit(text: str, tokenizer: Tokenizer, *, add_special_tokens: bool) -> list[int]:
    tokens = tokenizer.encode(text, MAX_TOKENIZED, add_special_tokens=add_special_tokens)
    if len(tokens) > MAX_TOKENIZED:
        raise UserError(f"The text has more than {MAX_TOKENIZED} tokens.")
    return tokens


def detokenize(data: bytes, model: ServedModel, limits: Limits) -> Json:
    body = DetokenizeBody.parse(data)
    model.check_name(body.model)
    check_tokens(body.tokens, limits.vocab_size, "tokens")
    (text,) = model.tokenizer.codec.decode_batch([body.tokens], skip_special_tokens=False)
    return {"prompt": text}


def describe_tokenizer(model: ServedModel) -> Json:
    tokenizer = model.tokenizer
    template = tokenizer.template().source if tokenizer.has_template else None
    return {**tokenizer.named_tokens, "chat_template": template}


def _has_messages(data: bytes) -> bool:
    with suppress(ValueError, TypeError):
        return "messages" in from_json(data)
    return False


QUERIES = {
    "/tokenize": Query([TokenizeTextBody, TokenizeChatBody], tokenize),
    "/detokenize": Query([DetokenizeBody], detokenize),
}
