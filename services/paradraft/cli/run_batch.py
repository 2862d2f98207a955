"""`paradraft run-batch`."""

import sys

from paradraft.cli.command import Command
from paradraft.core.settings.prompts import BatchSettings


def _run(settings: BatchSettings) -> None:
    from paradraft.runtime.batch.run import run_batch

    results = run_batch(settings)
    num_answered = results.num_written - results.num_failed
    print(
        f"{settings.output_file}: {num_answered} answered, {results.num_failed} failed.",
        file=sys.stderr,
    )
    if results.num_failed:
        print(f"The first failure: {results.first_failure!r}", file=sys.stderr)
    if not num_answered:
        sys.exit(1)


RUN_BATCH = Command(
    "answer a file of requests or prompts, with no server",
    BatchSettings,
    _run,
    [
        "-i prompts.csv -o results.jsonl --max-tokens 200",
        "MODEL -i batch.jsonl -o results.jsonl --served-model-name gpt-4o-mini",
    ],
)
