"""What other engines need of a drafter: which they run, from which config, and with which flags.

From the sources of vLLM 0.35, SGLang 1.0.1 and llama.cpp f5e6915. They load several drafters that
they then compute wrongly, so such a difference counts as an obstacle too.
"""

import json
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from paradraft.drafter.checkpoint import GGUF_FILE
from paradraft.drafter.config import DrafterConfig
from paradraft.drafter.formats import describe_config, flat
from paradraft.drafter.formats.keys import Config
from paradraft.models.spec import Dimensions


@dataclass(frozen=True)
class Engine(ABC):
    name: ClassVar[str]

    config: DrafterConfig
    verifier: Dimensions
    has_own_embedding: bool  # with other values than the verifier's
    has_own_head: bool

    @property
    def refusal(self) -> str | None:
        if found := [what for what, is_there in self._obstacles().items() if is_there]:
            return f"{self.name} cannot run a drafter with {', or with '.join(found)}."
        return None

    @abstractmethod
    def describe(self, dtype: str) -> Config:
        """The content of config.json."""

    @abstractmethod
    def usage(self, folder: Path) -> str: ...

    @abstractmethod
    def _obstacles(self) -> dict[str, bool]: ...

    @property
    def _is_reduced(self) -> bool:
        return self.config.draft_vocab_size < self.config.decoder.vocab_size

    @property
    def _mixes_causality(self) -> bool:
        return len({layer.causal for layer in self.config.decoder.attentions}) > 1

    @property
    def _taps_last_layer(self) -> bool:
        return self.config.tap_layers[-1] == self.verifier.num_layers

    def _beyond_classic_eagle(self) -> dict[str, bool]:
        decoder = self.config.decoder
        return {
            "P-EAGLE's mask rows": self.config.algorithm == "peagle",
            "several EAGLE layers": self.config.algorithm == "eagle3" and decoder.num_layers > 1,
            "Qwen3's query and key norms in an EAGLE layer": decoder.has_qk_norms,
            "biases": bool(decoder.biased_projections),
        }

    def _beyond_usual_blocks(self) -> dict[str, bool]:
        config = self.config
        return {
            "DFlash in the anchor-first layout": (
                config.algorithm == "dflash" and config.sample_from_anchor
            ),
            "no Markov head in a DSpark": config.algorithm == "dspark" and not config.markov_rank,
            "another width than the model's": config.state_width != config.decoder.hidden_size,
            "a tap after the last layer": self._taps_last_layer,
        }


class Vllm(Engine):
    name = "vLLM"

    def describe(self, dtype: str) -> Config:
        # It gives all the layers of a Speculators DFlash the same mask.
        is_misread = self.config.algorithm == "dflash" and self._mixes_causality
        return (flat.describe if is_misread else describe_config)(self.config, dtype)

    def usage(self, folder: Path) -> str:
        releases = " up to 0.33" if self.config.algorithm == "peagle" else ""
        settings = json.dumps(vllm_settings(self.config, folder))
        return f"For vLLM{releases}: {shlex.join(['--speculative-config', settings])}"

    def _obstacles(self) -> dict[str, bool]:
        config = self.config
        return {
            "fc_norm in a P-EAGLE": config.algorithm == "peagle" and config.fc_norm,
            "no Markov head in a DSpark": config.algorithm == "dspark" and not config.markov_rank,
            "a scaled embedding": config.scales.input_embedding_scale != 1 and not config.dflash2,
        }


def vllm_settings(config: DrafterConfig, folder: Path) -> Config:
    """For its --speculative-config."""
    return {
        "model": str(folder.resolve()),
        "method": "eagle3" if config.is_eagle else config.algorithm,
        "num_speculative_tokens": config.num_drafts,
        **({"parallel_drafting": True} if config.algorithm == "peagle" else {}),
    }


