"""What vLLM loads in each of its processes, to learn of the speculative method `paradraft`."""

from dataclasses import asdict
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    SpeculatorConfig,
    register_speculative_method,
)

from paradraft.core.errors import UserError
from paradraft.core.generation import MAX_DRAFT_TOKENS
from paradraft.models import open_model
from paradraft.verifier.vllm.options import METHOD, PluginOptions
from paradraft.verifier.vllm.releases import check_release


def register() -> None:
    register_speculative_method(METHOD, ParadraftConfig)


class _Uncompiled(dict[str, Any]):
    """Keeps addresses, which differ at every start, out of the key of vLLM's compilation cache."""

    def compile_factors(self) -> dict[str, Any]:
        return {}


class ParadraftConfig(SpeculatorConfig):
    speculator_class = "paradraft.verifier.vllm.speculator.ParadraftSpeculator"
    supported_options = frozenset({"speculator_options"})
    uses_target_hidden_states = True

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return METHOD

    @classmethod
    def configure(cls, spec: Any) -> None:
        from paradraft.verifier.vllm.handshake import learn_taps  # only users pay for gRPC

        check_release()
        super().configure(spec)
        _check(spec)
        options, model = PluginOptions.parse(spec.speculator_options), spec.target_model_config
        source = f"{model.model}@{model.revision}" if model.revision else model.model
        if options.lacks_taps:
            options, _ = learn_taps(options, open_model(source))
        spec.speculator_options = _Uncompiled(asdict(options))
        spec.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids = options.tap_layers

    @property
    def uses_aux_hidden_states(self) -> bool:
        return bool(self.spec_config.speculator_options["tap_layers"])

    def hash_factors(self) -> list[Any]:
        return list(self.spec_config.speculator_options["tap_layers"])


def _check(spec: Any) -> None:
    parallel = spec.target_parallel_config
    if parallel.data_parallel_size > 1 or parallel.pipeline_parallel_size > 1:
        raise UserError("Paradraft drafts for tensor parallelism only, not data or pipeline.")
    if (spec.draft_sample_method, spec.rejection_sample_method) != ("greedy", "standard"):
        raise UserError("Paradraft takes no draft_sample_method or rejection_sample_method.")
    if not 1 <= (spec.num_speculative_tokens or 0) <= MAX_DRAFT_TOKENS:
        raise UserError(f"num_speculative_tokens must lie between 1 and {MAX_DRAFT_TOKENS}.")
