"""The user's model: its files, and what they describe. Only weights and blocks load torch."""

from paradraft.models.gguf.finding import find_parts, is_gguf
from paradraft.models.huggingface import HuggingFaceModel
from paradraft.models.source import ModelSource


def open_model(name: str) -> ModelSource:
    """A folder, a hub id or a GGUF. Safetensors are downloaded only once they are read."""
    if not is_gguf(name):
        return HuggingFaceModel.find(name)
    from paradraft.models.gguf.model import GgufModel

    return GgufModel(name, find_parts(name))
