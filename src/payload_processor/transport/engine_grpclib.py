"""The reference engine: grpclib on an asyncio loop that trio-asyncio runs inside Trio.

grpclib does the connection and the call's life cycle, and each handler runs as a Trio task. grpclib has no
bound on what a call holds and no graceful shutdown, so both are added here, one level below its `Server`.
"""

import asyncio
import asyncio.selector_events
import asyncio.sslproto
import functools
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import grpclib.const
import grpclib.protocol
import grpclib.server
import grpclib.utils
import h2.config
import h2.errors
import h2.events
import h2.exceptions
import h2.settings
import trio
import trio_asyncio
from grpclib.config import Configuration
from grpclib.encoding.base import CodecBase
from grpclib.events import _DispatchServerEvents
from grpclib.exceptions import GRPCError
from hyperframe.frame import GoAwayFrame, SettingsFrame

from payload_processor.telemetry import logs
from payload_processor.transport import flow, framing, serving
from payload_processor.transport.interface import Call, Method, ServerOptions
from payload_processor.transport.sleeper import Sleeper

_Stream = grpclib.server.Stream[bytes, bytes]

# From Python 3.12 `current_task` is written in C, and finds trio-asyncio's loop only if it is given it.
vars(grpclib.utils)["_current_task"] = lambda: asyncio.current_task(asyncio.get_running_loop())

# Each read is copied five times before a call has it, so asyncio's 256 KiB would add a megabyte to an upload.
_READ_BYTES = 96 << 10
vars(asyncio.sslproto)["SSLProtocol"].max_size = _READ_BYTES
vars(asyncio.selector_events)["_SelectorTransport"].max_size = _READ_BYTES

# grpclib accepts no smaller window than HTTP/2's default, and h2 drops a connection whose peer used that
# before it heard of a smaller one. So they go on believing in it, and only the peer is told ours.
_BELIEVED_WINDOW = 65_535
# h2 would remember 65,536, which take 8 MiB for each connection.
_CLOSED_STREAMS_KEPT = 1024
# A call lets others run after writing this much.
_BYTES_PER_TURN = 256 << 10
# The connection's window is reopened in steps of this size.
_CONNECTION_CREDIT = 1 << 20
# A window cannot pass 2 GiB, so a longer message comes in steps of this size.
_MOST_WANTED = 1 << 30
# grpclib keeps a call's headers three times over, and needs only these.
_NEEDED_HEADERS = frozenset({":method", ":path", "content-type", "te", "grpc-timeout"})
_HIGHEST_STREAM_ID = (1 << 31) - 1
_CONFIGURATION = Configuration(
    http2_connection_window_size=flow.CONNECTION_WINDOW, http2_stream_window_size=_BELIEVED_WINDOW
).__for_server__()
_H2_CONFIGURATION = h2.config.H2Configuration(client_side=False, header_encoding="latin-1")


async def serve(
    listeners: Sequence[trio.SocketListener],
    methods: Mapping[str, Method[Any, Any]],
    options: ServerOptions,
    stop: trio.Event,
) -> None:
    async def run_call(method: Method[Any, Any], stream: _Stream) -> None:
        try:
            await method.handle(_Call(method, stream, allowance))
        except Exception as error:
            failure = serving.failure_status(error)
            raise GRPCError(grpclib.const.Status(failure.status), failure.message) from None

    handlers = {
        path: grpclib.const.Handler(
            functools.partial(trio_asyncio.trio_as_aio(run_call), method),
            grpclib.const.Cardinality.STREAM_STREAM,
            bytes,
            bytes,
        )
        for path, method in methods.items()
    }

    async def serve_connection(peer: socket.socket) -> None:
        tls = options.tls() if options.tls else None
        transport, protocol = await trio_asyncio.aio_as_trio(loop.connect_accepted_socket)(
            lambda: _Protocol(_Calls(handlers, options.max_message_bytes), _CONFIGURATION, _H2_CONFIGURATION),
            socket.socket(fileno=peer.detach()),
            ssl=tls,
            ssl_handshake_timeout=serving.HANDSHAKE_SECONDS if tls else None,
        )
        try:
            with protocol.handler.lifetime:
                await stop.wait()
                await _drain(transport, protocol.handler)
        finally:
            transport.abort()

    async with trio_asyncio.open_loop() as loop, flow.open_allowance(options) as allowance:
        loop.set_exception_handler(_report)
        await serving.serve_connections(listeners, serve_connection, options, stop)


