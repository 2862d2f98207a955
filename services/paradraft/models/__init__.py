"""The user's model: its files, and what they describe. Only `weights.py` loads torch."""

from paradraft.models.huggingface import HuggingFaceModel
from paradraft.models.source import ModelSource


def open_model(name: str) -> ModelSource:
    """A folder or a hub id. Its weights are downloaded only once they are read."""
    return HuggingFaceModel.find(name)
