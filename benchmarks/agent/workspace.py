"""A small project, the tools that an agent has for it, and what its user asks."""

from paradraft.core.files import Json

SYSTEM = (
    "You are a coding agent. You work only by calling tools, one call at a time. "
    "Never show code to the user: save it with a tool. When a task is done, say so in one sentence."
)
FILES = {
    "cart.py": """from dataclasses import dataclass, field


@dataclass
class Item:
    name: str
    price: float
    quantity: int = 1


@dataclass
class Cart:
    items: list = field(default_factory=list)

    def add(self, name, price, quantity=1):
        for item in self.items:
            if item.name == name:
                item.quantity += quantity
                return
        self.items.append(Item(name, price, quantity))

    def remove(self, name):
        self.items = [item for item in self.items if item.name != name]

    def total(self):
        return sum(item.price for item in self.items)
""",
    "report.py": """import csv


def load(path):
    with open(path) as f:
        return list(csv.DictReader(f))


def by_region(rows):
    d = {}
    for row in rows:
        d[row["region"]] = d.get(row["region"], 0) + float(row["amount"])
    return d


def show(path):
    d = by_region(load(path))
    for region in sorted(d):
        print(f"{region:<12}{d[region]:>10.2f}")
""",
}
TASKS = [
    "Call read_file on cart.py.",
    "Cart.total ignores the quantity. Call edit_file to fix it.",
    "Call write_file to save cart.py again, with the method remove renamed to discard.",
    "Call read_file on report.py.",
    "Call edit_file so that load opens its file with newline set to the empty string.",
    "Call write_file to save report.py again, with the variable d renamed to totals everywhere.",
]


def _describe(name: str, description: str, *keys: str) -> Json:
    properties = {key: {"type": "string"} for key in keys}
    parameters = {"type": "object", "properties": properties, "required": list(keys)}
    parameters["additionalProperties"] = False
    function = {"name": name, "description": description, "parameters": parameters, "strict": True}
    return {"type": "function", "function": function}


TOOLS = [
    _describe("read_file", "Returns a file's text", "path"),
    _describe("edit_file", "Replaces a text in a file", "path", "old_text", "new_text"),
    _describe("write_file", "Replaces a whole file", "path", "content"),
]


def use_tool(files: dict[str, str], name: str, arguments: Json) -> str:
    path = arguments["path"]
    if name == "write_file":
        files[path] = arguments["content"]
    elif path not in files:
        return "Error: there is no such file."
    elif name == "read_file":
        return files[path]
    elif arguments["old_text"] not in files[path]:
        return "Error: old_text is not in the file."
    else:
        files[path] = files[path].replace(arguments["old_text"], arguments["new_text"], 1)
    return f"Saved {path}."