class Sglang(Engine):
    name = "SGLang"

    def describe(self, dtype: str) -> Config:
        is_told = self.has_own_head and not self.config.is_eagle
        return flat.describe(self.config, dtype) | ({"has_own_lm_head": True} if is_told else {})

    def usage(self, folder: Path) -> str:
        config = self.config
        options: dict[str, object] = {
            "algorithm": config.algorithm.upper(),
            "draft-model-path": folder.resolve(),
            "num-draft-tokens": config.num_drafts + 1,  # it counts the anchor
        }
        if config.is_eagle:
            options |= {"num-steps": config.num_drafts, "eagle-topk": 1}
            if window := config.decoder.attentions[0].window:
                options["draft-window-size"] = window
        flags = (f"--speculative-{name}={value}" for name, value in options.items())
        is_short = config.layers["max_position_embeddings"] < self.verifier.max_positions
        setting = ", with SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1" if is_short else ""
        return f"For SGLang{setting}: {shlex.join(flags)}"

    def _obstacles(self) -> dict[str, bool]:
        config = self.config
        is_as_wide = config.state_width == config.decoder.hidden_size
        shared = {"an embedding of its own": self.has_own_embedding and is_as_wide}
        if config.is_eagle:
            return {
                **self._beyond_classic_eagle(),
                "norm_before_residual": config.norm_before_residual,
                "a single tap": config.feature_width == config.decoder.hidden_size,  # it skips fc
                "a tap after the last layer": self._taps_last_layer,
                **shared,
            }
        return {
            **self._beyond_usual_blocks(),
            "a reduced vocabulary in DFlash or DSpark": self._is_reduced,
            "an output head of its own in a DSpark": (
                config.algorithm == "dspark" and self.has_own_head
            ),
            "DSpark's heads, for a model that scales its embedding": (
                config.algorithm == "dspark" and self.verifier.embedding_scale != 1
            ),
            "a tap on the embedding": config.tap_layers[0] == 0,
            "a scaled embedding": config.scales.input_embedding_scale != 1,
            **shared,
        }


class LlamaCpp(Engine):
    name = "llama.cpp"

    def describe(self, dtype: str) -> Config:
        described = flat.describe(self.config, dtype)
        if self.config.algorithm == "dflash" and self._is_reduced:
            # Only its DSpark converter knows d2t. The tensors then tell it the algorithm.
            described["architectures"] = [flat.ARCHITECTURES["dspark"]]
        return described

    def usage(self, folder: Path, *, is_converted: bool = False) -> str:
        config, file = self.config, str(folder.resolve() / GGUF_FILE)
        convert = ["convert_hf_to_gguf.py", str(folder.resolve()), "--outfile", file]
        flags = ["--model-draft", file, "--spec-type", f"draft-{config.kind}"]
        flags += ["--spec-draft-n-max", str(config.num_drafts)]
        loses_window = config.is_eagle and config.decoder.attentions[0].window
        first = f"{shlex.join(convert)} --target-model-dir MODEL_FOLDER\n  and then "
        return (
            f"For llama.cpp{', which ignores its window' if loses_window else ''}: "
            f"{'' if is_converted else first}{shlex.join(flags)}"
        )

    def _obstacles(self) -> dict[str, bool]:
        config = self.config
        if config.is_eagle:
            return {
                **self._beyond_classic_eagle(),
                f"{len(config.tap_layers)} taps instead of 3": len(config.tap_layers) != 3,
                "fc_norm": config.fc_norm,
                "norm_output": config.norm_output,
            }
        has_markov = config.markov_rank > 0
        top_k = config.dflash2.selector_top_k if config.dflash2 else 0
        return {
            **self._beyond_usual_blocks(),
            "both causal and bidirectional layers": self._mixes_causality,
            "biases": bool(config.decoder.biased_projections),
            "Llama 3's RoPE scaling": config.rope.scaling == "llama3",
            "too large a selector_top_k for its width": top_k * (top_k + 1) > config.state_width,
            "a confidence head that does not read the Markov state": (
                has_markov and config.enable_confidence_head != config.confidence_head_with_markov
            ),
            "a full output head of its own in a DSpark": (
                has_markov and self.has_own_head and not self._is_reduced
            ),
        }


# By the value of --engine
ENGINES: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": Sglang, "llama.cpp": LlamaCpp}
