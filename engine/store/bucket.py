"""A store in an S3-compatible bucket, laid out as a folder's is."""

from __future__ import annotations

import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING, NamedTuple

from obstore.exceptions import AlreadyExistsError, BaseError, InvalidPathError, PreconditionError

from gemmserve.engine.errors import GemmserveError, invalid
from gemmserve.engine.store import s3
from gemmserve.engine.store.condition import Condition
from gemmserve.engine.store.copies import Copies, LocalCopy
from gemmserve.engine.store.file import FileRecord, store_errors
from gemmserve.engine.store.format import (
    FILE_NAME,
    MARKER,
    MARKER_TEXT,
    PREFIX_SIZE,
    SUFFIX,
    check_format,
    encode,
    file_name,
    history_folder,
    history_path,
    identify,
)
from gemmserve.engine.store.history import History
from gemmserve.engine.store.record import Record
from gemmserve.engine.store.storage import Commit
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.engine.tensors.tensor import Tensor

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import S3Store

READ_STALL, WRITE_STALL = 5.0, 120.0  # seconds of silence, which for a write includes sending it
PART = 8 << 20  # of a large upload
LARGEST_COPY = 5 << 30  # that S3 makes by itself
LARGEST_SWAP = 128 << 20  # a larger file is better sent in parts, which take no condition
_PARTS_AT_ONCE, _NAMES_AT_ONCE = 4, 16
_ATTEMPTS = 5  # at a conditional change of a name that others are changing too
_NO_SUCH_ETAG = '"00000000000000000000000000000000"'


class ObjectInfo(NamedTuple):
    """What an object states, and its ETag at that moment."""

    name: str
    digest: str
    etag: str


class Bucket:
    incoming = None

    def __init__(self, url: str) -> None:
        """The endpoint, region and credentials come from the usual AWS_ variables."""
        s3.check_variables()
        self.copies = Copies(self._download)
        self._url = url
        self._honoured: set[str] = set()  # "put" and "delete", once seen to honour conditions
        try:
            self.reader, self.writer = s3.connect(url, READ_STALL), s3.connect(url, WRITE_STALL)
            self._single_try = s3.connect(url, WRITE_STALL, retries=0)
        except (BaseError, ValueError) as error:
            complaint = f"or an AWS_ variable is wrong: {s3.first_line(error)}"
            raise invalid("store", complaint) from None
        try:
            with s3.calling("get and put"):
                try:
                    check_format(bytes(self.reader.get(MARKER).bytes()), url)
                except FileNotFoundError:
                    self.writer.put(MARKER, MARKER_TEXT)
        except GemmserveError as error:
            if (cause := error.__cause__) is None:
                raise
            # Whoever starts a server may see its addresses, which its clients may not.
            raise GemmserveError(f"{error} ({s3.first_line(cause)})", error.code) from None

    def storage(self, kind: str, keep: int | None) -> BucketStorage:
        return BucketStorage(self, kind, keep)

    def check(self) -> None:
        with s3.calling("get"):
            self.reader.get(MARKER).bytes()  # the answer to a HEAD would not say why it failed

    def check_writable(self) -> None:
        """S3 checks the right to write before it finds that the marker exists."""
        with s3.calling("put"), suppress(AlreadyExistsError, PreconditionError):
            try:
                self.reader.put(MARKER, MARKER_TEXT, mode="create")
            except BaseError as error:
                if s3.status_of(error) != 501:  # it has no conditional writes, so we cannot tell
                    raise

    def read(self, name: str, key: str) -> Record | None:
        with suppress(FileNotFoundError):
            return FileRecord(LocalCopy(name, key, self.copies))
        return None

    def head(self, key: str) -> ObjectMeta | None:
        try:
            return self.reader.head(key)
        except FileNotFoundError:
            self.check()
            return None
        except BaseError as error:
            if s3.status_of(error) in (400, 403):
                self.check()  # whose answer has a body that names the cause
            raise

    def identify(self, meta: ObjectMeta | None) -> ObjectInfo | None:
        """None if the object is not there, or has gone since."""
        if meta is None:
            return None
        prefix = b""
        if meta["size"]:  # a range of an empty object is an error
            try:
                answer = self.reader.get(meta["path"], options={"range": (0, PREFIX_SIZE)})
            except FileNotFoundError:
                return None
            meta, prefix = answer.meta, bytes(answer.bytes())
        return ObjectInfo(*identify(PurePosixPath(meta["path"]), prefix), f'"{_version(meta)}"')

    def put_if(self, key: str, pieces: Sequence[Bytes], etag: str | None) -> bool:
        """Whether the key still had that ETag, or with None no object, and so was written.

        A retry may be refused for the change that its own first try made. To take that for
        another's change would append rows twice, so the first try is made apart from the rest.
        """
        try:
            return _put_if(self._single_try, key, pieces, etag)
        except BaseError as error:
            if not s3.may_pass(error):
                raise
            cause = error
        with suppress(BaseError):
            if _put_if(self.writer, key, pieces, etag):
                return True
        s3.log.error("a change to the bucket is in doubt", extra={"problem": s3.first_line(cause)})
        raise GemmserveError(
            "the store's bucket failed during this change, which may have been made; read the "
            "name again",
            "store_down",
        ) from cause

    def delete_if(self, key: str, etag: str) -> bool:
        """Likewise. obstore's delete takes no condition, so a client of its own sends that."""
        with suppress(AlreadyExistsError, PreconditionError, FileNotFoundError):
            s3.connect(self._url, READ_STALL, {"If-Match": etag}).delete(key)
            return True
        return False

    def require_conditions(self, change: str) -> None:
        """Some servers ignore S3's conditions, and would lose another replica's change."""
        if change in self._honoured:
            return
        key = f"incoming/{uuid.uuid4().hex}"
        self.reader.put(key, b"\0")
        try:
            if change == "put":
                ignored = any(self.put_if(key, [b"\0"], tag) for tag in (None, _NO_SUCH_ETAG))
            else:
                ignored = self.delete_if(key, _NO_SUCH_ETAG)
        except BaseError as error:
            if s3.status_of(error) != 501:
                raise
            ignored = True
        finally:
            with suppress(BaseError, FileNotFoundError):
                self.reader.delete(key)
        if ignored:
            cure = "upgrade its server, or drop the condition"
            message = f"the store's bucket has no conditional {change}; {cure}"
            raise GemmserveError(message, "unsupported")
        self._honoured.add(change)

    def _download(self, key: str, file: IO[bytes]) -> str | None:
        with s3.calling("get"):
            try:
                answer = self.reader.get(key)
            except FileNotFoundError:
                self.check()
                return None
            version = _version(answer.meta)
            file.writelines(answer.stream(PART))
        return version


