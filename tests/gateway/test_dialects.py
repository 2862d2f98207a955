"""A dialect is one class and a line in the table."""

import json
import sys

from support.processes import CHAT, Server, ask, running

WITH_ANOTHER_DIALECT = """
from paradraft.gateway.dialects import DIALECTS
from paradraft.gateway.dialects.base import Call, Event, Route
from paradraft.text.completion import join_deltas
from paradraft.text.conversation import ChatPrompt
from paradraft.text.job import Job
from paradraft.text.params import SamplingParams
from paradraft.text.schema import Schema

class Question(Schema):
    question: str
    live: bool = False

class Reply:
    whole = lambda _, deltas: {"answer": join_deltas(deltas).delta.content}
    opening = lambda _: [Event({}, "start")]
    events = lambda _, piece: [Event({"answer": piece.delta.content}, "text")]
    closing = lambda _, error: [Event({}, "end")]

class Terse:
    routes = {"/ask": Route(Question, "ask-")}
    queries = {}
    read_key = lambda _, headers: headers.get("x-key", "")
    describe_error = lambda _, error: {"oops": str(error)}

    def parse(self, path, body, api_key, model):
        asked = Question.parse(body)
        prompt = ChatPrompt(messages=[{"role": "user", "content": asked.question}])
        job = Job(prompt, SamplingParams(temperature=0, max_tokens=20), is_stream=asked.live)
        return Call(job, lambda *_: Reply())

DIALECTS.append(Terse())
from paradraft.cli.main import main
main()
"""


def test_a_new_dialect_gets_the_same_text_with_its_own_keys_events_and_errors(tiny_model):
    def post(key="k", **body):
        return server.http.post("/ask", json=body, headers={"x-key": key, "authorization": ""})

    flags = [tiny_model, "--port=0", "--no-ray", "--api-key=k"]
    with running("serve", *flags, program=[sys.executable, "-c", WITH_ANOTHER_DIALECT]) as process:
        server = Server(process)
        server.http.headers["authorization"] = "Bearer k"
        (choice,) = server.post(CHAT, messages=ask("Hi"), temperature=0, max_tokens=20)["choices"]
        assert post(question="Hi").json() == {"answer": choice["message"]["content"]}

        events = [one.split("\n") for one in post(question="Hi", live=True).text.split("\n\n")[:-1]]
        assert [events[0][0], events[1][0], events[-1][0]] == [
            "event: start",
            "event: text",
            "event: end",
        ]
        streamed = "".join(json.loads(data[6:]).get("answer", "") for _, data in events)
        assert streamed == choice["message"]["content"]

        for refusal, status in [
            (post("wrong", question="Hi"), 401),
            (post(question="a" * 600), 400),
        ]:
            assert (refusal.status_code, [*refusal.json()]) == (status, ["oops"])
