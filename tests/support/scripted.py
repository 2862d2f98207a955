"""A real gateway whose model says what a test wants. It runs as `python -m support.scripted`."""

import asyncio
import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from paradraft.cli.main import main
from paradraft.core.generation import Output
from paradraft.gateway import runner, streaming
from support.processes import Server, running


class Script:
    def __init__(self, folder):
        self.path, self.log = folder / "script.json", folder / "requests.jsonl"

    def set(self, *lines, delay=0):
        """Each line is a text and an answer. The first whose text the prompt holds is said."""
        self.path.write_text(json.dumps({"lines": lines, "delay": delay}))
        self.log.write_text("")

    @property
    def requests(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@contextmanager
def serving_a_script(model, folder, *flags):
    env = os.environ | {"SCRIPT_FOLDER": str(folder), "PYTHONPATH": str(Path(__file__).parents[1])}
    arguments = ["serve", model, "--port=0", "--no-ray", "--drafter=none", "--threads=1", *flags]
    with running(*arguments, program=[sys.executable, "-m", __name__], env=env) as process:
        server = Server(process)
        server.script = Script(folder)
        yield server


def run_plan(plan, tokenizer, _, usual=runner.run_plan):
    async def generate(request):
        script = Script(Path(os.environ["SCRIPT_FOLDER"]))
        prompt = tokenizer.codec.decode(request.prompt, skip_special_tokens=False)
        with script.log.open("a") as log:
            print(json.dumps(vars(request) | {"prompt": prompt}, default=vars), file=log)
        given = json.loads(script.path.read_text())
        answer = next(answer for text, answer in given["lines"] if text in prompt)
        end = tokenizer.added_ids[tokenizer.named_tokens["eos_token"]]
        tokens = [*tokenizer.encode(answer, add_special_tokens=False), end][: request.max_tokens]
        await asyncio.sleep(given["delay"])
        for start in range(0, len(tokens), 7):
            reason = "stop" if tokens[-1] == end else "length"
            yield Output(0, tokens[start : start + 7], reason if start + 7 >= len(tokens) else None)

    return usual(plan, tokenizer, generate)


if __name__ == "__main__":
    runner.run_plan, streaming.HEARTBEAT_SECONDS = run_plan, 0.5
    main()
