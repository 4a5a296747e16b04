"""A body as plugins see it: named fields, whether it is JSON or a form, and none if it is anything else."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from payload_processor.formats.compression import CorruptData, decoder_for, is_identity
from payload_processor.formats.errors import Code, Refusal
from payload_processor.formats.json_object import Bytes, JsonError, JsonObject, opens_object
from payload_processor.formats.json_scan import depth_exceeds
from payload_processor.formats.neutral.storage import Piece, joined, readable
from payload_processor.pipeline.headers import Headers
from payload_processor.pipeline.limits import Holding, Limits

if TYPE_CHECKING:
    from payload_processor.formats.multipart import Form

# JSON in UTF-16 or UTF-32, which Python's servers would read although no plugin could.
_WIDE_JSON = re.compile(rb"(?:\xff\xfe|(?:\0\0)?\xfe\xff)[\0\s]*\{|\0[\0\s]*\{\0|\s\0[\0\s]*\{\0|\{\0")
# `model` and `stream` are decoded for every request, which can take four times their size.
_SETTING_BYTES = 64 << 10
# Go's servers match keys in any case, so they could serve a model that we did not route by.
_MISSPELT = frozenset(map("".join, itertools.product("mM", "oO", "dD", "eE", "lL"))) - {"model"}
# A larger body is not kept beside the copy that `read` makes of it.
_REREAD_BYTES = 256 << 10
_NO_VALUE = re.compile(rb"\s*+(?:null\s*+)?")


def _bad(cause: object) -> Refusal:
    return Refusal(Code.BadRequest, f"failed to parse request body: {cause}", cause="bad-body")


def too_large(limit: int) -> Refusal:
    message = f"the request body is larger than {limit} bytes (--max-body-bytes, --max-buffered-bytes)"
    return Refusal(Code.PayloadTooLarge, message, cause="body-too-large")


class Body:
    """Reading a field that cannot be read, or writing one that cannot be written, refuses the request."""

    __slots__ = ("__weakref__", "_edited", "_fields", "_pieces", "_replaced", "_sent")

    def __init__(self, pieces: Sequence[Bytes] = (), fields: "JsonObject | Form | None" = None) -> None:
        self._pieces = pieces
        self._fields = fields
        self._replaced = self._edited = False
        # The client's bytes, for as long as they may go on as they came.
        self._sent: bytes | bytearray | None = None

    @classmethod
    def of_json(cls, *pieces: Bytes) -> "Body":
        """A new JSON object, to take the place of a body. It is parsed only if a field is asked for."""
        body = cls(pieces)
        body._replaced = True
        return body

    @classmethod
    def of_bytes(cls, *pieces: Bytes) -> "Body":
        """New bytes without fields, to take the place of a body."""
        return cls(pieces)

    def _parsed(self) -> "JsonObject | Form | None":
        if self._replaced and self._fields is None:
            whole = self._pieces[0] if len(self._pieces) == 1 else None
            self._fields = JsonObject(whole if type(whole) is bytearray else b"".join(self._pieces))
            self._pieces = ()
        return self._fields

    @property
    def is_json(self) -> bool:
        return self._replaced or isinstance(self._fields, JsonObject)

    @property
    def edited(self) -> bool:
        return self._edited or (self._fields is not None and self._fields.changed)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parsed() or ())

    def get(self, name: str) -> Any:
        """A top-level field's value, or None. The value is a copy: to change the body, `set` it."""
        fields = self._parsed()
        try:
            return None if fields is None else fields.get(name)
        except ValueError as error:
            raise _bad(error) from None

    def scalar(self, name: str) -> str | int | float | bool | None:
        """Like `get`, but a list or an object, which could be huge, is None and is never built."""
        fields = self._fields or self._parsed()
        try:
            return None if fields is None else fields.scalar(name)
        except ValueError as error:
            raise _bad(error) from None

    def text(self, name: str) -> str:
        """The field if it is a string, else ""."""
        value = self.scalar(name)
        return value if isinstance(value, str) else ""

    def raw(self, name: str) -> msgspec.Raw | None:
        """A JSON member's text, without a copy."""
        fields = self._parsed()
        return fields.raw(name) if isinstance(fields, JsonObject) else None

    def set(self, name: str, value: Any) -> None:
        fields = self._parsed()
        try:
            if fields is None:
                raise ValueError("the body is neither a JSON object nor a form")
            fields.set(name, value)
        except ValueError as error:
            raise _bad(error) from None
        self._sent = None

    def part(self, name: str) -> Sequence[Bytes]:
        """The content of a form's part, in pieces that are not copies. Empty if there is no such part."""
        fields = self._parsed()
        try:
            return () if fields is None or isinstance(fields, JsonObject) else fields.part(name) or ()
        except ValueError as error:
            raise _bad(error) from None

    def set_part(self, name: str, pieces: Sequence[Bytes]) -> None:
        """Replace the content of a form's part, without a copy."""
        fields = self._parsed()
        try:
            if fields is None or isinstance(fields, JsonObject):
                raise ValueError("the body is not a form")
            fields.set_part(name, pieces)
        except ValueError as error:
            raise _bad(error) from None
        self._sent = None

    def remove(self, name: str) -> None:
        fields = self._parsed()
        if isinstance(fields, JsonObject):
            fields.remove(name)
        elif name in self:
            raise _bad("a part of a form cannot be removed")

    def pieces(self) -> Sequence[Bytes]:
        """The body with its edits, not compressed, in pieces that are not copies."""
        return self._pieces if self._fields is None else self._fields.pieces()

    def read(self) -> Bytes:
        """The pieces as one, which is a copy only if there are several."""
        pieces = stored_pieces(self)
        if len(pieces) == 1:
            return readable(pieces)[0]
        if sum(map(len, pieces)) <= _REREAD_BYTES or not self.is_json:
            return b"".join(readable(pieces))
        whole, self._edited = joined(pieces), self.edited
        self._pieces, self._fields, self._replaced, self._sent = (whole,), None, True, None
        return whole


