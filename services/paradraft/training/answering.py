"""Has the verifier answer the training prompts, and records its hidden states as it goes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from paradraft.generation import Request
from paradraft.training.answer_store import AnswerStore
from paradraft.training.questions import Question
from paradraft.training.shard import Answer
from paradraft.verifier.native.engine import Engine


class _StoreRecorder:
    def __init__(self, store: AnswerStore, questions: Sequence[Question]) -> None:
        self.tap_layers = store.tap_layers
        self._store = store
        self._prompt_lengths = {question.key: len(question.prompt) for question in questions}

    def record(self, sequence_id: int, tokens: Sequence[int], states: Tensor) -> None:
        answer = Answer(sequence_id, self._prompt_lengths[sequence_id], torch.tensor(tokens))
        self._store.add(answer, states.cpu())


def answer_questions(
    engine: Engine, questions: Sequence[Question], store: AnswerStore, max_tokens: int
) -> None:
    """Those that the store already holds are not generated again."""
    missing = [question for question in questions if question.key not in store.answers]
    engine.recorder = _StoreRecorder(store, missing)
    for key, prompt, sampling in missing:
        engine.add(key, Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling))
    try:
        run_to_completion(engine, "Answering")
    finally:
        engine.recorder = None
        store.flush()


def run_to_completion(engine: Engine, description: str) -> None:
    total, tokens_before = engine.num_unfinished, engine.stats.generation_tokens
    with tqdm(desc=description, total=total, unit="prompt", smoothing=0, disable=not total) as bar:
        while engine.num_unfinished:
            engine.step(lambda outputs: None)
            bar.set_postfix(tokens=engine.stats.generation_tokens - tokens_before, refresh=False)
            bar.update(total - engine.num_unfinished - bar.n)
