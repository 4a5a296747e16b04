"""Makes glibc give memory back to the system after a large body or a burst."""

import ctypes
import mmap

import trio

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_PR_SET_THP_DISABLE = 41
# Left alone, glibc raises this to the size of each large block that is freed, up to 32 MiB. Later bodies
# then grow in the heap, by copying, and leave holes that stay resident. Ordinary requests are below it.
OWN_MAPPING_BYTES = 512 << 10
# Free space that stays at the top of the heap, so that steady traffic causes no page faults.
_KEPT_FREE_BYTES = 4 << 20
# Holes between live blocks are given back only when asked for.
_TRIM_SECONDS = 10
# What `move` holds twice at any moment. A whole number of pages.
_MOVED_BYTES = 128 << 10

_libc = ctypes.CDLL(None)


async def give_memory_back() -> None:
    """Runs until cancelled. With another C library it returns at once."""
    if not hasattr(_libc, "malloc_trim"):
        return
    _libc.mallopt(_M_MMAP_THRESHOLD, OWN_MAPPING_BYTES)
    _libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
    # A thread with a heap of its own could not use the holes in the main one.
    _libc.mallopt(_M_ARENA_MAX, 1)
    # Where Linux gives them unasked, touching one byte of a buffer would make 2 MiB of it resident.
    _libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    while True:
        await trio.sleep(_TRIM_SECONDS)
        trim()


def trim() -> None:
    """Gives the holes in the heap back now, if the C library can."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


def allocate(size: int) -> bytearray:
    """Made at once, since growing leaves smaller selves behind, and in place of what an upload has left."""
    if size >= OWN_MAPPING_BYTES:
        trim()
    return bytearray(size)


def move(source: bytearray, target: bytearray) -> None:
    """Append `source` to `target` and empty it. A large one gives up its pages on the way."""
    moved = 0
    # A smaller one is in the heap, where the next will use its pages without faults.
    if len(source) >= OWN_MAPPING_BYTES:
        address = ctypes.addressof(ctypes.c_char.from_buffer(source))
        # Only pages that lie wholly inside it: its neighbours may share the first and the last.
        for start in range(-address % mmap.PAGESIZE, len(source) - _MOVED_BYTES, _MOVED_BYTES):
            target += memoryview(source)[moved : (moved := start + _MOVED_BYTES)]
            _libc.madvise(ctypes.c_void_p(address + start), ctypes.c_size_t(_MOVED_BYTES), mmap.MADV_DONTNEED)
    target += memoryview(source)[moved:]
    source.clear()
