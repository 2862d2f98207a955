"""The user's model: its files, and what they describe. Only what holds weights loads torch."""

from pathlib import Path

from paradraft.models.gguf.finding import find_parts, is_gguf
from paradraft.models.huggingface import HuggingFaceModel
from paradraft.models.lora import Adapter
from paradraft.models.source import ModelSource


def open_model(name: str, lora: str | None = None) -> ModelSource:
    """A folder, a hub id or a GGUF. Safetensors are downloaded only once they are read."""
    model: ModelSource
    if is_gguf(name):
        from paradraft.models.gguf.model import GgufModel

        model = GgufModel(name, find_parts(name))
    else:
        model = HuggingFaceModel.find(name)
    if lora:
        model.adapter = Adapter(Path(lora), model)
    return model
