"""The shortcuts that make a short call cheap must not show: reused scopes, handing over, and quiet resets."""

import pytest
import trio

from payload_processor.transport.interface import Method
from payload_processor.transport.scopes import Scopes
from tests.support.grpc_client import connect, framed


async def test_a_reset_cancels_only_its_own_call_whatever_calls_came_before(serve):
    cancelled = []

    async def handle(call):
        name = await call.receive()
        await call.send(name)
        try:
            while name.startswith(b"long") and (message := await call.receive()):
                await call.send(message)
        except trio.Cancelled:
            cancelled.append(name)
            raise

    async def begin(name):
        call = client.open("/test/handle")
        await call.send(name)
        assert await call.receive() == name
        return call

    async with serve(handle) as server, connect(server.port) as client:
        for turn in range(3):
            for short in [await begin(b"short") for _ in range(4)]:
                assert await short.status() == (0, "")
            calls = [await begin(b"long%d" % n) for n in range(4)]
            calls.pop(turn).reset()
            for call in calls:
                await call.send(b"still here")
                assert await call.receive() == b"still here"
                call.half_close()
                assert await call.status() == (0, "")
        assert cancelled == [b"long0", b"long1", b"long2"]


@pytest.mark.parametrize("early", [False, True], ids=["later", "at once"])
async def test_messages_after_a_hand_over_reach_the_heir_in_order(serve, early):
    async def heir(call):
        while (message := await call.receive()) is not None:
            await call.send(b"heir " + message)

    async def handle(call):
        await call.send(await call.receive())
        await call.hand_over(heir)

    names = [b"%d" % n for n in range(20)]
    async with serve(handle) as server, connect(server.port) as client:
        call = client.open("/test/handle")
        await call.send_raw(framed(b"first") + (framed(b"0") if early else b""))
        assert await call.receive() == b"first"
        for name in names[early:]:
            await call.send(name)
        assert [await call.receive() for _ in names] == [b"heir " + name for name in names]
        call.half_close()
        assert await call.status() == (0, "")


async def test_a_call_that_was_handed_over_stays_open_until_its_peer_ends_it(serve):
    async def heir(call):
        await call.receive()

    async def handle(call):
        await call.send(b"done")
        await call.hand_over(heir)

    async with serve(handle) as server, connect(server.port) as client:
        call = client.open("/test/handle")
        assert await call.receive() == b"done"
        await client.ping()
        assert not call.ended
        call.half_close()
        assert await call.status() == (0, "")


@pytest.mark.parametrize("waits_for", ["a message", "something else"])
async def test_a_reset_ends_a_handler_that_ends_with_its_input(serve, waits_for):
    ended = trio.Event()

    async def handle(call):
        try:
            await call.send(b"waiting")
            if waits_for == "a message":
                await call.receive()
            else:
                await trio.sleep_forever()
        finally:
            ended.set()

    methods = {"/test/quiet": Method(bytes, bytes, handle, ends_with_input=True)}
    async with serve(methods=methods) as server, connect(server.port) as client:
        call = client.open("/test/quiet")
        assert await call.receive() == b"waiting"
        assert not ended.is_set()
        call.reset()
        await ended.wait()


async def test_spare_scopes_are_reused_and_then_let_go(autojump_clock):
    used = []

    async def run():
        scopes.give_back(used[-1])

    async with trio.open_nursery() as nursery:
        scopes = Scopes(nursery)
        for _ in range(10):
            used.append(scopes.start(run))
            await trio.sleep(0.1)
        assert len(set(used)) == 2
        await trio.sleep(10)
        assert not nursery.child_tasks


async def test_long_calls_keep_few_spare_scopes(autojump_clock):
    async with trio.open_nursery() as nursery:
        scopes = Scopes(nursery)
        for _ in range(400):
            scopes.start(trio.sleep_forever)
            await trio.sleep(1)
        assert sum(task.name == "spare scope" for task in nursery.child_tasks) == 64
        nursery.cancel_scope.cancel()
