from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def _no_route_out():
    """Clients that we did not write may call home."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "run these through make, which gives them a network of their own"
