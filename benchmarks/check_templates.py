"""Checks a folder of chat templates: tools, whole conversations, and prompts against Transformers'.

python benchmarks/check_templates.py FOLDER
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, models
from transformers.utils.chat_template_utils import render_jinja_template

from paradraft.bench.report import align
from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.core.settings.engine import TextSettings
from paradraft.models.huggingface import HuggingFaceModel
from paradraft.text.conversation import ChatPrompt
from paradraft.text.formats.catalogue import TOOL_FORMATS
from paradraft.text.formats.layouts import LAYOUTS
from paradraft.text.served_model import ServedModel

NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PROPERTIES = {"path": {"type": "string", "description": "A file"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOL = {"name": "open_file", "description": "Opens a file", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
ROLES = {"s": "system", "u": "user", "a": "assistant"}
# By role. `c` is a call with its result, `C` two at once, and `t` one that follows some text.
CHATS = ["u", "su", "suau", "uu", "ssuasu", "au", "suc", "uC", "ut", "utt", "uccau", "ucu", "sucsu"]


def make_chat(letters: str) -> tuple[list[Json], list[str]]:
    """With the texts that its prompt must hold, in their order."""
    messages, texts = [], []

    def say() -> str:
        texts.append(f"Text{len(texts):02}")
        return texts[-1]

    for letter in letters:
        if letter in ROLES:
            messages.append({"role": ROLES[letter], "content": say()})
            continue
        content, calls = say() if letter == "t" else "", []
        for _ in range(2 if letter == "C" else 1):
            function = {"name": TOOL["name"], "arguments": {"path": say()}}
            calls.append({"id": f"call{len(texts):05}", "type": "function", "function": function})
        messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": c["id"], "content": say()} for c in calls]
    return messages, texts


def as_request(messages: list[Json], tools: list[Json]) -> ChatPrompt:
    sent = json.loads(json.dumps(messages))
    for call in (call for message in sent for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return ChatPrompt.parse(json.dumps({"messages": sent, "tools": tools}).encode())


def render_elsewhere(source: str, messages: list[Json], tools: list[Json]) -> str:
    try:
        settings = {"chat_template": source, "add_generation_prompt": True, **NAMED_TOKENS}
        return render_jinja_template([messages], tools=tools or None, **settings)[0][0]
    except Exception:
        return ""


def check(source: str, folder: Path) -> list[str]:
    model = ServedModel(HuggingFaceModel("any", folder), TextSettings(chat_template=source))
    habits = model.habits(as_request(make_chat("u")[0], TOOLS))
    lossy, different, num_compared = [], [], 0
    for letters in CHATS:
        messages, texts = make_chat(letters)
        for tools in ([], TOOLS) if {*letters} <= {*ROLES} else (TOOLS,):
            needed = [*texts, *[TOOL["description"]] * len(tools)]
            try:
                ours = model.render(as_request(messages, tools))
            except UserError:
                ours = ""
            theirs = render_elsewhere(source, messages, tools)
            lossy += [letters] * (not all(text in ours for text in needed))
            if all(text in theirs for text in needed):
                num_compared += 1
                different += [letters] * (ours != theirs)
    formats = [name for name, one in TOOL_FORMATS.items() if one is habits.tool_format]
    layouts = [name for name, one in LAYOUTS.items() if one is habits.layout]
    figures = " ".join(lossy), " ".join(different), str(num_compared)
    return [*(formats or ["refused"]), *layouts, *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .jinja files")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    rows = [["Template", "Tools", "Reasoning", "Loses text", "Differs", "Compared"]]
    with TemporaryDirectory() as name:
        folder = Path(name)
        Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(NAMED_TOKENS))
        (folder / "config.json").write_text("{}")
        rows += [[path.stem, *check(path.read_text(), folder)] for path in paths]
    print(align(rows))


if __name__ == "__main__":
    main()
