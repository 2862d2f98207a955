"""An OpenAI-compatible LLM server, made faster by parallel speculative decoding."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paradraft.core.errors import UserError
    from paradraft.runtime.llm import LLM
    from paradraft.runtime.outputs import CompletionOutput, RequestOutput
    from paradraft.text.params import SamplingParams
    from paradraft.text.structure import StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "UserError",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """On first use, so that importing the package loads no torch."""
        if name in __all__:
            for home in ("core.errors", "text.params", "runtime.outputs", "runtime.llm"):
                if found := getattr(import_module(f"paradraft.{home}"), name, None):
                    return found
        raise AttributeError(f"module 'paradraft' has no attribute {name!r}")