async def _drain(transport: asyncio.Transport, calls: "_Calls") -> None:
    # The frames bypass h2, which would refuse to send anything more after a GOAWAY.
    transport.write(GoAwayFrame(last_stream_id=_HIGHEST_STREAM_ID).serialize())
    await trio.sleep(serving.GOAWAY_GRACE_SECONDS)
    calls.refusing = True
    transport.write(GoAwayFrame(last_stream_id=calls.last_stream_id).serialize())
    await trio_asyncio.aio_as_trio(calls.wait_finished)()
    await trio.sleep(serving.LINGER_SECONDS)


class _Protocol(grpclib.protocol.H2Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # HTTP/2 says to ignore frames of unknown types. grpclib would drop the connection.
        self.processor.processors[h2.events.UnknownFrameReceived] = lambda event: None
        # h2 drops a connection with over 100 calls, and Envoy may open more before it hears of a limit.
        session = self.connection._connection
        session.update_settings(
            {h2.settings.SettingCodes.MAX_CONCURRENT_STREAMS: flow.MAX_CALLS_PER_CONNECTION}
        )
        session.local_settings.acknowledge()
        cast(Any, session._closed_streams)._size_limit = _CLOSED_STREAMS_KEPT
        self.connection.flush()
        window = SettingsFrame(settings={SettingsFrame.INITIAL_WINDOW_SIZE: flow.STREAM_WINDOW})
        cast(asyncio.Transport, transport).write(window.serialize())

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # The connection's window is never the limit, so it reopens whether or not calls take their bytes.
        session = self.connection._connection
        spent = flow.CONNECTION_WINDOW - session.inbound_flow_control_window
        if spent > _CONNECTION_CREDIT and not self.connection.is_closing():
            session.increment_flow_control_window(spent)
            self.connection.flush()


def _report(loop: object, context: dict[str, Any]) -> None:
    """In place of asyncio's own report, which is not JSON."""
    logs.named("grpc").error("A connection failed", context.get("exception") or context["message"])


class _Bytes(CodecBase):
    """Leaves messages as they are, because each method brings its own codec."""

    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


class _Calls(grpclib.protocol.AbstractHandler):
    """One connection's calls. grpclib tells it when one opens or is reset, and when the connection ends."""

    def __init__(self, handlers: dict[str, grpclib.const.Handler], max_message_bytes: int) -> None:
        self.lifetime = trio.CancelScope()
        self.refusing = False
        self.last_stream_id = 0
        self._handlers = handlers
        self._limit = max_message_bytes
        self._dispatch = _DispatchServerEvents()
        self._unheard = asyncio.Event()
        self._tasks: dict[grpclib.protocol.Stream, asyncio.Task[None]] = {}

    def accept(
        self,
        stream: grpclib.protocol.Stream,
        headers: list[tuple[str, str]],
        release_stream: Callable[[], None],
    ) -> None:
        if self.refusing:
            if stream.closable:
                stream.reset_nowait(h2.errors.ErrorCodes.REFUSED_STREAM)
            release_stream()
            return

        def finished(_: object) -> None:
            # Not left to `request_handler`, which never starts if the reset comes with the headers.
            del self._tasks[stream]
            release_stream()
            # A call that failed stays in a cycle until the garbage collector runs.
            cast(_Inbox, stream.buffer).deframer.discard()

        self.last_stream_id = stream.id or 0
        headers = [header for header in headers if header[0] in _NEEDED_HEADERS]
        # Only a client waits for these, and each takes a kilobyte.
        stream.headers_received = stream.trailers_received = self._unheard
        self._tasks[stream] = asyncio.create_task(
            grpclib.server.request_handler(
                self._handlers, stream, headers, _Bytes(), None, self._dispatch, lambda: None
            )
        )
        self._tasks[stream].add_done_callback(finished)
        stream.buffer = cast(grpclib.protocol.Buffer, _Inbox(self._tasks[stream].cancel, self._limit))

    def cancel(self, stream: grpclib.protocol.Stream) -> None:
        self._tasks[stream].cancel()

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self.lifetime.cancel()

    async def wait_finished(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values())


class _Inbox:
    """In place of grpclib's buffer, which keeps each frame of a message and then joins them in a copy."""

    __slots__ = ("cancel_call", "deframer", "ended", "reader", "wanted")

    def __init__(self, cancel_call: Callable[[], object], max_message_bytes: int) -> None:
        self.cancel_call = cancel_call
        self.deframer = framing.Deframer(max_message_bytes)
        self.ended = False
        self.reader = Sleeper()
        # The reader is woken after this many more bytes.
        self.wanted = 0

    def add(self, data: bytes, ack_size: int) -> None:
        self.deframer.feed(data)
        self.wanted -= len(data)
        # Padding uses up the window without bringing the message nearer, so the reader must reopen it.
        if self.wanted <= 0 or ack_size > len(data):
            self.reader.wake()

    def eof(self) -> None:
        self.ended = True
        self.reader.wake()

    def unacked_size(self) -> int:
        return 0


class _Call(Call[Any, Any]):
    __slots__ = ("_allowance", "_in_hand", "_inbox", "_method", "_stream", "_unpaused", "_wire")

    def __init__(self, method: Method[Any, Any], stream: _Stream, allowance: flow.Allowance) -> None:
        self._method = method
        self._stream, self._wire = stream, stream._stream
        self._inbox = cast(_Inbox, self._wire.buffer)
        self._allowance = allowance
        # The size of the last message received, and the bytes written since others last had a turn.
        self._in_hand = self._unpaused = 0

    async def receive(self) -> Any:
        """Nothing leaves the inbox until a whole message does, so being cancelled loses nothing."""
        inbox, deframer = self._inbox, self._inbox.deframer
        while (message := deframer.take()) is None:
            if inbox.ended:
                if deframer.held:
                    raise framing.truncated()
                return None
            if deframer.announced > flow.SMALL_MESSAGE:
                async with self._allowance.share(deframer.announced):
                    deframer.reserve()
                    await self._fill()
            else:
                await self._fill()
        self._in_hand = len(message)
        return self._method.read(message)

    async def _fill(self) -> None:
        """Wait until the deframer has what it is missing, or the peer has sent its last."""
        inbox = self._inbox
        while (missing := inbox.deframer.missing) > 0 and not inbox.ended:
            inbox.wanted = min(missing, _MOST_WANTED)
            self._open_window(inbox.wanted)
            await inbox.reader.sleep()

    def _open_window(self, missing: int) -> None:
        """Let the peer send the missing bytes in one round trip, and no more than a window beyond them."""
        wire = self._wire
        if wire.id and wire.closable:
            session = wire._h2_connection
            window = session.streams[wire.id].inbound_flow_control_window
            window -= _BELIEVED_WINDOW - flow.STREAM_WINDOW
            if window < missing + flow.STREAM_WINDOW // 2:
                session.increment_flow_control_window(missing + flow.STREAM_WINDOW - window, wire.id)
                wire.connection.flush()

    async def send(self, message: Any) -> None:
        in_pieces = self._method.encode_in_pieces
        try:
            if not self._stream._send_initial_metadata_done:
                await trio_asyncio.aio_as_trio(self._stream.send_initial_metadata)()
            if pieces := in_pieces and in_pieces(message):
                # The handler has counted these already.
                for piece in framing.frame_pieces(pieces):
                    await self._write(memoryview(piece), 0)
            else:
                data = framing.frame(self._method.encode(message))
                await self._write(memoryview(data), len(data))
        except h2.exceptions.ProtocolError:
            # The stream or the connection is closed, so this task's cancellation is on its way.
            await trio.sleep_forever()

    async def _write(self, data: memoryview, held: int) -> None:
        """grpclib's own `send_data` would not tell when it waits for a peer that has stopped reading."""
        wire = self._wire
        session, stream_id = wire._h2_connection, wire.id or 0
        while data:
            if not wire.closable:
                await trio.sleep_forever()
            elif not wire.connection.write_ready.is_set():
                await trio_asyncio.aio_as_trio(wire.connection.write_ready.wait)()
            elif (window := session.local_flow_control_window(stream_id)) <= 0:
                await self._stall(held)
            elif self._unpaused > _BYTES_PER_TURN:
                self._unpaused = 0
                await trio.lowlevel.checkpoint()
            else:
                size = min(len(data), window, session.max_outbound_frame_size)
                session.send_data(stream_id, bytes(data[:size]))
                wire.connection.flush()
                data = data[size:]
                self._unpaused += size

    async def _stall(self, held: int) -> None:
        """Wait for the peer's window to open."""
        wire = self._wire
        # A huge message is a whole body, which the handler has counted already.
        self._allowance.stall(self._reset, flow.STREAM_WINDOW + min(self._in_hand, flow.HUGE_MESSAGE) + held)
        try:
            wire.window_updated.clear()
            await trio_asyncio.aio_as_trio(wire.window_updated.wait)()
        finally:
            self._allowance.resume(self._reset)

    def _reset(self) -> None:
        if self._wire.closable:
            self._wire.reset_nowait(h2.errors.ErrorCodes.ENHANCE_YOUR_CALM)
        self._inbox.cancel_call()
