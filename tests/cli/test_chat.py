"""`paradraft chat`, on a real terminal and in a pipe."""

import os
import pty
import re
import signal
import subprocess

from support.processes import CHAT, PARADRAFT, ask, run_cli

GREEN = re.compile(r"\x1b\[32m(.*?)\x1b\[0m", re.DOTALL)


def test_a_conversation_is_coloured_remembered_and_can_be_interrupted(server):
    def read_until(pattern):
        text = b""
        while not re.search(pattern, text):
            text += os.read(terminal, 4096)
        return text.decode().replace("\r", "")

    def say(line):
        os.write(terminal, f"{line}\n".encode())
        return read_until(rb"\]\x1b\[0m\s+.*> $").partition("\n")[2]

    terminal, other_end = pty.openpty()
    command = [
        *PARADRAFT,
        "chat",
        "--temperature=0",
        "--max-tokens=100",
        "--num-speculative-tokens=4",
    ]
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], other_end)
    with subprocess.Popen(
        command, env=os.environ | {"NO_COLOR": "", "TERM": "dumb"}, **ends
    ) as chat:
        os.close(other_end)
        try:
            read_until(rb"> $")
            messages = []
            for line in ("My name is Ada. What is 2 + 3?", "What is my name?"):
                shown, messages = say(line), messages + ask(line)
                reply = server.post(CHAT, messages=messages, temperature=0, max_tokens=100)
                messages.append(
                    {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
                )
                assert GREEN.sub(r"\1", shown).startswith(messages[-1]["content"] + "\n")
                assert 0 < len("".join(GREEN.findall(shown))) < len(messages[-1]["content"])
                assert re.search(r"tokens, \d+ a second, [1-9]\d* from drafts", shown)
            os.write(terminal, b"Write a very long story.\n")
            read_until(rb"\x1b\[32m")
            chat.send_signal(signal.SIGINT)
            assert "stopped" in read_until(rb"> $")
            os.write(terminal, b"/exit\n")
            assert chat.wait(30) == 0
        finally:
            chat.kill()
            os.close(terminal)


def test_a_pipe_gets_plain_text_and_a_long_message_loses_nothing(tiny_model):
    done = run_cli(
        "chat", tiny_model, "--seed=1", "--max-tokens=200", input=f"{'a' * 600}\nb\n/clear\nb\n"
    )
    assert (done.returncode, done.stderr.count("context length")) == (0, 1)
    half = len(done.stdout) // 2
    assert done.stdout[:half] == done.stdout[half:] != "\n"
    assert not re.search(r"[\x00-\x08\x1b]", done.stdout)
