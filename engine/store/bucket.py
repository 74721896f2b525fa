"""A store in an S3-compatible bucket, laid out as a folder's is."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import IO, TYPE_CHECKING
from urllib.parse import urlsplit

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.store.copies import Copies, Copy
from gemmserve.engine.store.file import (
    MARKER,
    MARKER_TEXT,
    SUFFIX,
    FileRecord,
    check_format,
    encode,
    file_name,
)
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.shelf import Commit
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import Tensor

if TYPE_CHECKING:
    from obstore import ObjectMeta

READ_STALL, WRITE_STALL = 5.0, 120.0  # seconds of silence, which for a write includes sending it
PART = 8 << 20  # of a large upload
_PARTS_AT_ONCE, _NAMES_AT_ONCE = 4, 16
_NAME, _NAME_WITHIN = re.compile(rb'"name":"([\w.-]+)"'), 256
_CHECKED = re.compile(r"AWS_(ENDPOINT|(DEFAULT_)?REGION|(SECRET_)?ACCESS_KEY|SESSION_TOKEN).*")

log = logging.getLogger("gemmserve")


class Bucket:
    incoming = None

    def __init__(self, url: str) -> None:
        """The endpoint, region and credentials come from the usual AWS_ variables."""
        _check_variables()
        self.copies = Copies(self._download)
        try:
            self.reader, self.writer = _client(url, READ_STALL), _client(url, WRITE_STALL)
        except (BaseError, ValueError) as error:
            raise invalid("store", f"or an AWS_ variable is wrong: {_first_line(error)}") from None
        try:
            with _bucket_errors():
                try:
                    check_format(bytes(self.reader.get(MARKER).bytes()), url)
                except FileNotFoundError:
                    self.writer.put(MARKER, MARKER_TEXT)
        except GemmserveError as error:
            if error.__cause__ is None:
                raise
            # Whoever starts a server may see its addresses, which its clients may not.
            raise GemmserveError(f"{error} ({_first_line(error.__cause__)})", error.code) from None

    def shelf(self, kind: str) -> BucketShelf:
        return BucketShelf(self, kind)

    def check(self) -> None:
        with _bucket_errors():
            self.reader.head(MARKER)

    def _download(self, key: str, file: IO[bytes]) -> str | None:
        with _bucket_errors():
            try:
                answer = self.reader.get(key)
            except FileNotFoundError:
                self.check()
                return None
            version = _version(answer.meta)
            file.writelines(answer.stream(PART))
        return version


class BucketShelf:
    def __init__(self, bucket: Bucket, kind: str) -> None:
        self._bucket = bucket
        self._reader = bucket.reader
        self._kind = kind
        self._names: dict[str, str] = {}  # by key, which is a hash of the name

    def names(self) -> list[str]:
        with _bucket_errors(), ThreadPoolExecutor(_NAMES_AT_ONCE) as threads:
            objects = [one for one in self._list() if one["path"].endswith(SUFFIX)]
            found = zip(objects, threads.map(self._name_of, objects), strict=True)
            self._names = names = {one["path"]: name for one, name in found if name}
        self._bucket.check()
        return list(names.values())

    def read(self, name: str) -> Record | None:
        copy = Copy(name, self._key(name), self._bucket.copies)
        with suppress(FileNotFoundError):
            return FileRecord(copy)
        return None

    def changed(self, records: Sequence[Record]) -> list[Record]:
        with _bucket_errors():
            if len(records) > 1:  # one request covers a thousand names
                listed = {one["path"]: _version(one) for one in self._list()}
                records = [r for r in records if listed.get(self._key(r.name)) != r.version]
            return [r for r in records if self._version_of(r.name) != r.version]

    def write(self, name: str, tensors: Mapping[str, Tensor], commit: Commit) -> str:
        pieces, digest = encode(name, tensors)
        self._bucket.check()  # which gives up on a silent bucket far sooner than a write may
        # An iterator is always sent in parts, which takes at least three requests.
        body = b"".join(pieces) if sum(map(len, pieces)) <= PART else _in_parts(pieces)
        with _bucket_errors(logged=True):
            self._bucket.writer.put(
                self._key(name), body, chunk_size=PART, max_concurrency=_PARTS_AT_ONCE
            )
        with commit:
            return digest

    def remove(self, name: str, commit: Commit) -> bool:
        with _bucket_errors(logged=True):
            if self._version_of(name) is None:
                return False
            with suppress(FileNotFoundError):
                self._reader.delete(self._key(name))
        with commit:
            return True

    def _key(self, name: str) -> str:
        return f"{self._kind}/{file_name(name)}"

    def _list(self) -> Sequence[ObjectMeta]:
        return self._reader.list(self._kind).collect()

    def _version_of(self, name: str) -> str | None:
        try:
            return _version(self._reader.head(self._key(name)))
        except FileNotFoundError:
            self._bucket.check()
            return None

    def _name_of(self, listed: ObjectMeta) -> str | None:
        key, start = listed["path"], b""
        if known := self._names.get(key):  # at one look, since another listing may replace them
            return known
        try:
            if listed["size"]:
                start = bytes(self._reader.get_range(key, start=0, end=_NAME_WITHIN))
        except FileNotFoundError:
            return None
        if (found := _NAME.search(start)) and self._key(name := found[1].decode()) == key:
            return name
        log.error("a stored file is corrupt", extra={"file": key})
        return None


def _check_variables() -> None:
    """obstore panics on these mistakes, or takes them for a wrong key."""
    for name, text in os.environ.items():
        if not _CHECKED.fullmatch(name):
            continue
        if not re.fullmatch(r"[!-~]*", text):
            raise GemmserveError(f"{name} holds a line break, a space or an odd character")
        if "ENDPOINT" in name and not _is_url(text):
            raise GemmserveError(f"{name} must be like https://HOST:PORT, or not be set")


def _is_url(text: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    return False


def _client(url: str, stall: float) -> S3Store:
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    return S3Store(
        bucket,
        prefix=prefix or None,
        disable_bulk_delete=True,  # which not every server has
        client_options={
            "allow_http": True,  # it takes an endpoint that says http:// to use this
            "read_timeout": timedelta(seconds=stall),
            "timeout": timedelta(days=1),  # a download takes as long as it takes
        },
        retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=stall)},
    )


def _version(meta: ObjectMeta) -> str:
    """Some servers quote an ETag in a header and not in a listing."""
    return (meta["e_tag"] or str(meta["last_modified"])).strip('"')


def _in_parts(pieces: Sequence[Bytes]) -> Iterator[Bytes]:
    for piece in pieces:
        for start in range(0, len(piece), PART):
            yield memoryview(piece)[start : start + PART]


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


@contextmanager
def _bucket_errors(logged: bool = False) -> Iterator[None]:
    """The watch logs why reading fails, but cannot know why writing does."""
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        if logged:
            log.error("the bucket could not be changed", extra={"problem": _first_line(error)})
        if isinstance(error, PermissionDeniedError | UnauthenticatedError):
            reason = "refuses this server's credentials; check its AWS_ variables and rights"
        elif isinstance(error, FileNotFoundError):
            reason = f"or its {MARKER} does not exist; create the bucket, or check --store"
        else:
            reason = "cannot be reached; retry later, or check AWS_ENDPOINT_URL"
        raise GemmserveError(f"the store's bucket {reason}", "store_down") from error
