"""Whether an answer goes round in circles, which flatters every drafter."""

import re

RUN_WORDS = 8
MAX_REPEATED_SHARE = 0.2


def is_looping(text: str) -> bool:
    """Numbers count as alike, since a loop often counts its turns. Other scripts go by letters."""
    words = re.findall(r"[A-Za-z]{1,12}|[^\W_]", re.sub(r"\d+", "0", text))
    runs = [tuple(words[first : first + RUN_WORDS]) for first in range(len(words) - RUN_WORDS + 1)]
    return len(runs) - len(set(runs)) > MAX_REPEATED_SHARE * len(runs)
