"""`--config FILE`: flags in YAML, as for vLLM."""

from pathlib import Path
from typing import Any

import yaml

from paradraft.core.errors import UserError
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings

MAX_CONFIG_BYTES = 2**20


def read_config_file(path: Path, kind: type[Settings]) -> dict[str, Any]:
    """Values stay text, as a flag's are: YAML would make a number of a key such as 0123."""
    root, declared, given = _compose(path), kind.declared(), dict[str, Any]()
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} should have a line for each flag, such as `port: 8000`.")
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        typed = key.value.lstrip("-") if isinstance(key, yaml.ScalarNode) else ""
        name = typed.lower().replace("-", "_")
        opposite = declared.get(name.removeprefix("no_"))
        is_negated = name.startswith("no_") and bool(opposite and opposite.is_switch)
        if (name := name.removeprefix("no_") if is_negated else name) not in declared:
            known = (name.replace("_", "-") for name in declared)
            raise UserError(f"{place}: there is no flag {typed!r}.{values.suggest(typed, known)}")
        if name in given:
            raise UserError(f"{place}: {typed} is given twice.")
        try:
            given[name] = not values.switch(str(node.value)) if is_negated else _read_node(node)
        except ValueError as error:
            raise UserError(f"{place}: {typed} {error}.") from error
    return given


def _compose(path: Path) -> yaml.Node:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than {MAX_CONFIG_BYTES} bytes.")
    try:
        return yaml.compose(content, yaml.SafeLoader) or yaml.MappingNode("", [])
    except yaml.MarkedYAMLError as error:  # whose own message quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: not YAML ({error.problem}).") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not YAML in UTF-8: {error}") from error


def _read_node(node: yaml.Node) -> str | list[str]:
    if node.tag.endswith(":null") or node.value == []:  # or an unset key would open the server
        raise ValueError("has no value. Give it one, in quotes if it has a #, or delete the line")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode) and all(
        isinstance(one, yaml.ScalarNode) for one in node.value
    ):
        return [one.value for one in node.value]
    raise ValueError("takes a value or a list of them. Put quotes around a text with braces")
