"""A page that streams one prompt with and without speculation."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from fastapi import Response
from fastapi.responses import HTMLResponse


def page() -> Response:
    html, policy = _assemble()
    headers = {
        "content-security-policy": policy,
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
    }
    return HTMLResponse(html, headers=headers)


@cache
def _assemble() -> tuple[str, str]:
    """The page with its style and script inside, and a policy that allows only those."""
    html, style, *scripts = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js", "learning.js")
    )
    script = "\n".join(scripts)
    html = html.replace("</style>", f"{style}</style>").replace("</script>", f"{script}</script>")
    directives = [
        "default-src 'none'",
        f"style-src {_hash(style)}",
        f"script-src {_hash(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
    return html, "; ".join(directives)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
