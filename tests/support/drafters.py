"""A drafter whose guesses a test chooses."""

from collections import defaultdict

from paradraft.speculation.interface import Draft, DrafterSpec


class ScriptedDrafter:
    """`guess(tokens, request)` gets the sequence from its second token on, as a drafter sees it."""

    def __init__(self, guess, block_size=4, max_context=10_000):
        self.spec = DrafterSpec(1, (1, 3), block_size, max_context)
        self.contexts = defaultdict(list)
        self.released = []
        self._guess = guess

    def extend(self, contexts):
        for context in contexts:
            self.contexts[context.sequence_id].append(context)

    def draft(self, requests):
        self.extend([request.context for request in requests])
        return [self._draft_one(request) for request in requests]

    def release(self, sequence_id):
        self.released.append(sequence_id)

    def _draft_one(self, request):
        received = self.contexts[request.context.sequence_id]
        guess = self._guess([token for c in received for token in c.next_tokens], request)
        return guess if isinstance(guess, Draft) else Draft(guess, [0.9] * len(guess))
