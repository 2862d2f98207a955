"""Collects the rules of a grammar in llguidance's Lark."""

import json
from collections.abc import Mapping


class Lark:
    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self.rules = ["ANY: /(?s:.*)/"]
        self._added_ids = added_ids

    def rule(self, name: str, body: str) -> str:
        self.rules.append(f"{name}: {body}")
        return name

    def marker(self, text: str) -> str:
        """A tag is one token in some vocabularies, and plain text in others."""
        return f"<[{self._added_ids[text]}]>" if text in self._added_ids else quote(text)

    def text_through(self, name: str, tag: str) -> str:
        if tag in self._added_ids:
            return self.rule(name, f"{self.text_without(name, tag)} {self.marker(tag)}")
        self.rule(f"{name}[lazy]", f"ANY {quote(tag)}")
        return name

    def text_without(self, name: str, tag: str) -> str:
        """The parser would take a tag that is spelled out for the real one."""
        return self.rule(name.upper(), f"ANY & ~(ANY {quote(tag)} ANY)")


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
