"""Fields that no schema has: labels, likely slips, and the rest, which are logged once."""

import logging
import re
from collections.abc import Iterable

MAX_NAME_LENGTH = 64  # a longer one is neither compared nor logged
MAX_LOGGED = 256
SHORTEST_SLIP = 5  # letters. Shorter names are too much alike

# They change no token.
LABELS = {
    *("metadata", "client_metadata", "service_tier", "inference_geo", "speed", "request_id"),
    *("cache_control", "cache_prompt", "keep_alive", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "provider_specific_fields", "thinking_blocks", "signature"),
    *("id", "status", "annotations", "citations", "logprobs", "encrypted_content", "summary"),
    *("include_obfuscation", "display", "parsed", "parsed_arguments", "parsed_output", "index"),
    *("defer_loading", "external_web_access", "eager_input_streaming"),
}

log = logging.getLogger(__name__)
_logged: set[str] = set()


class Spellings:
    """Two names are near if they are the same but for case, separators and one letter."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        self._near = {spelling: name for name in sorted(self.names) for spelling in _spell(name)}
        self._near |= {_spell(name)[0]: name for name in self.names}

    def find_near(self, name: str) -> str | None:
        spellings = _spell(name) if len(name) <= MAX_NAME_LENGTH else []
        return next(filter(None, map(self._near.get, spellings)), None)


def log_once(name: str) -> None:
    is_plain = len(name) <= MAX_NAME_LENGTH and name.isascii() and name.isidentifier()
    if is_plain and name not in _logged and len(_logged) < MAX_LOGGED:
        _logged.add(name)
        log.warning("The field '%s' is unknown, and is passed over.", name)


def _spell(name: str) -> list[str]:
    letters = re.sub(r"[\W_]", "", name.lower())
    places = range(len(letters)) if len(letters) >= SHORTEST_SLIP else ()
    return [letters, *(letters[:place] + letters[place + 1 :] for place in places)]
