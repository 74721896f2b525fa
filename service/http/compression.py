"""Bodies in gzip and deflate."""

from __future__ import annotations

import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial

from gemmserve.engine.errors import GemmserveError, shorten
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service.pipeline.call import Call
from gemmserve.service.pipeline.threads import Work
from gemmserve.service.wire.reply import Reply

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}  # they name the format
_INFLATED_IN_PLACE, _INFLATED_AT_ONCE = 1 << 16, 1 << 20  # bytes
_COST = 32  # of compressing a byte, over that of decoding one of text
_ALWAYS_ASK_FOR_GZIP = (b"Go-http-client", b"okhttp")


def check_coding(coding: bytes) -> None:
    if coding not in _WINDOW_BITS:
        name = shorten(coding.decode("latin-1"), 60)
        message = f"a body that is compressed as {name} is not understood; use gzip or deflate"
        raise GemmserveError(message, "unsupported_encoding")


async def inflated(
    chunks: AsyncIterator[Bytes], coding: bytes, call: Call, check_size: Callable[[int], None]
) -> AsyncIterator[Bytes]:
    """Each piece is small, and passes `check_size` with all before it, before the next is made."""
    stream, size, is_first = zlib.decompressobj(_WINDOW_BITS[coding]), 0, True
    async for data in chunks:
        while data:
            if stream.eof:  # gzip files may be joined
                stream = zlib.decompressobj(_WINDOW_BITS[coding])
            try:
                if is_first:
                    piece = stream.decompress(data, _INFLATED_IN_PLACE)
                else:
                    work = partial(stream.decompress, data, _INFLATED_AT_ONCE)
                    piece = await call.offload(Work.CODEC, work, accepted=True)
            except zlib.error:
                raise _unreadable(coding, "check its Content-Encoding") from None
            data, is_first = stream.unused_data if stream.eof else stream.unconsumed_tail, False
            check_size(size := size + len(piece))
            yield piece
    if not stream.eof:
        raise _unreadable(coding, "it is cut short")


def asked_coding(path: str, fields: Mapping[bytes, bytes]) -> bytes | None:
    """Compressing takes longer than sending on most networks, so it needs a deliberate request.

    Triton's clients make one by naming a single coding. Most others list several unasked. Go's,
    and so the proxies that are written in it, and OkHttp name gzip alone.
    """
    coding = fields.get(b"accept-encoding", b"").lower()
    if coding not in _WINDOW_BITS or not path.startswith("/v2/models/"):
        return None
    is_habit = fields.get(b"user-agent", b"").startswith(_ALWAYS_ASK_FOR_GZIP)
    may_be_unasked = coding == b"gzip" and (is_habit or b"x-forwarded-for" in fields)
    return None if may_be_unasked and b"content-encoding" not in fields else coding


async def compressed(reply: Reply, coding: bytes, call: Call) -> Reply:
    """Finished work is never refused, so without the memory for this it stays as it is."""

    def compress() -> list[bytes]:
        stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[coding])
        return [*map(stream.compress, reply.pieces), stream.flush()]

    try:
        call.reserve(reply.size)
    except GemmserveError:
        return reply
    pieces = await call.convert(compress, text=_COST * reply.size, accepted=True)
    smaller = Reply(pieces, reply.media_type, reply.status_code)
    smaller.raw_headers += reply.raw_headers[len(smaller.raw_headers) :]
    smaller.raw_headers += [(b"content-encoding", coding), (b"vary", b"Accept-Encoding")]
    return smaller


def _unreadable(coding: bytes, reason: str) -> GemmserveError:
    return GemmserveError(f"the body is not valid {coding.decode()}; {reason}", "unreadable")
