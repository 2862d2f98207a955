"""What training asks of the verifier, and how the native engine gives it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.core.generation import Request
from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.inference.timing import time_step
from paradraft.kernels.cpu.backend import CBackend
from paradraft.kernels.hardware import open_backend
from paradraft.models.source import ModelSource
from paradraft.speculation.recording import Ended
from paradraft.speculation.states import STATE_DTYPE
from paradraft.training.data.answer_store import AnswerStore
from paradraft.training.data.questions import Prompt, Question
from paradraft.training.data.shard import Answer
from paradraft.training.evaluation import LoggedDrafter, Rollouts, roll_out, run_to_completion
from paradraft.verifier.native.engine import NativeEngine
from paradraft.verifier.native.loading import load_engine

SEQUENCES_ON_A_CPU = 24  # enough to fill the cores. More would outgrow the cache, and be recomputed


class Verifier(Protocol):
    max_model_len: int
    stays_loaded: bool  # while the drafter trains, so that states need not all be stored

    def time_token(self) -> float | None:
        """Seconds, in a full batch, if it can tell before any answering."""

    def answer(self, questions: Sequence[Question], store: AnswerStore, max_tokens: int) -> None:
        """Adds the answers, with their states."""

    def compute_states(self, answers: Sequence[Answer], layers: Sequence[int]) -> Iterator[Tensor]:
        """[tokens - 1, taps, hidden_size] for each in turn. It comes after all answering."""

    def make_way(self) -> None:
        """For the training."""

    def evaluate(
        self,
        drafter: str,
        prompts: Sequence[Prompt],
        max_tokens: int,
        temperatures: Sequence[float],
    ) -> list[Rollouts]: ...


class NativeVerifier:
    stays_loaded = True

    def __init__(
        self,
        model: ModelSource,
        hardware: Hardware,
        quantization: str | None = None,
        *,
        quantize: bool = False,
    ) -> None:
        """To `quantize` changes the answers and their states, and never the evaluation."""
        self._model, self._hardware, self._quantization = model, hardware, quantization
        self._engine = self._load(quantize=quantize)
        self.max_model_len = self._engine.max_model_len

    def time_token(self) -> float | None:
        model = self._engine.model
        num_rows = min(self._engine.scheduler.max_sequences, self.max_model_len)
        return time_step(model, num_rows) / num_rows

    def answer(self, questions: Sequence[Question], store: AnswerStore, max_tokens: int) -> None:
        engine = self._engine
        engine.driver.recorder = _StoreRecorder(store)
        for key, prompt, sampling in questions:
            engine.add(key, Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling))
        run_to_completion(engine, "Answering")
        engine.driver.recorder = None

    def compute_states(self, answers: Sequence[Answer], layers: Sequence[int]) -> Iterator[Tensor]:
        """Writes over the KV cache, so the engine is of no further use."""
        model = self._engine.model
        for answer in answers:
            with model.backend.working():
                _, states = model.read_alone(answer.tokens[:-1].tolist(), layers)
            yield states.to("cpu", STATE_DTYPE)

    def make_way(self) -> None:
        pass

    def evaluate(
        self,
        drafter: str,
        prompts: Sequence[Prompt],
        max_tokens: int,
        temperatures: Sequence[float],
    ) -> list[Rollouts]:
        del self._engine  # or the model would be held twice
        engine = self._load()
        logged = LoggedDrafter(drafter, self._model, engine.model.backend)
        engine.driver.install(logged, use_lookup=False, fixed_length=logged.spec.block_size)
        return [roll_out(engine, logged, prompts, max_tokens, one) for one in temperatures]

    def _load(self, *, quantize: bool = False) -> NativeEngine:
        backend = open_backend(self._hardware)
        if quantize and not isinstance(backend, CBackend):
            raise UserError("--quantize-answers needs the C kernels, on --device cpu.")
        on_cpu = self._hardware.device == "cpu"
        settings = EngineSettings(max_num_seqs=SEQUENCES_ON_A_CPU) if on_cpu else EngineSettings()
        backend = backend.quantized() if quantize else backend
        return load_engine(self._model, settings, backend, self._quantization)


class _StoreRecorder:
    def __init__(self, store: AnswerStore) -> None:
        self._store = store

    def layers_beside(self, drafter_layers: tuple[int, ...]) -> tuple[int, ...]:
        return self._store.tap_layers

    def record(self, ended: Ended) -> None:
        answer = Answer(ended.sequence_id, ended.num_prompt_tokens, torch.tensor(ended.tokens))
        self._store.add(answer, ended.read_states(0, len(ended.tokens) - 1).copy().cpu())
