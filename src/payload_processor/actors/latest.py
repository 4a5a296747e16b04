"""A channel that keeps only the latest value. One task sends immutable values; any task may receive."""

import contextlib
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Latest(Generic[T]):
    """The sending end. Sending never waits: a value that nobody took yet is replaced."""

    def __init__(self, initial: T) -> None:
        self._value = initial
        self._slots: list[tuple[trio.MemorySendChannel[T], LatestReceiver[T]]] = []

    @property
    def last_sent(self) -> T:
        """For the sender, when it takes up its work again after a crash."""
        return self._value

    def subscribe(self) -> "LatestReceiver[T]":
        """A receiving end that starts at the value last sent. It lasts as long as this sender."""
        send, receive = trio.open_memory_channel[T](1)
        receiver = LatestReceiver(receive, self._value)
        self._slots.append((send, receiver))
        return receiver

    def send(self, value: T) -> None:
        self._value = value
        for send, receiver in self._slots:
            with contextlib.suppress(trio.WouldBlock):
                receiver._channel.receive_nowait()
            send.send_nowait(value)
            receiver._rung = True


class LatestReceiver(Generic[T]):
    def __init__(self, channel: trio.MemoryReceiveChannel[T], value: T) -> None:
        self._channel = channel
        self._value = value
        # Set by each send. Every request asks for the value, and asking an empty channel costs an exception.
        self._rung = False

    def current(self) -> T:
        """The latest value, without a trip through the scheduler."""
        if self._rung:
            self._rung = False
            with contextlib.suppress(trio.WouldBlock):
                self._value = self._channel.receive_nowait()
        return self._value

    async def changed(self) -> T:
        """Wait for a value that this end has not yet given out. One task at a time may wait."""
        self._value = await self._channel.receive()
        return self._value
