"""What the length controller is told about a step."""

from statistics import fmean

from paradraft.generation import Output
from paradraft.speculation.costs import Load
from paradraft.speculation.policy import Step, Tally
from paradraft.verifier.native.scheduler import Chunk


def describe_step(chunks: list[Chunk], outputs: list[Output], seconds: float) -> Step | None:
    """None when no sequence decoded. A grammar's drafts need no round, and count as lookup's."""
    decoding = [pair for pair in zip(chunks, outputs, strict=True) if pair[0].is_decoding]
    if not decoding:
        return None

    def tally(*, from_model: bool) -> Tally:
        own = [
            output for chunk, output in decoding if (chunk.draft.source == "model") == from_model
        ]
        return Tally(
            num_verified=sum(output.num_draft_tokens for output in own),
            num_accepted=sum(len(output.tokens[1:]) for output in own),
        )

    load = Load(len(decoding), len(decoding), fmean(chunk.end for chunk, _ in decoding))
    has_prompts = len(decoding) < len(chunks)
    tallies = tally(from_model=True), tally(from_model=False)
    return Step(load, *tallies, None if has_prompts else seconds)
