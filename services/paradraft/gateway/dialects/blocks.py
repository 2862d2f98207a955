"""A reply as a row of blocks, each of which ends before the next begins."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from paradraft.core.files import Json
from paradraft.gateway.dialects.base import Event
from paradraft.text.completion import ChoiceDelta
from paradraft.text.planning import JobPlan
from paradraft.text.usage import Usage

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of the tool
    text: str = ""  # or the call's arguments
    is_whole: bool = True
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # for its ids


class BlockReply(ABC):
    """Text that follows a call comes last, so the blocks do not depend on how tokens arrive."""

    def __init__(self, plan: JobPlan) -> None:
        self.plan, (self.prompt,) = plan, plan.prompts
        self.blocks: list[Block] = []
        self.usage = Usage()
        self.last: ChoiceDelta | None = None  # once it has come
        self._late_text = ""

    @abstractmethod
    def describe(self) -> Json:
        """The reply so far."""

    @abstractmethod
    def open(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def close(self, block: Block) -> Iterator[Event]: ...

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json:
        for piece in deltas:
            self.events(piece)
        return self.describe()

    def events(self, piece: ChoiceDelta) -> list[Event]:
        self.usage.count(piece)
        delta, early_length = piece.delta, len(piece.delta.content) - piece.delta.late_length
        self._late_text += delta.content[early_length:]
        events = [*self._add("reasoning", delta.reasoning)]
        events += self._add("text", delta.content[:early_length])
        for call in delta.calls.values():
            events += self._begin("call", call.name) if call.name else ()
            events += self._add("call", call.arguments)
        return [*events, *self._end(piece)] if piece.finish_reason else events

    def metrics(self) -> Json:
        figures = {"speculative_decoding": asdict(self.usage.speculation)}
        return {"metrics": figures} if self.plan.job.counts_drafts and self.last else {}

    def _end(self, piece: ChoiceDelta) -> Iterator[Event]:
        self.last = piece
        yield from self._add("text", self._late_text)
        if piece.finish_reason == "stop" and all(one.kind == "reasoning" for one in self.blocks):
            yield from self._begin("text")  # or an agent would ask again
        for block in self.blocks[-1:]:
            is_broken = block.kind == "call" and piece.finish_reason == "stop"
            block.is_whole = piece.finish_reason != "length" and not is_broken
            yield from self.close(block)

    def _add(self, kind: Kind, text: str) -> Iterator[Event]:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._begin(kind)
            self.blocks[-1].text += text
            yield from self.grow(self.blocks[-1], text)

    def _begin(self, kind: Kind, name: str = "") -> Iterator[Event]:
        for block in self.blocks[-1:]:
            yield from self.close(block)
        self.blocks.append(Block(kind, len(self.blocks), name))
        yield from self.open(self.blocks[-1])
