"""Finding a model's or a drafter's files, in a folder or on the Hugging Face hub."""

import logging
from functools import cache, partial
from pathlib import Path

from paradraft.core.errors import UserError
from paradraft.core.files import read_json

log = logging.getLogger(__name__)

BUNDLED = "bundled"
BUNDLED_FOLDER = Path(__file__).parents[1] / "drafter" / "bundled"
MASK_EMBEDDING_FILE = "mask_embedding.pt"  # a pickle, fetched only so that it can be refused


def find_drafter(source: str, *, weights: bool = False) -> Path:
    if source == BUNDLED:
        return BUNDLED_FOLDER
    return find_folder(source, ["config.json"], [MASK_EMBEDDING_FILE], weights=weights)


def weight_paths(folder: Path) -> list[Path]:
    index = read_json(folder / "model.safetensors.index.json", optional=True)
    names = set(index.get("weight_map", {}).values()) or {"model.safetensors"}
    return [folder / name for name in sorted(names)]


def find_folder(
    source: str, usual: list[str], optional: list[str], *, weights: bool = False
) -> Path:
    """Downloads those files if need be, and the weights only on request."""
    folder = Path(source)
    if not folder.is_dir():
        if folder.exists() or source.startswith(("/", ".", "~")):
            raise UserError(f"Cannot find {source!r}: there is no such folder.")
        folder = _download(source, usual, optional, weights)
    if not (folder / "config.json").is_file():
        raise UserError(f"{source!r} is not a model: it has no config.json.")
    return folder


def _download(source: str, usual: list[str], optional: list[str], weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders do without it

    hub_id, _, revision = source.partition("@")
    patterns = usual + optional + (["model*.safetensors", "model*.index.json"] if weights else [])
    fetch = partial(snapshot_download, hub_id, revision=revision or None, allow_patterns=patterns)
    folder: Path | None
    try:  # A cached model starts without the network.
        folder = Path(fetch(local_files_only=True))
        # Where the hub's client has kept the list of files, it has just checked against that.
        is_whole = (folder.parents[1] / "trees" / f"{folder.name}.json").exists()
    except (OSError, ValueError) as error:
        in_part = getattr(error, "snapshot_path", None)
        folder, is_whole = Path(in_part) if in_part else None, False
    if folder:
        needed = [folder / name for name in usual] + (weight_paths(folder) if weights else [])
        if all(path.exists() for path in needed):
            if not is_whole:
                _fetch_optional(hub_id, folder.name, tuple(optional))
            return folder
    try:
        return Path(fetch())
    except Exception as error:  # the hub client's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot find {source!r}: it is not a folder, and the hub answered: {reason}"
        ) from error


@cache
def _fetch_optional(hub_id: str, commit: str, names: tuple[str, ...]) -> None:
    """Another program may have filled the cache with only the files that it needed."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    for name in names:
        try:
            if not try_to_load_from_cache(hub_id, name, revision=commit):
                hf_hub_download(hub_id, name, revision=commit)
        except Exception as error:
            is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
            if is_unanswered or not isinstance(error, errors.EntryNotFoundError):
                log.warning(
                    "The cache may lack files of %s, such as %s, and the hub cannot be asked. "
                    "Stop tokens, sampling defaults or the chat template may be missing.",
                    *(hub_id, name),
                )
                return
