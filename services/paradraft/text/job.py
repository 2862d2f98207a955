"""What a user asks for, in no dialect: HTTP routes and the Python API both make one."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from paradraft.text.conversation import ChatPrompt
from paradraft.text.params import SamplingParams


class TextPrompts(NamedTuple):
    texts: Sequence[str | list[int]]  # or their tokens
    add_special_tokens: bool = True
    echo: bool = False


class Job(NamedTuple):
    prompt: ChatPrompt | TextPrompts
    params: SamplingParams
    is_stream: bool = False
    cache_owner: str = ""  # only jobs of one owner share cached prefixes
    party: Literal["salt", "user"] | None = None  # what names that owner, if more than a key does
    may_record: bool = True  # for --learn, and as a past answer
    counts_drafts: bool = False
