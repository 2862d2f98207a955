"""An assistant's message in parts, as it grows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from paradraft.core.files import Json


@dataclass
class Call:
    name: str = ""  # only in the delta that opens the call
    arguments: str = ""


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: dict[int, Call] = field(default_factory=dict)  # by their number in the message
    late_length: int = 0  # of the end of `content` that came after a call

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def extend(self, later: "Delta") -> None:
        self.content += later.content
        self.reasoning += later.reasoning
        self.late_length += later.late_length
        for number, call in later.calls.items():
            self.calls.setdefault(number, Call(call.name)).arguments += call.arguments


@dataclass
class MessageWriter:
    """Where a format puts what it has read."""

    parameters: Mapping[str, Json]  # of each tool
    may_call_several: bool
    must_call: bool  # so there is no content
    delta: Delta = field(default_factory=Delta)
    num_calls: int = 0
    is_thinking: bool = False
    has_made_calls: bool = False  # and the last one is whole

    @property
    def may_go_on(self) -> bool:
        return self.may_call_several or not self.num_calls

    def open_call(self, name: str) -> None:
        self.delta.calls[self.num_calls] = Call(name)
        self.num_calls, self.has_made_calls = self.num_calls + 1, False

    def add_arguments(self, text: str) -> None:
        self.delta.calls.setdefault(self.num_calls - 1, Call()).arguments += text

    def add_content(self, text: str) -> None:
        if not self.must_call:
            self.delta.content += text
            self.delta.late_length += len(text) if self.num_calls else 0

    def add_reasoning(self, text: str) -> None:
        self.delta.reasoning += text
