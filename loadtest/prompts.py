"""What users ask. The blanks vary, so that the prefix cache does not hold every prompt."""

from random import Random

Messages = list[dict[str, str]]

CHAT = [
    "A crate holds {n} apples. How many apples are in 7 crates? Explain each step.",
    "Suggest how to spend a free afternoon in {place} with {n} dollars.",
    "Write a short, polite note that moves a meeting in {place} by {n} minutes.",
    "A ferry covers {n} kilometres in two hours. How far does it get in five?",
    "Explain to someone who is {n} years old why the sea near {place} has tides.",
    "Tell a story about a baker in {place} who has {n} loaves left at closing time.",
]
CODE = [
    "Write a Python function that returns the first {n} square numbers.",
    "Write a Python class for a queue that holds at most {n} items.",
    "Write an SQL query that lists the {n} newest orders from {place}.",
    "Add a docstring and type hints to this function:\n\n"
    "def long_words(text):\n    return [word for word in text.split() if len(word) > {n}]",
    "This should add up the numbers from 1 to {n}. Find the mistake and correct it:\n\n"
    "total = 0\nfor number in range({n}):\n    total = number\nprint(total)",
]
FOLLOW_UPS = [
    "Say that again in simpler words.",
    "Give me one more example.",
    "What could go wrong with that?",
    "Turn your answer into a numbered list.",
]
PLACES = ["Lisbon", "Osaka", "Mombasa", "Halifax", "Bergen", "Valparaiso"]


def question(templates: list[str], random: Random) -> Messages:
    text = random.choice(templates).format(n=random.randint(10, 99), place=random.choice(PLACES))
    return [{"role": "user", "content": text}]
