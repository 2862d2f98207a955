"""The releases of vLLM that the plugin runs on. Its seam is experimental, so each is tested.

The two need the same calls from us. Where a release needs another, the difference belongs here.
"""

from importlib.metadata import PackageNotFoundError, version

from paradraft.core.errors import UserError

RELEASES = ("0.35.0", "0.36.0")


def check_release() -> str:
    try:
        found = version("vllm").partition("+")[0]
    except PackageNotFoundError:
        found = "none"
    if found not in RELEASES:
        raise UserError(
            f"Paradraft needs vLLM {' or '.join(RELEASES)}, and finds {found}. "
            'Run `pip install ".[vllm]"` in Paradraft\'s folder.'
        )
    return found
