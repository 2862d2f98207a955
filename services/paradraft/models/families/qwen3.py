"""Qwen3: Qwen2's windows, and a norm on each query and key."""

from dataclasses import replace

from paradraft.core.files import Json
from paradraft.models.families import qwen2
from paradraft.models.spec import ModelSpec


def describe(config: Json) -> ModelSpec:
    return replace(qwen2.describe_with_windows(config), has_qk_norms=True)
