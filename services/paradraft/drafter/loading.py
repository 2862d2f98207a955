"""From --drafter to a drafter in this process."""

from paradraft.drafter.language_model.drafter import ModelDrafter
from paradraft.drafter.local import LocalDrafter
from paradraft.kernels.backend import Backend
from paradraft.models.draft_models import is_draft_model
from paradraft.models.source import ModelSource

LoadedDrafter = LocalDrafter | ModelDrafter


def load_drafter(source: str, model: ModelSource, backend: Backend) -> LoadedDrafter:
    return (ModelDrafter if is_draft_model(source) else LocalDrafter)(source, model, backend)
