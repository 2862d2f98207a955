"""How a message marks its reasoning and its text."""

from typing import NamedTuple


class Layout(NamedTuple):
    think: str
    end_think: str
    pause: str = ""  # that the model leaves on each side of `end_think`
    next_part: str = ""  # after the reasoning. With it, more reasoning may come later
    text: str = ""  # opens the text
    end_text: str = ""
    prefilled: str = ""  # of the first part's markup, by the prompt
    other_markup: tuple[str, ...] = ()  # that is no part of the text

    @property
    def frames(self) -> list[str]:
        return [*filter(None, [self.text, self.end_text, self.next_part, *self.other_markup])]

    @property
    def forced_end(self) -> str:
        """Of reasoning that has used up its budget."""
        return self.pause + self.end_think + 2 * self.pause + self.next_part


THINK_TAGS = Layout("<think>", "</think>", pause="\n")

LAYOUTS = {
    "think": THINK_TAGS,
    "seed_oss": Layout("<seed:think>", "</seed:think>"),
    "mistral": Layout("[THINK]", "[/THINK]"),
    "gemma4": Layout("<|channel>thought", "<channel|>"),
    "openai": Layout(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_part="<|start|>assistant",
        text="<|channel|>final<|message|>",
        other_markup=(
            "<|channel|>final<|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|>",
        ),
    ),
    "command_r": Layout(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        text="<|START_RESPONSE|>",
        end_text="<|END_RESPONSE|>",
    ),
    "functionary_v32": THINK_TAGS._replace(text=">>>all\n", prefilled=">>>"),
}
