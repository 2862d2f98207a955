"""The prompts that come with the package."""

import tomllib
from importlib.resources import files

from paradraft.text.prompt_files import Chat


def list_general_prompts() -> list[Chat]:
    listed = files(__package__).joinpath("general_prompts.toml").read_text("utf-8")
    return [Chat([{"role": "user", "content": text}]) for text in tomllib.loads(listed)["prompts"]]
