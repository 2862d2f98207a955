"""Has a model return a file of 60 lines with three small edits, with and without `prediction`.

Arguments that are not listed here, such as the model, go to `paradraft serve`.
"""

import argparse
import difflib
import re
import secrets
import time
from contextlib import ExitStack

import httpx

from paradraft.bench.events import read_events
from servers import start_server

FILE = "".join(
    f'''def {name}({arguments}):
    """{summary}."""
    return {value}


'''
    for name, arguments, summary, value in [
        ("net_price", "price, rate=0.2", "The price before tax", "price / (1 + rate)"),
        ("is_in_stock", "item", "Whether any are left", 'item["count"] > 0'),
        ("shipping_cost", "weight", "A flat fee, and more by the kilo", "4.5 + 1.2 * weight"),
        ("initials", "name", "One letter for each word", "[word[0] for word in name.split()]"),
        ("is_overdue", "days", "After a month without payment", "days > 30"),
        ("total_weight", "items", "Of a whole order", 'sum(item["weight"] for item in items)'),
        ("label", "number", "As it is printed on the parcel", 'f"Order {number:06d}"'),
        ("cheapest", "offers", "The offer with the lowest price", "min(offers, key=net_price)"),
        ("currency", "", "The unit of every price", '"EUR"'),
        ("needs_review", "amount", "Large orders are checked by a clerk", "amount >= 500"),
        ("pages", "lines", "That an invoice takes", "(len(lines) + 39) // 40"),
        ("greeting", "customer", "The first line of a letter", '"Dear " + customer + ","'),
    ]
)
QUESTION = (
    f"```python\n{FILE}```\n"
    "Make these three changes:\n"
    "1. In shipping_cost, return 5.5 + 1.2 * weight.\n"
    "2. In is_overdue, return days > 45.\n"
    '3. In currency, return "USD".\n'
    "Reply with the whole changed file, and with nothing else."
)

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--repeats", type=int, default=3, metavar="N")
args, serve_args = parser.parse_known_args()
ways = {
    "plain": {"speculation": False},
    "without a prediction": {},
    "with it": {"prediction": {"type": "content", "content": FILE}},
}


def ask(url: str, fields: dict) -> tuple[str, dict, float, float]:
    """The text, the usage, and the seconds to the first token and to the last."""
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, **fields}
    body |= {"max_tokens": 900, "stream": True, "stream_options": {"include_usage": True}}
    body["cache_salt"] = secrets.token_hex(8)
    began, text, times = time.perf_counter(), "", []
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=None) as response:
        for event in read_events(response.raise_for_status().iter_bytes()):
            times.append(time.perf_counter() - began)
            text += "".join(choice["delta"]["content"] for choice in event["choices"])
    return text, event["usage"], times[0], times[-1]


with ExitStack() as stack:
    _, url = start_server(stack, *serve_args)
    httpx.post(f"{url}/v1/completions", json={"prompt": "Warm up"}, timeout=None).raise_for_status()
    for _ in range(args.repeats):
        runs = {name: ask(url, fields) for name, fields in ways.items()}
        plain_text, _, plain_first, plain_last = runs["plain"]
        for name, (text, usage, first, last) in runs.items():
            print(
                f"{name}: {usage['completion_tokens']} tokens in {last:.1f} s, "
                f"{plain_last / last:.2f}x, {(plain_last - plain_first) / (last - first):.2f}x "
                f"from the first token on, {'the same' if text == plain_text else 'ANOTHER'} text",
                *usage.get("completion_tokens_details", {}).items(),
            )
    counts = re.findall(
        r'accepted_tokens_total.*source="(\w+)"} (\d+)', httpx.get(f"{url}/metrics").text
    )
print("Drafts accepted in all:", ", ".join(f"{count} from {source}" for source, count in counts))
print(*difflib.unified_diff(FILE.splitlines(), plain_text.splitlines(), n=0, lineterm=""), sep="\n")
