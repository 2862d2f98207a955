"""Parsing of what users send. A field that could change the answer is honoured or refused."""

from typing import Any, ClassVar, Self

import pydantic
from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from paradraft.core.errors import UserError
from paradraft.text.unknown_fields import LABELS, Spellings, log_once

MAX_FIELDS = 100
MAX_QUOTED = 300  # characters, in an error

IdleValues = dict[str, list[Any]]


def refusing(*names: str) -> IdleValues:
    return {name: [] for name in names}


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Fields that are not implemented, with the values that ask for nothing. Clients send those.
    # A subclass adds to its parents'.
    idle_values: ClassVar[IdleValues] = {}
    passes_over_unknown: ClassVar[bool] = True  # each release of a client adds some
    _spellings: ClassVar[Spellings] = Spellings(())

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        tables = (vars(parent).get("idle_values", {}) for parent in reversed(cls.__mro__))
        cls.idle_values = {name: values for table in tables for name, values in table.items()}
        cls._spellings = Spellings(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:  # pydantic would describe each one
            raise ValueError(f"an object has more than {MAX_FIELDS} fields")
        return {
            name: int(value) if isinstance(value, float) and _is_whole(value) else value
            for name, value in fields.items()
            if value is not None and not cls._is_idle(name, value)
        }

    @classmethod
    def _is_idle(cls, name: str, value: Any) -> bool:
        if name in cls.idle_values:
            return any(_is_same(value, idle) for idle in cls.idle_values[name])
        if name in cls._spellings.names or not cls.passes_over_unknown:
            return False
        if name not in LABELS:
            if meant := cls._spellings.find_near(name):
                raise PydanticCustomError("near_miss", "a near miss", {"is": name, "meant": meant})
            log_once(name)
        return True

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            problem = error.errors(include_input=False)[0]
        reason, place = problem["msg"].removeprefix("Value error, ")[:MAX_QUOTED], problem["loc"]
        if problem["type"] == "near_miss":
            place += (problem["ctx"]["is"],)
            reason = f"there is no such field, but there is '{problem['ctx']['meant']}'"
        if not place:
            raise UserError(f"The body is not a valid JSON object: {reason}.")
        field = ".".join(map(str, place))[:MAX_QUOTED]
        if problem["type"] == "extra_forbidden":
            message = f"'{field}' is not supported, or not with this value."
            raise UserError(message, param=field, code="unsupported_parameter")
        raise invalid(field, reason)


def invalid(field: str, reason: str) -> UserError:
    return UserError(f"Invalid '{field}': {reason}.", param=field)


def _is_same(value: Any, other: Any) -> bool:
    """Unlike ==, tells `logprobs: 0`, which asks for some, from `logprobs: false`."""
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


def _is_whole(number: float) -> bool:
    """Some clients write every number with a point."""
    return number.is_integer() and abs(number) <= 2**53
