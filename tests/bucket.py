"""Just enough of S3 for a store, on loopback. `make test-deploy` uses a real server instead."""

import hashlib
import re
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_PAGE = 3  # so that listings take several


def aws_variables(endpoint):
    """With an endpoint and keys, the client looks for neither anywhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": "not-a-secret",
        "NO_PROXY": "127.0.0.1",
    }


class FakeS3(ThreadingHTTPServer):
    """Has one bucket, named `bucket`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.calls = {}, {}, []
        self.before = lambda method, key: None  # may wait, or give a status or (status, code)
        self.after = lambda method, key: None  # may hold an answer back, or give another status
        self.honours_conditions = True
        self.lock = threading.Lock()
        self.cut = None  # the key whose answers lack their last byte

    def handle_error(self, request, address):
        pass  # a client that gave up


@contextmanager
def fake_s3():
    with FakeS3() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def _etag(data):
    return hashlib.md5(data).hexdigest()


def _xml(root, *children, **fields):
    inner = "".join(f"<{tag}>{text}</{tag}>" for tag, text in fields.items())
    return f"<{root}>{inner}{''.join(children)}</{root}>"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self):
        url, server = urlsplit(self.path), self.server
        bucket, _, key = unquote(url.path[1:]).partition("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.calls.append((self.command, key))
        status, data, headers = server.before(self.command, key), b"", {}
        if isinstance(status, tuple):
            status, data = status[0], _xml("Error", Code=status[1])
        if not status and bucket != "bucket":
            status = 404
        if not status:
            query = dict(parse_qsl(url.query, keep_blank_values=True))
            with server.lock:
                status, data, headers = self.act(key, query, body)
        if type(late := server.after(self.command, key)) is int:
            status, data = late, b""
        data = data.encode() if isinstance(data, str) else data
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[:-1] if key == server.cut else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def act(self, key, query, body):
        objects = self.server.objects
        if "list-type" in query:
            return 200, self.listing(query), {}
        if query:
            return self.multipart(key, query, body)
        if self.server.honours_conditions and (status := self.unmet_condition(objects.get(key))):
            return status, b"", {}
        if self.command == "PUT":
            answer = b""
            if source := self.headers.get("x-amz-copy-source"):
                if (body := objects.get(unquote(source).lstrip("/").partition("/")[2])) is None:
                    return 404, b"", {}
                answer = _xml("CopyObjectResult", ETag=_etag(body))
            objects[key] = body
            return 200, answer, {"ETag": f'"{_etag(body)}"'}
        if self.command == "DELETE":
            objects.pop(key, None)
            return 204, b"", {}
        if (data := objects.get(key)) is None:
            return 404, b"", {}
        headers = {"ETag": f'"{_etag(data)}"', "Last-Modified": self.date_time_string(0)}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first, last = int(span[1]), min(int(span[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return 206, data[first : last + 1], headers
        return 200, data, headers

    def unmet_condition(self, data):
        if etag := self.headers.get("If-Match"):
            return 404 if data is None else etag != f'"{_etag(data)}"' and 412
        return "If-None-Match" in self.headers and data is not None and 412

    def listing(self, query):
        objects, prefix, day = self.server.objects, query["prefix"], "1970-01-01T00:00:00Z"
        after = query.get("continuation-token") or query.get("start-after", "")
        keys = {key for key in list(objects) if key.startswith(prefix)}
        folders = set()
        if "delimiter" in query:
            nested = {key for key in keys if "/" in key[len(prefix) :]}
            keys, folders = keys - nested, {k[: k.index("/", len(prefix)) + 1] for k in nested}
        keys = sorted(key for key in keys | folders if key > after)
        entries = [
            _xml("CommonPrefixes", Prefix=k)
            if k in folders
            else _xml(
                "Contents", Key=k, Size=len(objects[k]), ETag=_etag(objects[k]), LastModified=day
            )
            for k in keys[:_PAGE]
        ]
        more = {"NextContinuationToken": keys[_PAGE - 1]} if keys[_PAGE:] else {}
        return _xml("ListBucketResult", *entries, **more)

    def multipart(self, key, query, body):
        uploads = self.server.uploads
        if "uploads" in query:
            uploads[id := uuid.uuid4().hex] = {}
            return 200, _xml("InitiateMultipartUploadResult", UploadId=id), {}
        if self.command == "PUT":
            with suppress(KeyError):
                uploads[query["uploadId"]][int(query["partNumber"])] = body
            return 200, b"", {"ETag": f'"{_etag(body)}"'}
        parts = uploads.pop(query["uploadId"])
        if self.command == "DELETE":
            return 204, b"", {}
        self.server.objects[key] = data = b"".join(parts[number] for number in sorted(parts))
        return 200, _xml("CompleteMultipartUploadResult", ETag=_etag(data)), {}
