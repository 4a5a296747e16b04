"""One call of the tuned engine: its messages in and out, its window and its backlog.

The connection's reader puts bytes in the call's buffer and never waits for it. `receive` and `send` pass
through the scheduler only when they have to wait or have queued much. flow.py has the flow-control policy.
"""

import contextlib
import struct
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import ngh2
import trio

from payload_processor.transport import flow, framing, serving
from payload_processor.transport.framing import PREFIX_BYTES, Deframer
from payload_processor.transport.interface import Call, GrpcError, Method, Pieces
from payload_processor.transport.sleeper import Sleeper

if TYPE_CHECKING:
    from payload_processor.transport.engine_nghttp2 import Connection

# A call waits to send while more than this of its own is unsent,
_CALL_BACKLOG = 256 << 10
# or while any is, once the whole connection has this much.
_CONNECTION_BACKLOG = 4 << 20
# A call that has queued more lets the writer run, as a write is copied three times on its way to the socket.
_TURN_BYTES = 96 << 10
# A message in pieces is queued this much at a time.
_PIECE_BYTES = 64 << 10
# A window cannot pass 2 GiB. A call that was lent this much goes on with the usual window alone.
_MOST_LENT = 1 << 30
# Each whole message that a call keeps is an object, which for a tiny one costs many times its bytes.
_MOST_READY = 8
# A call that waits for a message reopens its window once this much of it is used.
_ACKNOWLEDGED_AT = flow.STREAM_WINDOW // 4

# The HTTP/2 error that gRPC reads as RESOURCE_EXHAUSTED.
_ENHANCE_YOUR_CALM = 0xB

RESPONSE_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_OK = ((b"grpc-status", b"0"),)
# Signed, so that a frame too short for any prefix gets one that it cannot start with.
_prefix_of = struct.Struct(">xi").pack


