"""Four kinds of user. From the repository's root: `locust -f loadtest/locustfile.py`."""

from locust import task

from loadtest.prompts import CHAT, CODE, FOLLOW_UPS, question
from loadtest.streaming_user import StreamingUser


class ChatUser(StreamingUser):
    weight = 3

    @task
    def chat(self) -> None:
        self.ask({"messages": question(CHAT, self.random), "max_tokens": 128, "temperature": 0.7})


class CodeUser(StreamingUser):
    weight = 2

    @task
    def write_code(self) -> None:
        self.ask({"messages": question(CODE, self.random), "max_tokens": 192, "temperature": 0})


class MultiTurnUser(StreamingUser):
    weight = 2

    @task
    def converse(self) -> None:
        messages = question(CHAT, self.random)
        for follow_up in self.random.sample(FOLLOW_UPS, 2):
            answer = self.ask({"messages": messages, "max_tokens": 64, "temperature": 0.7})
            if answer.error:
                return
            messages = [
                *messages,
                {"role": "assistant", "content": answer.text},
                {"role": "user", "content": follow_up},
            ]
            self.wait()
        self.ask({"messages": messages, "max_tokens": 64, "temperature": 0.7})


class ImpatientUser(StreamingUser):
    weight = 2

    @task
    def hang_up(self) -> None:
        request = {"messages": question(CHAT, self.random), "max_tokens": 256, "temperature": 0.7}
        self.ask(request, hang_up_after=self.random.randint(1, 12))


USERS = [ChatUser, CodeUser, MultiTurnUser, ImpatientUser]