class BucketStorage:
    def __init__(self, bucket: Bucket, kind: str, keep: int | None) -> None:
        self._bucket = bucket
        self._reader = bucket.reader
        self._kind = kind
        self._names: dict[str, str] = {}  # by key, which is a hash of the name
        self.history = None if keep is None else History(_BucketVersions(bucket, kind), keep)

    def names(self) -> list[str]:
        with s3.calling("list"):
            objects = self._list()
        with s3.calling("get"), ThreadPoolExecutor(_NAMES_AT_ONCE) as threads:
            found = zip(objects, threads.map(self._name_of, objects), strict=True)
            self._names = names = {one["path"]: name for one, name in found if name}
        self._bucket.check()
        return list(names.values())

    def read(self, name: str) -> Record | None:
        return self._bucket.read(name, self._key(name))

    def changed(self, records: Sequence[Record]) -> list[Record]:
        if len(records) > 1:  # one request covers a thousand names
            with s3.calling("list"), suppress(InvalidPathError):
                listed = {one["path"]: _version(one) for one in self._list()}
                records = [r for r in records if listed.get(self._key(r.name)) != r.version]
        with s3.calling("get"):
            found = ((record, self._head(record.name)) for record in records)
            return [record for record, now in found if not now or _version(now) != record.version]

    def write(
        self, name: str, tensors: Mapping[str, Tensor], commit: Commit, condition: Condition | None
    ) -> str:
        pieces, digest = encode(name, tensors)
        self._bucket.check()  # which gives up on a silent bucket far sooner than a write may
        with s3.calling("put", logged=True):
            if condition:
                stale = self._write_if(name, pieces, digest, condition)
            else:
                stale = self._overwrite(name, pieces, digest)
        with commit:
            pass
        if self.history:
            self.history.drop(name, stale)
        return digest

    def remove(self, name: str, commit: Commit, condition: Condition | None) -> bool:
        with s3.calling("delete", logged=True):
            existed = self._head(name) is not None
            if existed and condition:
                existed = self._remove_if(name, condition)
            elif existed:
                # First, so that a name remains for as long as any of its files. A delete with a
                # condition cannot do this, since it may yet be refused.
                self._clear_history(name)
                with suppress(FileNotFoundError):
                    self._reader.delete(self._key(name))
        if existed:
            with commit:
                pass
        self._clear_history(name)  # which an upload may have added to meanwhile
        return existed

    def _clear_history(self, name: str) -> None:
        if self.history:
            self.history.clear(name)

    def _keep_earlier(self, name: str, digest: str) -> list[str]:
        return self.history.before_replacing(name, digest) if self.history else []

    def _overwrite(self, name: str, pieces: Sequence[Bytes], digest: str) -> list[str]:
        size = sum(map(len, pieces))
        if self.history and size <= LARGEST_SWAP:
            # Replace only what we have kept: another upload may land meanwhile, and be lost.
            with suppress(GemmserveError, BaseError):  # the upload matters more, so it goes on
                return self._write_if(name, pieces, digest, Condition(None, None))
        stale = self._keep_earlier(name, digest)
        # An iterator is always sent in parts, which takes at least three requests.
        body = b"".join(pieces) if size <= PART else _in_parts(pieces)
        self._bucket.writer.put(
            self._key(name), body, chunk_size=PART, max_concurrency=_PARTS_AT_ONCE
        )
        return stale

    # A condition names digests, but S3's names an ETag. So we check the digest of the object that
    # is there, and have S3 make the change only if that object is still there.

    def _write_if(
        self, name: str, pieces: Sequence[Bytes], digest: str, condition: Condition
    ) -> list[str]:
        self._bucket.require_conditions("put")
        for _ in range(_ATTEMPTS):
            old = self._bucket.identify(self._head(name))
            condition.check(name, old.digest if old else None)
            stale = self._keep_earlier(name, digest)
            if self._bucket.put_if(self._key(name), pieces, old.etag if old else None):
                return stale
        raise _contended(name)

    def _remove_if(self, name: str, condition: Condition) -> bool:
        self._bucket.require_conditions("delete")
        for _ in range(_ATTEMPTS):
            if not (old := self._bucket.identify(self._head(name))):
                return False
            condition.check(name, old.digest)
            if self._bucket.delete_if(self._key(name), old.etag):
                return True
        raise _contended(name)

    def _key(self, name: str) -> str:
        return f"{self._kind}/{file_name(name)}"

    def _list(self) -> list[ObjectMeta]:
        """obstore gives up a whole listing for one key with `//` or `..`, so we pass those by."""
        try:
            objects = self._reader.list_with_delimiter(self._kind)["objects"]  # skips folders
        except InvalidPathError:  # `/` and `.` sort before the digits, where our keys start
            objects = self._reader.list(self._kind, offset=f"{self._kind}/0").collect()
        return [one for one in objects if FILE_NAME.fullmatch(one["path"].partition("/")[2])]

    def _head(self, name: str) -> ObjectMeta | None:
        return self._bucket.head(self._key(name))

    def _name_of(self, listed: ObjectMeta) -> str | None:
        if known := self._names.get(listed["path"]):  # read once: another listing may replace them
            return known
        found = self._bucket.identify(listed)
        return found.name if found else None


