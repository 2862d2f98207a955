"""vLLM as the verifier in training. It runs only while it is needed, since it fills its GPUs."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from tqdm import tqdm

from paradraft.core.generation import PATIENT_TIMEOUT_MS, Request
from paradraft.core.settings.engine import Hardware, VllmSettings
from paradraft.drafter.worker import serving
from paradraft.kernels.hardware import open_backend
from paradraft.models.source import ModelSource
from paradraft.rpc.security import ensure_token
from paradraft.speculation.states import STATE_DTYPE
from paradraft.training.data.answer_store import AnswerStore
from paradraft.training.data.questions import Prompt, Question
from paradraft.training.data.shard import Answer
from paradraft.training.evaluation import LoggedDrafter, Rollouts, roll_out, run_to_completion
from paradraft.verifier.vllm.loading import load_engine
from paradraft.verifier.vllm.options import STATE_CACHE_BYTES, PluginOptions
from paradraft.verifier.vllm.releases import check_release

if TYPE_CHECKING:
    from paradraft.verifier.vllm.engine import VllmEngine

QUESTIONS_AT_ONCE = 1024  # a killed run loses no more


class VllmVerifier:
    stays_loaded = False

    def __init__(
        self, model: ModelSource, settings: VllmSettings, hardware: Hardware, longest: int
    ) -> None:
        """`longest` is the most tokens that a prompt and its answer may have."""
        check_release()
        self._model, self._hardware = model, hardware
        self._outline = model.dimensions
        self.max_model_len = min(longest, self._outline.max_positions)
        self._settings = replace(settings, max_model_len=self.max_model_len)
        self._engine: VllmEngine | None = None
        self._ids = itertools.count()

    def time_token(self) -> None:
        return None

    def answer(self, questions: Sequence[Question], store: AnswerStore, max_tokens: int) -> None:
        with tqdm(desc="Answering", total=len(questions), unit="prompt", smoothing=0) as bar:
            for start in range(0, len(questions), QUESTIONS_AT_ONCE):
                some = questions[start : start + QUESTIONS_AT_ONCE]
                requests = [
                    Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling)
                    for _, prompt, sampling in some
                ]
                answers = [
                    Answer(key, len(prompt), torch.tensor([*prompt, *new]))
                    for (key, prompt, _), new in zip(
                        some, self._run(requests, store.tap_layers), strict=True
                    )
                ]
                for answer, states in zip(
                    answers, self.compute_states(answers, store.tap_layers), strict=True
                ):
                    store.add(answer, states)
                    bar.update()

    def compute_states(self, answers: Sequence[Answer], layers: Sequence[int]) -> Iterator[Tensor]:
        """Runs the answers as prompts, as many at a time as the plugin's cache of states holds."""
        count = self._cache_bytes(layers) // self._bytes_per_answer(layers)
        for start in range(0, len(answers), count):
            texts = [answer.tokens[:-1].tolist() for answer in answers[start : start + count]]
            salts = (str(next(self._ids)) for _ in texts)  # a prefix hit would skip states
            self._run(
                [Request(prompt=text, max_tokens=1, cache_salt=next(salts)) for text in texts],
                layers,
            )
            assert self._engine is not None
            assert self._engine.plugin is not None
            for text in texts:
                yield self._engine.plugin.states(text, len(layers), self._outline.hidden_size)

    def make_way(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None

    def evaluate(
        self,
        drafter: str,
        prompts: Sequence[Prompt],
        max_tokens: int,
        temperatures: Sequence[float],
    ) -> list[Rollouts]:
        logged = LoggedDrafter(drafter, self._model, open_backend(self._hardware))
        torch.cuda.empty_cache()
        ensure_token()
        with serving(logged, "127.0.0.1", 0) as address:
            plugin = PluginOptions(
                drafter_address=address, lookup=False, draft_timeout_ms=PATIENT_TIMEOUT_MS
            )
            length = logged.spec.block_size
            with closing(load_engine(self._model, self._settings, plugin, length)) as engine:
                return [roll_out(engine, logged, prompts, max_tokens, one) for one in temperatures]

    def _run(self, requests: Sequence[Request], layers: Sequence[int]) -> list[list[int]]:
        if self._engine is None:
            plugin = PluginOptions(
                lookup=False,
                tap_layers=list(layers),
                shares_states=True,
                state_cache_bytes=self._cache_bytes(layers),
            )
            self._engine = load_engine(self._model, self._settings, plugin, None)
        numbered = {next(self._ids): request for request in requests}
        for number, request in numbered.items():
            self._engine.add(number, request)
        generated = run_to_completion(self._engine, description=None)
        return [generated[number] for number in numbered]

    def _bytes_per_answer(self, layers: Sequence[int]) -> int:
        """Twice over, since a prompt that is preempted runs again."""
        row_bytes = len(layers) * self._outline.hidden_size * STATE_DTYPE.itemsize
        return 2 * self.max_model_len * row_bytes

    def _cache_bytes(self, layers: Sequence[int]) -> int:
        return max(STATE_CACHE_BYTES, self._bytes_per_answer(layers))