class TunedCall(Call[Any, Any]):
    __slots__ = (
        "_abandoned",
        "_connection",
        "_deframer",
        "_half_closed",
        "_handle",
        "_id",
        "_in_hand",
        "_lent",
        "_limit",
        "_method",
        "_ready",
        "_receiver",
        "_responded",
        "_scope",
        "_streaming_in",
        "_waiting",
        "sender",
        "unacknowledged",
    )

    def __init__(
        self, connection: "Connection", stream_id: int, method: Method[Any, Any], ended: bool
    ) -> None:
        self._connection = connection
        self._id = stream_id
        self._method = method
        # What the next task is to run. None while there is a task.
        self._handle: Callable[[Call[Any, Any]], Awaitable[None]] | None = method.handle
        self._limit = connection.options.max_message_bytes
        # Messages that each came as one frame, and after them any other bytes.
        self._ready: list[bytes] = []
        self._deframer: Deframer | None = None
        self._receiver = Sleeper()
        self.sender = Sleeper()
        self.unacknowledged = self._lent = 0
        # The size of a message in hand that is outside the window.
        self._in_hand = 0
        self._half_closed = ended
        self._abandoned = self._responded = self._streaming_in = self._waiting = False
        # None while there is no task, and once it has been cancelled.
        self._scope: trio.CancelScope | None = connection.scopes.start(self._run)

    async def _run(self) -> None:
        trailers: tuple[tuple[bytes, bytes], ...] = _OK
        handle, self._handle = self._handle, None
        try:
            # Its reset may have come in the same read as its headers.
            if handle is not None and not self._abandoned:
                await handle(self)
        except Exception as error:
            trailers = trailers_for(serving.failure_status(error))
        if self._scope is not None:
            self._connection.scopes.give_back(self._scope)
            self._scope = None
        if self._handle is None and not self._abandoned:
            self._finish(trailers)

    def _finish(self, trailers: tuple[tuple[bytes, bytes], ...]) -> None:
        connection = self._connection
        del connection.calls[self._id]
        self._acknowledge()
        if self._responded:
            connection.session.send_trailers(self._id, trailers)
        else:
            connection.session.send_response(self._id, RESPONSE_HEADERS + trailers, end_stream=True)
        connection.writer.wake()

    async def hand_over(self, rest: Callable[[Call[Any, Any]], Awaitable[None]]) -> None:
        if self._ready or self._half_closed or (self._deframer and self._deframer.held):
            await rest(self)
            return
        self._handle = rest
        if self.unacknowledged >= _ACKNOWLEDGED_AT:
            self._acknowledge()

    def deliver(self, data: bytes, end: bool) -> None:
        """Called by the reader. The handler is woken only when there is something for it to do."""
        size = len(data)
        self.unacknowledged += size
        self._half_closed = end
        deframer, ready = self._deframer, self._ready
        message = data.removeprefix(_prefix_of(size - PREFIX_BYTES))
        if deframer is None and len(message) < size <= self._limit and len(ready) < _MOST_READY:
            ready.append(message)
        else:
            deframer = self._deframer = deframer or Deframer(self._limit)
            deframer.feed(data)
        if self._receiver.task is not None:
            if deframer is None or end or deframer.missing <= 0:
                self._receiver.wake()
            elif self._streaming_in:
                self._acknowledge()
        elif self._scope is None and self._handle is not None and not self._abandoned:
            self._scope = self._connection.scopes.start(self._run)

    def abandon(self) -> None:
        """The peer reset the stream, or the connection is gone."""
        self._abandoned = True
        if self._scope is None:
            return
        if self._receiver.task is not None and self._deframer is None and self._method.ends_with_input:
            self._half_closed = True
            self._receiver.wake()
        else:
            self._scope.cancel()
            self._scope = None

    def poll(self) -> Any:
        if self._ready:
            return self._method.decode(self._ready.pop(0))
        if self._deframer is None or (message := self._deframer.take()) is None:
            return None
        self._in_hand = len(message)
        return self._method.read(message)

    async def receive(self) -> Any:
        while not self._ready:
            deframer = self._deframer
            if deframer is None:
                if self._half_closed:
                    return None
                if self.unacknowledged < _ACKNOWLEDGED_AT:
                    await self._receiver.sleep()
                else:
                    await self._await_rest()
            elif (message := deframer.take()) is not None:
                self._in_hand = len(message)
                return self._method.read(message)
            elif not deframer.held:
                self._deframer, self._in_hand = None, 0
            elif self._half_closed:
                raise framing.truncated()
            elif deframer.announced > flow.SMALL_MESSAGE:
                await self._await_large_message(deframer)
            else:
                await self._await_rest()
        return self._method.decode(self._ready.pop(0))

    async def _await_rest(self) -> None:
        """Keep the window open until the message in hand, or the next one's prefix, is complete."""
        self._acknowledge()
        self._streaming_in = True
        try:
            await self._receiver.sleep()
        finally:
            self._streaming_in = False

    async def _await_large_message(self, deframer: Deframer) -> None:
        async with self._connection.allowance.share(deframer.announced):
            if deframer.missing > 0 and not self._half_closed:
                deframer.reserve()
                self._lend_window(deframer.missing)
                await self._await_rest()

    def _lend_window(self, size: int) -> None:
        """Let the peer send `size` bytes beyond the usual window, once, so that they take one round trip.

        nghttp2 can only resize a window. Widening sends the credit, and narrowing again keeps it from being
        renewed; but nghttp2 takes all earlier narrowings out of the next widening, so those are added.
        """
        if self._abandoned or self._lent + size > _MOST_LENT:
            return
        session = self._connection.session
        usual = session.local_settings[ngh2.Setting.INITIAL_WINDOW_SIZE]
        credit = usual + size - session.stream_local_window_size(self._id)
        if credit > 0:
            self._lent += credit
            session.set_local_window_size(usual + self._lent, stream_id=self._id)
            session.set_local_window_size(usual, stream_id=self._id)

    def _acknowledge(self) -> None:
        if self._abandoned:
            return
        connection = self._connection
        connection.acknowledge(self.unacknowledged, self._id)
        self.unacknowledged = 0
        if connection.session.want_write:
            connection.writer.wake()

    async def send(self, message: Any) -> None:
        in_pieces = self._method.encode_in_pieces
        if pieces := in_pieces and in_pieces(message):
            await self.send_small(())
            await self._send_pieces(pieces)
        else:
            await self.send_small((message,))

    async def send_small(self, messages: Sequence[Any]) -> None:
        connection = self._connection
        session = connection.session
        if session.queued_body_size() > _TURN_BYTES:
            await self._await_room()
        if self._abandoned:
            self.abandon()
            await trio.lowlevel.checkpoint()
            return  # Only a shielded handler gets here, and its messages have nowhere to go.
        data, encode = b"", self._method.encode
        for message in messages:
            encoded = encode(message)
            data += _prefix_of(len(encoded)) + encoded
        if not self._responded:
            self._responded = True
            session.send_response(self._id, RESPONSE_HEADERS)
        if data:
            session.send_data(self._id, data)
        connection.write_reply()

    async def _send_pieces(self, pieces: Pieces) -> None:
        """The session copies what it is given, so it gets a little at a time."""
        for piece in framing.frame_pieces(pieces):
            view = memoryview(piece)
            for start in range(0, len(view), _PIECE_BYTES):
                await self._await_room()
                if self._abandoned:
                    return
                self._connection.session.send_data(self._id, bytes(view[start : start + _PIECE_BYTES]))
                self._connection.writer.wake()

    async def _await_room(self) -> None:
        if self._connection.session.queued_body_size(self._id) > _TURN_BYTES:
            await trio.lowlevel.checkpoint()
        self._waiting = True
        try:
            while not self._abandoned and self.over_backlog():
                self._connection.backlogged[self._id] = self
                if self._connection.session.stream_remote_window_size(self._id) <= 0:
                    self.stall()
                await self.sender.sleep()
        finally:
            self._connection.allowance.resume(self._reset)
            self._waiting = False

    def stall(self) -> None:
        """The call waits to send and its window is shut."""
        connection = self._connection
        if self._abandoned or not self._waiting:
            return
        # A huge message is a whole body, which the handler has counted already.
        in_hand = min(self._in_hand, flow.HUGE_MESSAGE)
        size = flow.STREAM_WINDOW + in_hand + connection.session.queued_body_size(self._id)
        connection.allowance.stall(self._reset, size)

    def _reset(self) -> None:
        if not self._abandoned:
            with contextlib.suppress(ngh2.NGH2Error):  # Its session may just have ended.
                self._connection.session.reset_stream(self._id, _ENHANCE_YOUR_CALM)
            self._connection.writer.wake()
            self.abandon()

    def over_backlog(self) -> bool:
        session = self._connection.session
        crowded = session.queued_body_size() > _CONNECTION_BACKLOG
        return session.queued_body_size(self._id) > (0 if crowded else _CALL_BACKLOG)


def trailers_for(error: GrpcError) -> tuple[tuple[bytes, bytes], ...]:
    message = quote(error.message, safe=" ", errors="replace").strip()
    return (b"grpc-status", b"%d" % error.status), (b"grpc-message", message.encode())
