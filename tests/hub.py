"""A mock of the Hugging Face Hub, which serves each folder under its root as a model."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c0ffee" + "0" * 34


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models")
        _, owner, name, verb, revision, *file = [*path.split("/"), "", ""]
        folder, file = self.server.root / name, "/".join(filter(None, file))
        if name == "gated":
            self.answer(403, error="GatedRepo")
        elif not folder.is_dir():
            self.answer(404, error="RepoNotFound")
        elif revision not in ("", "main", "v1", COMMIT):
            self.answer(404, error="RevisionNotFound")
        elif verb == "resolve":
            self.server.fetched.add(f"{name}/{file}")
            self.answer(200, (folder / file).read_bytes())
        else:
            paths = [one.relative_to(folder).as_posix() for one in folder.rglob("*.*")]
            sizes = {one: (folder / one).stat().st_size for one in paths}
            tree = [{"type": "file", "path": one, "size": sizes[one], "oid": "0"} for one in paths]
            siblings = [{"rfilename": one} for one in paths]
            info = {"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}
            self.answer(200, json.dumps(tree if verb == "tree" else info).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@contextmanager
def fake_hub(root, address="127.0.0.1"):
    """The server. Its set `fetched` holds the files that were asked for."""
    with ThreadingHTTPServer((address, 0), _Hub) as hub:
        hub.root, hub.fetched = root, set()
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