# What follows is for the stream and for translation, and is no part of the plugin interface.


def stored_pieces(body: Body) -> Sequence[Piece]:
    return body._fields.stored_pieces() if type(body._fields) is JsonObject else body.pieces()


def as_sent(body: Body) -> bytes | bytearray | None:
    """The client's bytes, perhaps compressed, unless the body has changed."""
    return None if body.edited else body._sent


def json_of(body: Body) -> JsonObject | None:
    fields = body._parsed()
    return fields if isinstance(fields, JsonObject) else None


def forget_original(body: Body) -> None:
    """For a body that is about to be rewritten: let go of all but the form that is read."""
    body._sent = None
    if fields := json_of(body):
        fields.forget_original()


def read_request_body(
    data: bytes | bytearray, headers: Headers, inference: bool, limits: Limits, holding: Holding
) -> Body:
    """Decompress and recognise a body. On an inference path, what looks like JSON must be JSON."""
    body = _recognised(data, headers, inference, limits, holding)
    body._sent = data
    return body


def _recognised(
    data: bytes | bytearray, headers: Headers, inference: bool, limits: Limits, holding: Holding
) -> Body:
    if not data:
        return Body()
    if (encoding := headers.get("content-encoding")) and not is_identity(encoding):
        # Both forms are held, and what the budget could never hold is not worth a retry.
        limit = min(limits.max_body_bytes, limits.max_buffered_bytes - len(data))
        inflated = _inflate(data, encoding, limit, holding)
        if inflated is None and inference and not opens_object(data):
            raise _bad("content-encoding must be one of gzip, deflate, br, zstd")
        if inflated is None and not opens_object(data):
            return Body((data,))
        data = data if inflated is None else inflated
    fault = None
    if opens_object(data):
        try:
            return Body((), _read_json(data, limits))
        except JsonError as error:
            fault = str(error)
    content_type = headers.get("content-type")
    media_type = content_type.partition(";")[0].strip().lower()
    claims_json = media_type == "application/json" or media_type.endswith("+json")
    if fault is not None:
        if claims_json or inference:
            raise _bad(fault)
    elif (claims_json or inference) and _WIDE_JSON.match(data):
        raise _bad("JSON must be UTF-8")
    elif claims_json and not _NO_VALUE.fullmatch(data):
        raise _bad("the body is not a JSON object")
    return Body((data,), _read_form(data, content_type) if media_type == "multipart/form-data" else None)


def _read_json(data: bytes | bytearray, limits: Limits) -> JsonObject:
    fields = JsonObject(data)
    if limits.max_json_depth and depth_exceeds(data, limits.max_json_depth):
        raise _bad(f"JSON is nested more than {limits.max_json_depth} levels deep (--max-json-depth)")
    if len(data) > _SETTING_BYTES:
        for name in ("model", "stream"):
            if len(fields.raw(name) or b"") > _SETTING_BYTES:
                raise _bad(f'the value of "{name}" is longer than {_SETTING_BYTES} bytes')
    if not _MISSPELT.isdisjoint(fields):
        raise _bad(f'key "{next(name for name in fields if name in _MISSPELT)}" must be spelt "model"')
    return fields


def _read_form(data: bytes | bytearray, content_type: str) -> "Form":
    from payload_processor.formats.multipart import Form, FormError

    try:
        return Form(data, content_type)
    except FormError as error:
        raise _bad(error) from None


def _inflate(data: bytes | bytearray, encoding: str, limit: int, holding: Holding) -> bytearray | None:
    decoder = decoder_for(encoding)
    if decoder is None:
        return None
    inflated = bytearray()
    try:
        for piece in decoder.feed(data):
            if len(inflated) + len(piece) > limit:
                raise too_large(limit)
            holding.take(len(piece))
            inflated += piece
        if not decoder.complete:
            raise CorruptData("it ends too soon")
    except CorruptData as error:
        raise _bad(f"it is not valid {encoding.strip().lower()}: {error}") from None
    return inflated


def read_response_body(data: bytearray) -> Body:
    try:
        return Body(fields=JsonObject(data))
    except JsonError:
        return Body((data,))
