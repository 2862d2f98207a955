"""Strict parsing of what users send. A field is honoured or refused by name, never ignored."""

from typing import Any, ClassVar, Self

import pydantic
from pydantic import BaseModel, ConfigDict, model_validator

from paradraft.core.errors import UserError

MAX_FIELDS = 100

IdleValues = dict[str, list[Any]]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Fields that are not implemented, with the values that ask for nothing. Clients send those.
    idle_values: ClassVar[IdleValues] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:  # pydantic would describe each one
            raise ValueError(f"an object has more than {MAX_FIELDS} fields")
        return {
            name: value
            for name, value in fields.items()
            if value is not None
            and not any(_is_same(value, idle) for idle in cls.idle_values.get(name, ()))
        }

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            problem = error.errors(include_input=False)[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise UserError(f"The body is not a valid JSON object: {reason}.")
        field = ".".join(map(str, problem["loc"]))[:200]
        if problem["type"] == "extra_forbidden":
            message = f"'{field}' is not supported, or not with this value."
            raise UserError(message, param=field, code="unsupported_parameter")
        raise invalid(field, reason)


def invalid(field: str, reason: str) -> UserError:
    return UserError(f"Invalid '{field}': {reason}.", param=field)


def _is_same(value: Any, other: Any) -> bool:
    """Unlike ==, tells `logprobs: 0`, which asks for some, from `logprobs: false`."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)
