"""Reasoning between two tags, at the start of a message."""

from paradraft.text.cursor import Cursor, Reading
from paradraft.text.lark import Lark
from paradraft.text.message import MessageWriter

MARKERS = THINK, END_THINK = "<think>", "</think>"


def read(cursor: Cursor, message: MessageWriter, *, is_open: bool) -> Reading[None]:
    """`is_open` if the prompt has written the first tag."""
    if is_open or (yield from cursor.skip(THINK)):
        yield from cursor.skip_any("\n")
        yield from cursor.copy_until(END_THINK, message.add_reasoning)
        yield from cursor.skip(END_THINK)
        yield from cursor.skip_any("\n")


def grammar(lark: Lark, *, is_open: bool) -> str:
    rest = f"{lark.text_through('thought', END_THINK)} /\\n{{0,2}}/"
    return rest if is_open else f"({lark.marker(THINK)} {rest})?"
