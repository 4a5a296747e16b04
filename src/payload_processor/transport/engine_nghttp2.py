"""The tuned engine: gRPC over libnghttp2, straight on Trio.

A connection has one reader and one writer, and each call has a task. The reader puts bytes in a call's
buffer and never waits for it; calls queue replies in the HTTP/2 session, and the writer sends all that
one turn of the scheduler queued in one system call. `receive` and `send` pass through the scheduler only
when they have to wait. flow.py has the flow-control policy.
"""

import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import ngh2
import trio
from ngh2 import DataReceived, RequestReceived, StreamClosed, StreamReset

from payload_processor.transport import flow, framing, serving
from payload_processor.transport.framing import PREFIX_BYTES, Deframer
from payload_processor.transport.interface import Call, GrpcError, Method, Pieces, ServerOptions, Status
from payload_processor.transport.scopes import Scopes
from payload_processor.transport.sleeper import Sleeper
from payload_processor.transport.wire import TlsWire, Wire

# Envoy ends every finished call with RST_STREAM, which nghttp2's default limit takes for an attack.
_UNLIMITED = (1 << 62, 1 << 30)
_CONFIGURATION = ngh2.Configuration(
    auto_window_update=False, stream_reset_rate_limit=_UNLIMITED, glitch_rate_limit=_UNLIMITED
)
_SETTINGS = {
    ngh2.Setting.INITIAL_WINDOW_SIZE: flow.STREAM_WINDOW,
    ngh2.Setting.MAX_CONCURRENT_STREAMS: flow.MAX_CALLS_PER_CONNECTION,
}
# A call waits to send while more than this of its own is unsent,
_CALL_BACKLOG = 256 << 10
# or while any is, once the whole connection has this much.
_CONNECTION_BACKLOG = 4 << 20
_WRITE_BYTES = 256 << 10
# A call that has queued more lets the writer run, as a write is copied three times on its way to the socket.
_TURN_BYTES = 96 << 10
_PIECE_BYTES = 64 << 10
# A window cannot pass 2 GiB. A call that was lent this much goes on with the usual window alone.
_MOST_LENT = 1 << 30
# Each whole message that a call keeps is an object, which for a tiny one costs many times its bytes.
_MOST_READY = 8
# A call that waits for a message reopens its window once this much of it is used.
_ACKNOWLEDGED_AT = flow.STREAM_WINDOW // 4

# The HTTP/2 error that gRPC reads as RESOURCE_EXHAUSTED.
_ENHANCE_YOUR_CALM = 0xB

_RESPONSE_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_OK = ((b"grpc-status", b"0"),)
# Signed, so that a frame too short for any prefix gets one that it cannot start with.
_prefix_of = struct.Struct(">xi").pack


async def serve(
    listeners: Sequence[trio.SocketListener],
    methods: Mapping[str, Method[Any, Any]],
    options: ServerOptions,
    stop: trio.Event,
) -> None:
    by_path = {path.encode(): method for path, method in methods.items()}

    async def serve_connection(peer: socket.socket) -> None:
        wire = Wire(peer)
        if options.tls is not None:
            wire = TlsWire(peer, options.tls())
            with trio.move_on_after(serving.HANDSHAKE_SECONDS) as handshake:
                await wire.handshake()
            if handshake.cancelled_caught:
                return
        async with trio.open_nursery() as nursery:
            await _Connection(wire, by_path, options, allowance, nursery).run(stop)

    async with flow.open_allowance(options) as allowance:
        await serving.serve_connections(listeners, serve_connection, options, stop)


