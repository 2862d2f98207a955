"""A reply's counts of tokens, and its figures on speculation."""

from collections import Counter

from paradraft.gateway.bodies.schema import Json
from paradraft.gateway.completion import ChoiceDelta
from paradraft.gateway.job import Job


class Usage:
    def __init__(self, job: Job) -> None:
        self._prompts = job.prompts
        self._num_tokens = self._num_draft_tokens = self._longest_draft = 0
        self._drafts_by_accepted = Counter[int]()

    def count(self, piece: ChoiceDelta) -> None:
        self._num_tokens += len(piece.tokens)
        if piece.num_draft_tokens:
            self._num_draft_tokens += piece.num_draft_tokens
            self._longest_draft = max(self._longest_draft, piece.num_draft_tokens)
            self._drafts_by_accepted[len(piece.tokens) - 1] += 1

    def describe_tokens(self) -> Json:
        num_prompt_tokens = sum(len(prompt.request.prompt) for prompt in self._prompts)
        num_cached_tokens = sum(prompt.num_cached_tokens for prompt in self._prompts)
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": num_prompt_tokens + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }

    def describe_speculation(self) -> Json:
        """Under vLLM's names."""
        histogram = [self._drafts_by_accepted[n] for n in range(self._longest_draft + 1)]
        num_accepted = sum(length * count for length, count in enumerate(histogram))
        figures = {
            "mean_acceptance_length": 1 + num_accepted / max(1, sum(histogram)),
            "draft_acceptance_rate": num_accepted / max(1, self._num_draft_tokens),
            "acceptance_histogram": histogram,
            "num_spec_steps": sum(histogram),
            "num_draft_tokens": self._num_draft_tokens,
            "num_accepted_draft_tokens": num_accepted,
            "num_spec_tokens": self._longest_draft,
        }
        return {"speculative_decoding": figures}
