"""The drafter of a model for which the user names none."""

from contextlib import suppress
from pathlib import Path

from paradraft.core.errors import UserError
from paradraft.core.files import read_json
from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.models import open_model
from paradraft.models.hub import BUNDLED, BUNDLED_FOLDER


def default_drafter(model: str) -> str:
    """A copy of the default model is known by its weights, so a fine-tune is not taken for it."""
    if not Path(model).exists():
        return BUNDLED if model == DEFAULT_MODEL else "lookup"
    config = read_json(BUNDLED_FOLDER / "config.json")
    made_for = [config[f"paradraft_verifier_{part}fingerprint"] for part in ("", "layers_")]
    with suppress(UserError):  # whoever loads the model says what is wrong with it
        if [*open_model(model).fingerprint] == made_for:
            return BUNDLED
    return "lookup"
