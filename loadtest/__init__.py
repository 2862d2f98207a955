"""Load, overload and chaos tests. docs/guides/measuring.md says how to run them."""

import locust  # noqa: F401  (it patches sockets for gevent, which must precede other imports)