class _BucketVersions:
    def __init__(self, bucket: Bucket, kind: str) -> None:
        self._bucket = bucket
        self._kind = kind

    def stamps(self, name: str) -> list[str]:
        with s3.calling("list"):
            objects = self._bucket.reader.list_with_delimiter(str(history_folder(name)))["objects"]
        paths = (PurePosixPath(one["path"]) for one in objects)
        return [path.stem for path in paths if path.suffix == SUFFIX]

    def digest(self, name: str, stamp: str | None) -> str | None:
        with s3.calling("get"):
            found = self._bucket.identify(self._bucket.head(self._key(name, stamp)))
        return found.digest if found else None

    def copy(self, name: str, stamp: str) -> None:
        source, target, writer = self._key(name, None), self._key(name, stamp), self._bucket.writer
        with suppress(FileNotFoundError):  # it has just been deleted
            if writer.head(source)["size"] <= LARGEST_COPY:
                writer.copy(source, target)
                return
            with store_errors(), tempfile.TemporaryFile() as file:
                if self._bucket.copies.download(source, file) is not None:
                    file.seek(0)
                    writer.put(target, file, chunk_size=PART)

    def open(self, name: str, stamp: str) -> Record | None:
        return self._bucket.read(name, self._key(name, stamp))

    def drop(self, name: str, stamp: str) -> None:
        with s3.calling("delete"), suppress(FileNotFoundError):
            self._bucket.reader.delete(self._key(name, stamp))

    def _key(self, name: str, stamp: str | None) -> str:
        return str(history_path(name, stamp)) if stamp else f"{self._kind}/{file_name(name)}"


def _put_if(client: S3Store, key: str, pieces: Sequence[Bytes], etag: str | None) -> bool:
    with suppress(AlreadyExistsError, PreconditionError):
        # obstore has no conditional upload in parts, so this is one request.
        client.put(key, iter(pieces), mode={"e_tag": etag} if etag else "create")
        return True
    return False


def _contended(name: str) -> GemmserveError:
    return GemmserveError(f"{name} is being changed by others; try again", "replaced")


def _version(meta: ObjectMeta) -> str:
    """Some servers quote an ETag in a header and not in a listing."""
    return (meta["e_tag"] or str(meta["last_modified"])).strip('"')


def _in_parts(pieces: Sequence[Bytes]) -> Iterator[Bytes]:
    for piece in pieces:
        for start in range(0, len(piece), PART):
            yield memoryview(piece)[start : start + PART]
