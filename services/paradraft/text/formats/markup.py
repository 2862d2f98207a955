"""Markup is written as a model writes it, with `$slots`, and read whatever its spacing."""

import re
import string
from functools import lru_cache

from paradraft.text.cursor import Cursor, Reading

ID_SLOTS = {"$id": "[a-zA-Z0-9]{9}", "$number": "[0-9]{1,3}"}  # with what a grammar allows there

_WORD = re.compile(r"\$[a-z]+|<?[^\s{}\[\],:<$]+|\S")
_ID_CHARACTERS = string.ascii_letters + string.digits + "_-"


def fill(markup: str, **values: str) -> str:
    return re.sub(r"\$([a-z]+)", lambda slot: values.get(slot[1], slot[0]), markup)


def squeeze(text: str) -> str:
    return "".join(text.split())


@lru_cache(1024)
def split_words(markup: str) -> list[str]:
    return _WORD.findall(markup)


def skip(cursor: Cursor, markup: str) -> Reading[bool]:
    """Passes all of it, or else stays where it is."""
    start = cursor.position
    for word in split_words(markup):
        if word in ID_SLOTS:
            yield from cursor.skip_any(_ID_CHARACTERS)
        elif not (yield from cursor.skip(word)):
            cursor.position = start
            return False
    return True


def sees(cursor: Cursor, markup: str) -> Reading[bool]:
    start = cursor.position
    is_there = yield from skip(cursor, markup)
    cursor.position = start
    return is_there
