"""From what the user calls a GGUF to its files, in a folder or on the hub."""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath

from paradraft.core.errors import UserError
from paradraft.models.hub import asking_hub, cached_snapshot

log = logging.getLogger(__name__)

USUAL_TAGS = ("Q4_K_M", "Q8_0")  # as llama.cpp chooses
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|mtp-|imatrix\.gguf$", re.IGNORECASE)
_DRAFTER = re.compile(r"dflash|dspark|eagle3|drafter", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    """Any file is taken for one, since Ollama's have no suffix."""
    path = Path(name)
    if path.is_dir():
        return not any(path.glob("model*.safetensors*")) and bool(_list_files(path))
    return path.exists() or ":" in name or "gguf" in path.name.lower()


def find_parts(name: str, *, of_drafter: bool = False) -> list[Path]:
    """A file, or else a folder or a hub id, which may end in a tag such as :Q4_K_M."""
    if Path(name).is_file():
        return _name_parts(Path(name))
    place, _, tag = (name, "", "") if Path(name).is_dir() else name.partition(":")
    if Path(place).is_dir():
        return _name_parts(Path(place, _choose(place, _list_files(Path(place)), tag, of_drafter)))
    if place.startswith(("/", ".", "~")) or place.lower().endswith(".gguf"):
        raise UserError(f"Cannot find {name!r}: there is no such file or folder.")
    tag, _, revision = tag.partition("@")
    return _download(f"{place}@{revision}" if revision else place, tag, of_drafter)


def _download(source: str, tag: str, of_drafter: bool) -> list[Path]:
    """With no tag, a cached file will do only if the hub could offer no likelier one."""
    folder, cached = cached_snapshot(source), []
    with suppress(UserError):
        first = _choose(source, _list_files(folder), tag, of_drafter)
        if all(path.exists() for path in _name_parts(folder / first)):
            cached = _name_parts(folder / first)
            is_of_kind = bool(_DRAFTER.search(PurePath(first).name)) == of_drafter
            if first == tag or (is_of_kind and _matching([first], tag or USUAL_TAGS[0])):
                return cached
    from huggingface_hub import model_info, snapshot_download

    hub_id, _, revision = source.partition("@")
    try:
        with asking_hub(source):
            files = model_info(hub_id, revision=revision or "main").siblings or []
    except UserError:
        if cached:
            return cached
        raise
    first = _choose(source, _first_parts(file.rfilename for file in files), tag, of_drafter)
    if not (folder / first).exists():
        log.info("Downloading %s of %s.", first, source)
    with asking_hub(source):
        names = [str(part) for part in _name_parts(Path(first))]
        folder = Path(snapshot_download(hub_id, revision=revision or None, allow_patterns=names))
    return _name_parts(folder / first)


def _choose(place: str, files: list[str], tag: str, of_drafter: bool) -> str:
    """A repository may hold a model's drafters and image encoder beside it."""
    if tag in files:
        return tag
    files = [name for name in files if not _NO_MODEL.search(PurePath(name).name)] or files
    files = [n for n in files if bool(_DRAFTER.search(PurePath(n).name)) == of_drafter] or files
    if not files:
        raise UserError(f"{place} has no GGUF file.")
    choices = [_matching(files, one) for one in ([tag] if tag else USUAL_TAGS)]
    found = next(filter(None, choices), [] if tag else files)
    if not found:
        raise UserError(f"No file of {place} is {tag}. It has {', '.join(files)}.")
    if len(found) > 1:
        raise UserError(f"Choose one of {', '.join(found)}, as in {place}:{found[0]}.")
    return found[0]


def _matching(files: list[str], tag: str) -> list[str]:
    """Q4_K is not Q4_K_M, and F16 is not BF16."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    return [*filter(word.search, files)]


def _list_files(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return _first_parts(str(path.relative_to(folder)) for path in paths)


def _first_parts(names: Iterable[str]) -> list[str]:
    return sorted({_PART.sub(r"-00001-of-\2", n) for n in names if n.lower().endswith(".gguf")})


def _name_parts(any_part: Path) -> list[Path]:
    if not (found := _PART.search(any_part.name)):
        return [any_part]
    names = (_PART.sub(rf"-{n + 1:05}-of-\2", any_part.name) for n in range(int(found[2]) or 1))
    return [any_part.with_name(name) for name in names]