class _Connection:
    def __init__(
        self,
        wire: Wire,
        methods: Mapping[bytes, Method[Any, Any]],
        options: ServerOptions,
        allowance: flow.Allowance,
        nursery: trio.Nursery,
    ) -> None:
        self.options = options
        self.allowance = allowance
        self.session = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self.calls: dict[int, _Call] = {}
        self.writer = Sleeper()
        # Calls that wait to send, except those whose window is shut: a write cannot help them.
        self.backlogged: dict[int, _Call] = {}
        self.scopes = Scopes(nursery)
        self._wire = wire
        self._methods = methods
        self._nursery = nursery
        self._finished = False
        # The last read held a single frame, as it does for a token of a streamed response.
        self._alone = False
        # A peer opens all its calls with the same headers, so the last that were accepted are kept.
        self._accepted: tuple[tuple[bytes, bytes], ...] | None = None
        self._method: Method[Any, Any]

    async def run(self, stop: trio.Event) -> None:
        """Serve until the nursery is cancelled, which the reader and the writer do when they end."""
        self.session.initiate_connection(_SETTINGS)
        self.session.set_local_window_size(flow.CONNECTION_WINDOW)
        self._nursery.start_soon(self._read)
        self._nursery.start_soon(self._write)
        await stop.wait()
        with contextlib.suppress(ngh2.NGH2Error):  # The session may have ended by itself.
            self.session.send_shutdown_notice()
            self.writer.wake()
            await trio.sleep(serving.GOAWAY_GRACE_SECONDS)
            self.session.send_goaway()
            self.writer.wake()

    async def _read(self) -> None:
        session = self.session
        with contextlib.suppress(OSError, ngh2.NGH2Error):
            while True:
                pieces = await self._wire.receive()
                if self._finished:
                    continue
                for piece in pieces:
                    session.receive_data(piece)
                self._alone = self._dispatch() == 1
                if session.want_write:
                    self.writer.wake()
        self._close()

    async def _write(self) -> None:
        wire = self._wire
        with contextlib.suppress(OSError, ngh2.NGH2Error):
            while not self._finished:
                if wire.unsent:
                    await wire.flush()
                elif self._write_once():
                    await trio.lowlevel.checkpoint()
                else:
                    await self.writer.sleep()
            await wire.flush()
            wire.write(self.session.data_to_send())
            await wire.flush()
            wire.end_sending()
            await trio.sleep(serving.LINGER_SECONDS)
        self._close()

    def _write_once(self) -> bool:
        """Hand the socket what the session has ready. Returns whether the writer has more to do."""
        data = self.session.data_to_send(_WRITE_BYTES)
        if data:
            self._wire.write(data)
        self._dispatch()
        if self.backlogged:
            self._wake_senders()
        return (
            len(data) == _WRITE_BYTES or self.session.want_write or self._finished or bool(self._wire.unsent)
        )

    def write_reply(self) -> None:
        """The writer sends it with the replies of other calls. If none will come, that trip is saved."""
        if self._alone and self.writer.task is not None:
            self._alone = False
            try:
                if not self._write_once():
                    return
            except (OSError, ngh2.NGH2Error):
                self._close()
        self.writer.wake()

    def _wake_senders(self) -> None:
        for stream_id, call in list(self.backlogged.items()):
            if stream_id not in self.calls or not call.over_backlog():
                call.sender.wake()
            elif self.session.stream_remote_window_size(stream_id) > 0:
                continue
            else:
                call.stall()
            del self.backlogged[stream_id]

    def _close(self) -> None:
        self._abandon_calls()
        self._nursery.cancel_scope.cancel()

    def _abandon_calls(self) -> None:
        while self.calls:
            self.calls.popitem()[1].abandon()

    def _dispatch(self) -> int:
        """Act on the session's events, and count them."""
        calls, events = self.calls, self.session.events()
        for event in events:
            if type(event) is DataReceived:
                if (call := calls.get(event.stream_id)) is not None:
                    call.deliver(event.data, event.end_stream)
                else:
                    self.acknowledge(len(event.data), event.stream_id)
            elif type(event) is StreamReset:
                continue  # StreamClosed follows.
            elif type(event) is StreamClosed:
                if (call := calls.pop(event.stream_id, None)) is not None:
                    call.abandon()
                    # The connection's window gets back what the call never took.
                    self.acknowledge(call.unacknowledged, event.stream_id)
            elif type(event) is RequestReceived:
                if event.headers == self._accepted or self._accept(event):
                    calls[event.stream_id] = _Call(self, event.stream_id, self._method, event.end_stream)
            elif type(event) is ngh2.WindowUpdated:
                if (call := calls.get(event.stream_id)) and call.sender.task:
                    self.backlogged[event.stream_id] = call
            elif type(event) is ngh2.SettingsReceived:
                self.backlogged |= {key: call for key, call in calls.items() if call.sender.task}
            elif type(event) is ngh2.TrailersReceived:
                if call := calls.get(event.stream_id):
                    call.deliver(b"", True)
            elif type(event) is ngh2.ConnectionClosed:
                self._finished = True
                self._abandon_calls()
                self.writer.wake()
        return len(events)

    def _accept(self, request: RequestReceived) -> bool:
        """Find the call's method, or refuse it."""
        headers = dict(request.headers)
        method = self._methods.get(headers.get(b":path", b""))
        if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
            self._refuse(request.stream_id, ((b":status", b"415"),))
        elif method is None:
            unknown = GrpcError(Status.UNIMPLEMENTED, "Method not found")
            self._refuse(request.stream_id, _RESPONSE_HEADERS + _trailers(unknown))
        else:
            self._accepted, self._method = request.headers, method
            return True
        return False

    def _refuse(self, stream_id: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        with contextlib.suppress(ngh2.NGH2Error):  # The same read may have held the stream's reset.
            self.session.send_response(stream_id, headers, end_stream=True)

    def acknowledge(self, size: int, stream_id: int) -> None:
        # A session that no longer reads has ended, perhaps by the very read whose events are in hand.
        if size and self.session.want_read:
            self.session.acknowledge_received_data(size, stream_id)


class _Call(Call[Any, Any]):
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
        self, connection: _Connection, stream_id: int, method: Method[Any, Any], ended: bool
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
            trailers = _trailers(serving.failure_status(error))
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
            connection.session.send_response(self._id, _RESPONSE_HEADERS + trailers, end_stream=True)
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
            session.send_response(self._id, _RESPONSE_HEADERS)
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


def _trailers(error: GrpcError) -> tuple[tuple[bytes, bytes], ...]:
    message = quote(error.message, safe=" ", errors="replace").strip()
    return (b"grpc-status", b"%d" % error.status), (b"grpc-message", message.encode())
