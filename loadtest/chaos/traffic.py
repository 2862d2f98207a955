"""A fixed set of requests, the users who repeat them, and the texts that they must get."""

from collections.abc import Sequence
from random import Random

from locust import between, task

from loadtest.figures import Check
from loadtest.prompts import CHAT, CODE, question
from loadtest.streaming_user import StreamingUser
from loadtest.streams import Answer, Client, Json

HANG_UP_SHARE = 0.15


def _requests() -> list[Json]:
    random = Random(0)
    return [
        {"messages": question([template], random), "max_tokens": 48}
        | ({"temperature": 0.8, "seed": index} if index % 2 else {"temperature": 0})
        for index, template in enumerate(CHAT + CODE)
    ]


REQUESTS = _requests()


class RepeatingUser(StreamingUser):
    wait_time = between(0.5, 1.5)

    @task
    def repeat(self) -> None:
        is_impatient = self.random.random() < HANG_UP_SHARE
        self.ask(self.random.choice(REQUESTS), self.random.randint(1, 8) if is_impatient else None)


def take_references(url: str) -> list[Answer]:
    """One at a time and without speculation."""
    client = Client(url)
    return [client.ask({**request, "speculation": False}) for request in REQUESTS]


def check_texts(answers: Sequence[Answer], references: Sequence[Answer]) -> Check:
    pairs = [(a, references[REQUESTS.index(a.request)]) for a in answers if not a.error]
    changed = [(answer, reference) for answer, reference in pairs if not _agree(answer, reference)]
    finding = f"{len(changed)} of {len(pairs)} texts differ from the undisturbed ones"
    for answer, reference in changed[:3]:
        finding += f"\n        expected {reference.num_tokens} tokens, {reference.text!r}"
        finding += f"\n        received {answer.num_tokens} tokens, {answer.text!r}"
    return Check(bool(pairs) and not changed, finding)


def _agree(answer: Answer, reference: Answer) -> bool:
    if answer.hung_up:
        return reference.text.startswith(answer.text)
    return (answer.text, answer.num_tokens) == (reference.text, reference.num_tokens)
