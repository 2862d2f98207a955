"""Finding a model's files, in a folder or on the Hugging Face hub."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from paradraft.errors import UserError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_USUAL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES = [
    *_USUAL_FILES,
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def find_model(source: str, *, weights: bool = False) -> Path:
    """The folder of `source`, downloaded if need be. Weights are fetched only on request."""
    folder = Path(source)
    if not folder.is_dir():
        if folder.exists() or source.startswith(("/", ".", "~")):
            raise UserError(f"Cannot find {source!r}: there is no such folder.")
        folder = _download(source, weights)
    if not (folder / "config.json").is_file():
        raise UserError(f"{source!r} is not a model: it has no config.json.")
    return folder


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content


def weight_paths(folder: Path) -> list[Path]:
    index = read_json(folder / "model.safetensors.index.json", optional=True)
    names = set(index.get("weight_map", {}).values()) or {"model.safetensors"}
    return [folder / name for name in sorted(names)]


def _download(hub_id: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders do without it

    patterns = _SMALL_FILES + (["model*.safetensors", "model*.index.json"] if weights else [])
    with suppress(OSError, ValueError):  # A cached model starts without the network.
        folder = Path(snapshot_download(hub_id, allow_patterns=patterns, local_files_only=True))
        needed = [folder / name for name in _USUAL_FILES]
        if all(path.exists() for path in needed + (weight_paths(folder) if weights else [])):
            return folder
    try:
        return Path(snapshot_download(hub_id, allow_patterns=patterns))
    except Exception as error:  # the hub client's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot find {hub_id!r}: it is not a folder, and the hub answered: {reason}"
        ) from error
