"""A fixed set of requests, the users who repeat them, and the texts that they must get."""

from collections.abc import Sequence
from random import Random

from locust import between, task

from loadtest.dialects import MESSAGES, RESPONSES, Json
from loadtest.figures import Check
from loadtest.prompts import CHAT, CODE, PLACES, question
from loadtest.streaming_user import StreamingUser
from loadtest.streams import Answer, Client

HANG_UP_SHARE = 0.15

COUNTED = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20"
PLACE = {"type": "object", "properties": {"city": {"enum": PLACES}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Tells the weather in a city."}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Osaka"}}\n</tool_call>\n'


def _ask(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 48, "temperature": 0}


def _requests() -> list[Json]:
    """Between them they have every dialect, and drafts of every source."""
    random, weather = Random(0), "What is the weather in Osaka?"
    usual = [
        {"messages": question([template], random), "max_tokens": 48}
        | ({"temperature": 0.8, "seed": index} if index % 2 else {"temperature": 0})
        for index, template in enumerate(CHAT + CODE)
    ]
    function = {"type": "function", "function": TOOL | {"parameters": PLACE}}
    of_responses = {"path": RESPONSES, "max_output_tokens": 48, "temperature": 0, "store": False}
    return [
        *usual,
        usual[0] | {"user": "one who repeats"},
        usual[1] | {"n": 3, "priority": -1},
        usual[2] | {"path": MESSAGES},
        _ask("Count from 1 to 20, with commas.") | {"prediction": COUNTED},
        _ask(weather) | {"tools": [function], "tool_choice": "required"},
        _ask(weather)
        | {  # the model is too small to choose a call, unless it only has to go on making them
            "messages": [*_ask("Go on.")["messages"], {"role": "assistant", "content": CALL * 3}],
            "tools": [function],
            "continue_final_message": True,
        },
        _ask(weather)
        | {
            "path": MESSAGES,
            "tools": [TOOL | {"input_schema": PLACE}],
            "tool_choice": {"type": "any"},
        },
        of_responses | {"input": usual[4]["messages"]},
        of_responses
        | {
            "input": weather,
            "text": {"format": {"type": "json_schema", "name": "place", "schema": PLACE}},
        },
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


def rehearse(url: str, num_replicas: int) -> list[Answer]:
    """Those that need other sources than the drafter, until a replica has seen each twice."""
    client = Client(url)
    return [
        client.ask(one) for one in REQUESTS[len(CHAT + CODE) :] for _ in range(num_replicas + 1)
    ]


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
