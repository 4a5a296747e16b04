"""Reading a message without its content, which is most of its bytes: a mark stands in for that."""

from collections.abc import Callable

from payload_processor.extproc.events import Chunk, Event, Headers
from payload_processor.extproc.proto_fields import field
from payload_processor.transport.interface import GrpcError

_NAME, _MARK = "the headers", b"the body"
_BODY = field(1, _MARK)
# `headers.headers`, with one `key` and `raw_value`.
_HEADERS = field(1, field(1, field(1, _NAME.encode()) + field(3, _MARK)))
# By the tags of `request_headers`, `response_headers`, `request_body` and `response_body`.
_CONTENTS = {0x12: _HEADERS, 0x1A: _HEADERS, 0x22: _BODY, 0x2A: _BODY}


def decode_marked(decode: Callable[[bytes], Event], tag: int, inside: int, tail: bytes) -> Event | None:
    """The event of a message that opens with `tag` and has `tail` after its chunk's bytes or its headers.

    The first `inside` bytes of the tail belong to the chunk or the headers, and the rest to the message.
    None if the tail replaces the content, adds to it or has a fault: the whole message must then be read.
    """
    if tag not in _CONTENTS or _MARK in tail:
        return None
    try:
        event = decode(field(tag >> 3, _CONTENTS[tag] + tail[:inside]) + tail[inside:])
    except GrpcError:
        return None
    if type(event) is Headers:
        return event if event.headers == {_NAME: _MARK.decode()} else None
    return event if type(event) is Chunk and event.data == _MARK else None
