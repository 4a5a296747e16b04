import ctypes
import platform
import random
import sys

import pytest
import trio.testing

from payload_processor.actors.allocator import give_memory_back, move
from payload_processor.pipeline.headroom import resident_gauge


@pytest.mark.parametrize("size", [0, 1000, (512 << 10) - 1, 512 << 10, 1 << 20, 1_234_567])
def test_moving_keeps_every_byte(size):
    data = random.Random(size).randbytes(size)
    source, target = bytearray(data), bytearray(b"first")
    move(source, target)
    assert (source, target) == (b"", b"first" + data)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_buffer_is_never_resident_twice():
    resident, readings = resident_gauge(), []

    class Watched(bytearray):
        def __iadd__(self, more):
            super().__iadd__(more)
            readings.append(resident())
            return self

    # Past the largest block that glibc ever puts in the heap, so that growing copies nothing.
    source, target = bytearray(40 << 20), Watched(40 << 20)
    before = resident()
    move(source, target)
    assert max(readings) - before < 10 << 20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="leaves another C library alone")
async def test_huge_pages_are_turned_off():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(give_memory_back)
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()
    get_thp_disable = 42
    assert ctypes.CDLL(None).prctl(get_thp_disable, *map(ctypes.c_ulong, (0, 0, 0, 0))) == 1
