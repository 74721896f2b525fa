"""One request and its answer, as an ASGI application receives and sends them."""

from __future__ import annotations

from starlette.types import Message
from uvicorn.server import ServerState

from gemmserve.engine.errors import GemmserveError
from gemmserve.engine.tensors.safetensors import Bytes
from gemmserve.service import heap
from gemmserve.service.http import framing
from gemmserve.service.http.stream import PROGRESS, Stream
from gemmserve.service.reply import JOINED_AT_MOST, Reply

_PIECE = 1 << 20  # bytes of a body that are handed over at once; the last piece may be double


class Cycle:
    def __init__(
        self, stream: Stream, head: framing.Head, server: ServerState, head_limit: int
    ) -> None:
        self.keep_alive = head.keep_alive
        self.answered = False
        self._left = head.length or 0  # bytes of a body of known length not yet asked for
        self._stream = stream
        self._server = server
        self._chunks = framing.Chunks(head_limit) if head.length is None else None
        self._bodiless = head.scope["method"] == "HEAD"
        self._owes_continue = head.expects_continue
        self._head = b""  # of the answer, until the start of its body can go with it
        self._received = False  # whether the application has had the end of the body
        stream.allow(stream.stall, PROGRESS)

    @property
    def in_body(self) -> bool:
        return not self._chunks.complete if self._chunks else self._left > 0

    async def receive(self) -> Message:
        """Raises `GemmserveError` if the body is broken or stalls."""
        stream = self._stream
        if self._received or stream.lost.is_set():
            stream.listen_for_the_end()
            await stream.lost.wait()
            return {"type": "http.disconnect"}
        if self._owes_continue:
            self._owes_continue = False
            stream.write(framing.write_head(100, []))
        try:
            body = await (self._next_chunks(self._chunks) if self._chunks else self._next_piece())
        except BaseException as error:
            self.keep_alive = False  # there is no telling where the next request starts
            if isinstance(error, EOFError):
                return {"type": "http.disconnect"}
            raise stalled("body", stream) if isinstance(error, TimeoutError) else error from None
        self._received = not self.in_body
        return {"type": "http.request", "body": body, "more_body": not self._received}

    async def send(self, message: Message) -> None:
        stream = self._stream
        if message["type"] == "http.response.start":
            self._head = self._head_of(message["status"], message["headers"])
            return
        if stream.congested:
            await stream.drain()
        head, self._head = self._head, b""
        body = b"" if self._bodiless else message.get("body", b"")
        if len(body) <= JOINED_AT_MOST:
            stream.write(head + body)
        else:
            stream.write(head)
            stream.write(body)
        self.answered = not message.get("more_body")

    def peek(self) -> bytes | None:
        """The whole body, if it has arrived and its answer could be written at once."""
        stream = self._stream
        ready = len(stream.unread) >= self._left and not (stream.congested or stream.lost.is_set())
        return stream.unread[: self._left] if ready else None

    def answer(self, reply: Reply) -> None:
        """A short answer, in place of `receive` and `send`."""
        self._left -= len(self._stream.take(self._left))
        head = self._head_of(reply.status_code, reply.raw_headers)
        self._stream.write(b"".join([head, *reply.pieces]))
        self.answered = True

    async def skip_body(self) -> None:
        """What the application did not ask for."""
        if self._left:
            await self._stream.skip(self._left)
            self._left = 0

    async def _next_piece(self) -> Bytes:
        size = self._left if self._left <= 2 * _PIECE else _PIECE
        piece: Bytes
        if size <= len(self._stream.unread):
            piece = self._stream.take(size)
        else:
            await self._stream.fill(piece := heap.untouched(size))
        self._left -= size
        return piece

    async def _next_chunks(self, chunks: framing.Chunks) -> bytes:
        stream = self._stream
        while not stream.unread:
            await stream.more()
        body = chunks.decode(stream.take(len(stream.unread)))
        self.keep_alive &= not chunks.overran
        return body

    def _head_of(self, status: int, own_headers: framing.Headers) -> bytes:
        headers = [*self._server.default_headers, *own_headers]
        # The rest of a body can be skipped only if its length is known, and it is sure to come.
        end_unknown = (self._chunks or self._owes_continue) and self.in_body
        if end_unknown or self._server.lame_duck or b"content-length" not in dict(headers):
            self.keep_alive = False
        return framing.write_head(status, headers, self.keep_alive)


def stalled(part: str, stream: Stream) -> GemmserveError:
    message = f"the request's {part} stalled for {stream.stall:g} s; send it again"
    return GemmserveError(message, "timeout")
