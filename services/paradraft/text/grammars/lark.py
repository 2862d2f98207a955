"""Collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from paradraft.core.errors import UserError
from paradraft.core.files import Json

MAX_GRAMMAR_LENGTH = 2**21

# With free whitespace a model can stall for ever, and fewer tokens are forced.
JSON_STYLE: Json = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    def __init__(self, tags: Mapping[str, int]) -> None:
        """`tags` are the markup that is one token in this vocabulary. In others it is text."""
        self.lines = ["ANY: /(?s:.*)/"]
        self._tags = tags
        longest_first = sorted(tags, key=len, reverse=True)
        self._tag = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._length = 0

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")
        self._length += len(body)
        check_length(self._length)

    def rule(self, body: str) -> str:
        return self._name("rule", body)

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(bodies)))

    def terminal(self, body: str) -> str:
        return self._name("TEXT", body)

    def literal(self, text: str) -> str:
        """The lexer never goes back, so spaces stand alone: two literals may both begin so."""
        parts = []
        for piece in self._tag.split(text):
            if piece in self._tags:
                parts.append(f"<[{self._tags[piece]}]>")
            else:
                runs = re.findall(r"\n\s*|[^\n]+", piece)
                parts += [self.terminal(quote(run)) if "\n" in run else quote(run) for run in runs]
        return " ".join(parts)

    def text_through(self, tag: str, text: str = "ANY", padding: str = "") -> str:
        """Any `text` that does not hold the tag, and then the tag."""
        before, *rest = self._tag.split(padding + tag, 1)
        body = f"{self.text_without(tag, text)} {quote(before) if before else ''}"
        if rest:
            return f"{self.terminal(body)} {self.literal(''.join(rest))}"
        return self._name("lazy", body, "[lazy]")

    def text_without(self, tag: str, text: str = "ANY") -> str:
        """The parser would take a tag that is spelled out for the real one."""
        token = self._tag.search(tag)
        return self.terminal(f"{text} & ~(ANY {quote(token[0] if token else tag)} ANY)")

    def _name(self, kind: str, body: str, options: str = "") -> str:
        if not (name := self._names.get(kind + body)):
            name = self._names[kind + body] = f"{kind}_{len(self._names)}"
            self.define(name + options, body)
        return name


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Json, style: Json = JSON_STYLE, *, is_strict: bool) -> str:
    """A keyword that llguidance cannot enforce is an error only in a strict schema."""
    options = style | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def check_length(length: int) -> None:
    if length > MAX_GRAMMAR_LENGTH:
        raise UserError(f"The schemas or choices exceed {MAX_GRAMMAR_LENGTH} characters in all.")
