"""A model hub on loopback, with one repository."""

import json
import threading
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40


@contextmanager
def serving_hub(folder, name, revision):
    """Its address, and the paths that were asked for."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    tree = [
        {
            "type": "file",
            "path": file,
            "size": len(content),
            "oid": sha256(content).hexdigest()[:40],
        }
        for file, content in files.items()
    ]
    info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
    pages = {
        f"/api/models/{name}/revision/{revision}": json.dumps(info).encode(),
        f"/api/models/{name}/tree/{COMMIT}": json.dumps(tree).encode(),
        **{f"/{name}/resolve/{COMMIT}/{file}": content for file, content in files.items()},
    }
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            fetched.append(urlsplit(self.path).path)
            content = pages.get(fetched[-1], b"")
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", sha256(content).hexdigest()[:40])
            self.send_header("X-Repo-Commit", COMMIT)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
