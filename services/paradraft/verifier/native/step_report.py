"""What the length controller is told about a step."""

from statistics import fmean

from paradraft.core.generation import Output
from paradraft.speculation.control.costs import Load
from paradraft.speculation.control.policy import Step, Tally
from paradraft.verifier.native.scheduler import Chunk
from paradraft.verifier.native.step_clock import StepClock


def describe_step(chunks: list[Chunk], outputs: list[Output], clock: StepClock) -> Step | None:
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

    # Rules and logprobs cost the same for each token, whether or not it was drafted.
    has_extras = any(chunk.sequence.processor or output.logprobs for chunk, output in decoding)
    seconds = clock.until_verified if has_extras else clock.elapsed
    load = Load(len(decoding), len(decoding), fmean(chunk.end for chunk, _ in decoding))
    has_prompts = len(decoding) < len(chunks)
    tallies = tally(from_model=True), tally(from_model=False)
    return Step(load, *tallies, None if has_prompts else seconds)
