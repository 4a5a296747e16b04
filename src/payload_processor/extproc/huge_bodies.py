"""A large body or chunk in one message, for either codec. The codec handles all of it but the body."""

import itertools
from collections.abc import Callable
from typing import cast

from payload_processor.extproc import events
from payload_processor.extproc.events import Event, Reply, Side
from payload_processor.extproc.marks import decode_marked
from payload_processor.extproc.proto_fields import field_start
from payload_processor.transport.interface import Pieces

# The tags of `request_body` and `response_body`, and of `body` inside either.
_CHUNK_TAGS, _BODY_TAG = b"\x22\x2a", b"\x0a"


def decode_in_place(decode: Callable[[bytes], Event], data: bytearray) -> Event:
    """What `decode` would give, with `data` itself, cut down, as a request's body."""
    outer = _field_at(data, 0) if data and data[0] in _CHUNK_TAGS else None
    inner = _field_at(data, outer[0]) if outer and data[outer[0] : outer[0] + 1] == _BODY_TAG else None
    if outer and inner and inner[1] <= outer[1] <= len(data):
        start, stop = inner
        marked = decode_marked(decode, data[0], outer[1] - stop, bytes(data[stop:]))
        if type(marked) is events.Chunk:
            if marked.side is Side.RESPONSE:
                # Only an upload can use a bytearray: a response's parsers take bytes.
                return events.Chunk(marked.side, bytes(memoryview(data)[start:stop]), marked.end)
            # Moved, because a bytearray that has lost its front is copied whole when it next grows.
            with memoryview(data) as view:
                view[: stop - start] = view[start:stop]
            del data[stop - start :]
            return events.Chunk(marked.side, cast(bytes, data), marked.end)
    return decode(bytes(data))


def encode_in_pieces(encode: Callable[[Reply], bytes], reply: Reply) -> Pieces | None:
    """The reply without its body, then a second message with only the body: a parser merges the two."""
    if type(reply) is not events.BodyReply or not reply.rest:
        return None
    first = reply.data or b""
    size, before = len(first) + reply.rest.size, b""
    # Outwards: body, body_mutation, response, then request_body or response_body.
    for number in (1, 3, 1, 3 if reply.side is Side.REQUEST else 4):
        before = field_start(number, len(before) + size) + before
    head = encode(events.BodyReply(reply.side, None, reply.mutation)) + before
    return Pieces(len(head) + size, itertools.chain((head, first), reply.rest.parts))


def _field_at(data: bytearray, tag: int) -> tuple[int, int] | None:
    """Where the content of a length-delimited field with a one-byte tag starts and ends."""
    length = 0
    for index, byte in enumerate(data[tag + 1 : tag + 6]):
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return tag + index + 2, tag + index + 2 + length
    return None
