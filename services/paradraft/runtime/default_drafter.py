"""The drafter of a model for which the user names none."""

from contextlib import suppress
from pathlib import Path

from paradraft.core.errors import UserError
from paradraft.core.files import read_json
from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.drafter.config import Origin
from paradraft.models import open_model
from paradraft.models.gguf.finding import is_gguf
from paradraft.models.hub import BUNDLED, BUNDLED_FOLDER


def default_drafter(name: str) -> str:
    """A copy of the default model is known by its weights, so a fine-tune is not taken for it."""
    if not (Path(name).exists() or is_gguf(name)):
        return BUNDLED if name == DEFAULT_MODEL else "lookup"
    config = read_json(BUNDLED_FOLDER / "config.json")
    made_for = Origin(
        fingerprint=config["paradraft_verifier_fingerprint"],
        layers_fingerprint=config["paradraft_verifier_layers_fingerprint"],
        norms_fingerprint=config["paradraft_verifier_norms_fingerprint"],
    )
    with suppress(UserError):  # whoever loads the model says what is wrong with it
        if made_for.is_of(open_model(name)):
            return BUNDLED
    return "lookup"
