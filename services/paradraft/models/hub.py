"""Finding a model's or a drafter's files, in a folder or on the Hugging Face hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from paradraft.core.deployment import MTP, SELF, WITHOUT_NETWORK
from paradraft.core.errors import UserError
from paradraft.core.files import read_json

log = logging.getLogger(__name__)

BUNDLED = "bundled"
NAMED_DRAFTERS = (BUNDLED, SELF, MTP, *WITHOUT_NETWORK)  # even if a folder has such a name
BUNDLED_FOLDER = Path(__file__).parents[1] / "drafter" / "bundled"
MASK_EMBEDDING_FILE = "mask_embedding.pt"  # fetched only so that it can be refused
PICKLED_FILE = "pytorch_model.bin"


def find_drafter(source: str, *, weights: bool = False) -> Path:
    if source == BUNDLED:
        return BUNDLED_FOLDER
    folder = find_folder(source, ["config.json"], [MASK_EMBEDDING_FILE])
    if not weights or (folder / PICKLED_FILE).is_file():
        return folder
    folder = find_folder(source, ["config.json"], [MASK_EMBEDDING_FILE], weights=True)
    if _has_safetensors(folder):  # so a repository with both kinds is not fetched twice
        return folder
    return find_folder(source, ["config.json", PICKLED_FILE], [MASK_EMBEDDING_FILE])


def _has_safetensors(folder: Path) -> bool:
    return all(path.is_file() for path in weight_paths(folder))


def weight_paths(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    files = read_json(index, optional=True).get("weight_map", {})
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise UserError(f"The weight_map of {index} must give a file's name for each tensor.")
    return [folder / name for name in sorted({*files.values()} or {"model.safetensors"})]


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


def cached_snapshot(source: str) -> Path:
    """The folder, which need not exist, of a hub id that may end in @REVISION."""
    from huggingface_hub import constants

    hub_id, _, revision = source.partition("@")
    repo = Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")
    ref = repo / "refs" / (revision or "main")
    return repo / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision or "main")


def is_downloaded(hub_id: str) -> bool:
    folder = cached_snapshot(hub_id)
    return (folder / "tokenizer.json").is_file() and _has_safetensors(folder)


@contextmanager
def asking_hub(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot find {source!r}: it is not a folder, and the hub answered: {reason}"
        ) from error


def _download(source: str, usual: list[str], optional: list[str], weights: bool) -> Path:
    """A cached model starts without the network, and without the hub's client, a slow import."""
    hub_id, _, revision = source.partition("@")
    folder = cached_snapshot(source)
    needed = [folder / name for name in usual] + (weight_paths(folder) if weights else [])
    if all(path.exists() for path in needed):
        # Newer clients keep the list of the repository's files.
        tree = folder.parents[1] / "trees" / f"{folder.name}.json"
        listed = read_json(tree, optional=True).get("files")
        if absent := [
            n for n in optional if n in (listed or optional) and not (folder / n).exists()
        ]:
            _fetch_optional(hub_id, folder.name, tuple(absent))
        return folder
    from huggingface_hub import snapshot_download

    patterns = usual + optional + (["model*.safetensors", "model*.index.json"] if weights else [])
    log.info("Downloading %s%s.", "the weights of " * weights, source)
    with asking_hub(source):
        return Path(snapshot_download(hub_id, revision=revision or None, allow_patterns=patterns))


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
