"""Protobuf's length-delimited fields, for the places where building a message would cost too much."""

import functools


@functools.lru_cache(maxsize=1024)
def field_start(number: int, length: int) -> bytes:
    """A field's tag, then its length as a varint."""
    start = bytearray([number << 3 | 2])
    while length > 0x7F:
        start.append(length & 0x7F | 0x80)
        length >>= 7
    start.append(length)
    return bytes(start)


def field(number: int, content: bytes) -> bytes:
    return field_start(number, len(content)) + content
