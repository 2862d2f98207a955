"""Settings are frozen dataclasses, combined by inheritance and checked once, at the edge."""

import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from paradraft.core.errors import UserError
from paradraft.core.settings import values

Other = TypeVar("Other", bound="Settings")


class Declaration(NamedTuple):
    default: Any
    help: str  # of a switch that is usually on, what turning it off does
    read: Callable[[str], Any]
    metavar: str
    form: Literal["flag", "words", "positional"]  # "words" takes several values after one flag
    short: str = ""  # such as -i

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple) or self.form == "words"


def setting(
    default: Any,
    help: str,
    read: Callable[[str], Any] = values.not_empty,
    metavar: str = "N",
    form: Literal["flag", "words", "positional"] = "flag",
    short: str = "",
) -> Any:
    """A field that users may set. MISSING requires it, a bool makes a switch, and () a list."""
    read = values.switch if isinstance(default, bool) else read
    declaration = Declaration(default, help, read, metavar, form, short)
    return field(default=default, metadata={"declaration": declaration})


def choice(default: str | None, help: str, *choices: str) -> Any:
    return setting(default, help, values.one_of(*choices), "|".join(choices))


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A subclass's `title` heads its flags in --help."""

    title: ClassVar[str] = "Flags"

    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # by the user

    @classmethod
    def declared(cls) -> dict[str, Declaration]:
        return {one.name: one.metadata["declaration"] for one in fields(cls) if one.metadata}

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """From texts, or from values that print as such. None leaves the default."""
        declared, read = cls.declared(), {}
        for name, value in given.items():
            if name not in declared:
                raise UserError(f"There is no setting {name!r}.{values.suggest(name, declared)}")
            try:
                if value is not None:
                    read[name] = _read_value(declared[name], value)
            except ValueError as error:
                raise UserError(f"{flag(name)}: {error}") from error
        for name, one in declared.items():
            if one.default is MISSING and name not in read:
                missing = one.metavar if one.form == "positional" else flag(name)
                raise UserError(f"{missing} is required.")
        settings = cls(**read, given=frozenset(read))
        settings.check()
        return settings

    def check(self) -> None:
        """Refuses what cannot be honoured. Each override first calls the others'."""

    def refuse(self, reason: str, *settings: "str | type[Settings]") -> None:
        """If the user gave any of these, by their names or by their group."""
        groups = ([one] if isinstance(one, str) else one.declared() for one in settings)
        for name in sorted(self.given & {name for group in groups for name in group}):
            value, declared = getattr(self, name), self.declared()[name]
            if not (declared.is_switch and value == declared.default):
                raise UserError(f"{flag('no_' * (value is False) + name)} {reason}.")

    def narrow(self, kind: type[Other], **changes: Any) -> Other:
        """Those that another part takes."""
        shared = {one.name for one in fields(kind)} & {one.name for one in fields(self)}
        return kind(**{name: getattr(self, name) for name in shared} | changes)

    def to_json(self) -> str:
        names = (one.name for one in fields(self) if one.name != "given")
        return json.dumps({name: getattr(self, name) for name in names})

    @classmethod
    def from_json(cls, text: str) -> Self:
        """For a worker, whose settings have been checked."""
        stored: dict[str, Any] = json.loads(text)
        stored |= {name: tuple(value) for name, value in stored.items() if isinstance(value, list)}
        return cls(**stored)


def _read_value(declaration: Declaration, value: Any) -> Any:
    is_several = isinstance(value, list | tuple)
    if isinstance(value, dict) or (is_several and not declaration.is_list):
        raise ValueError("takes one value")
    parts = [declaration.read(str(one)) for one in (value if is_several else [value])]
    if not declaration.is_list:
        return parts[0]
    return tuple(one for part in parts for one in (part if isinstance(part, list) else [part]))
