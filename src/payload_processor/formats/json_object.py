"""A JSON object split into its top-level members, which stay bytes until someone asks for one.

An edit splices one member and leaves every other byte alone, so big integers and unknown fields survive.
"""

import codecs
import itertools
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

Bytes: TypeAlias = bytes | bytearray | memoryview

# No API has nearly this many, and each costs far more memory than its bytes.
MAX_MEMBERS = 10_000
_LEAST_MEMBER_BYTES = len('"":0,')
# A body this small cannot have too many members, so it takes the faster decoder.
_SMALL_BYTES = MAX_MEMBERS * _LEAST_MEMBER_BYTES

_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*\{")
_KEY = rb'\s*("[^"\\]*+(?:\\.[^"\\]*+)*+")\s*:\s*'
_FIRST_KEY, _NEXT_KEY = re.compile(_KEY), re.compile(rb"\s*," + _KEY)
_CLOSING = re.compile(rb"\s*\}")
# Mending must not make JSON of what is not: only a whole, well-formed escape is a half.
_HIGH, _LOW = (rb"u[dD][%b][0-9a-fA-F]{2}" % digits for digits in (b"89abAB", b"c-fC-F"))
_ESCAPE = re.compile(rb"\\(?:\\|%b\\%b|(%b|%b))" % (_HIGH, _LOW, _HIGH, _LOW))
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_text_or_flag = msgspec.json.Decoder(str | bool | None).decode
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class JsonError(ValueError):
    """Says what is wrong and where, without quoting the body."""


def opens_object(data: bytes | bytearray) -> bool:
    return data[:1] == b"{" or _OPENING.match(data) is not None


class _CountedKey(str):
    """Not `str` itself, so that msgspec calls a hook for each key."""


def _split_large(data: Bytes) -> dict[str, msgspec.Raw]:
    count = itertools.count(1)

    def counted(_: type, key: str) -> _CountedKey:
        if next(count) > MAX_MEMBERS:
            raise ValueError(f"more than {MAX_MEMBERS} top-level members")
        return _CountedKey(key)

    members = msgspec.json.decode(data, type=dict[_CountedKey, msgspec.Raw], dec_hook=counted)
    return {str(name): raw for name, raw in members.items()}


def _without_lone_surrogates(data: bytes | bytearray) -> bytearray:
    """JavaScript writes half an emoji as a lone escape, which msgspec refuses. Offsets stay the same."""
    mended = bytearray(data)
    for match in _ESCAPE.finditer(data):
        if match[1]:
            mended[match.start(1) : match.end(1)] = b"ufffd"
    return mended


def _value(name: str, raw: msgspec.Raw | None) -> Any:
    try:
        return None if raw is None else _decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise JsonError(f'the value of "{name}" is out of range, nested too deeply or not UTF-8') from None


class JsonObject:
    """Raises JsonError for anything but one JSON object with distinct top-level keys."""

    __slots__ = ("_data", "_edits", "_members", "_spans")

    def __init__(self, data: bytes | bytearray) -> None:
        self._data = data
        # The new text of each member that was set, and None for one that was removed.
        self._edits: dict[str, bytes | None] = {}
        # Offsets of each member: the end of the one before, its key, its value, its end.
        self._spans: dict[str, tuple[int, int, int, int]] = {}
        text: Bytes = data
        if data[:1] != b"{":
            if not _OPENING.match(data):
                raise JsonError("the body is not a JSON object")
            text = memoryview(data)[3:] if data.startswith(codecs.BOM_UTF8) else data
        split = _members if len(data) <= _SMALL_BYTES else _split_large
        try:
            try:
                self._members = members = split(text)
            except msgspec.DecodeError:
                if not _SURROGATE.search(data):
                    raise
                mended = _without_lone_surrogates(data)
                self._members = split(memoryview(mended)[len(data) - len(text) :])
                self._locate(mended)
                return
            # Written without spaces, as SDKs do, it has no room for a member that msgspec did not give us.
            least = len("".join(members)) + sum(map(len, members.values())) + 4 * len(members) + 1
            if len(data) >= least + _LEAST_MEMBER_BYTES:
                self._locate(data)
        except msgspec.DecodeError as error:
            raise JsonError(str(error)) from None
        except UnicodeDecodeError:
            raise JsonError("a key is not UTF-8") from None
        except RecursionError:
            raise JsonError("JSON is nested too deeply") from None

    def _locate(self, data: bytes | bytearray) -> None:
        """Find each member's place. msgspec keeps only the last of equal keys, which shows as a mismatch."""
        position, pattern = data.index(b"{") + 1, _FIRST_KEY
        for name, raw in self._members.items():
            key = pattern.match(data, position)
            if key is None or not data.startswith(raw, key.end()):
                raise self._duplicate(data, key)
            end = key.end() + len(raw)
            self._spans[name] = position, key.start(1), key.end(), end
            position, pattern = end, _NEXT_KEY
        if not _CLOSING.match(data, position):
            raise self._duplicate(data, pattern.match(data, position))

    def _duplicate(self, data: bytes | bytearray, next_key: re.Match[bytes] | None) -> JsonError:
        """Names the first key passed that repeats, else the one whose value was not where it should be."""
        keys = [data[key:value].rstrip(b": \t\r\n") for _, key, value, _ in self._spans.values()]
        seen = set()
        for name in map(_decode, [*keys, next_key[1]] if next_key else keys):
            if name in seen:
                break
            seen.add(name)
        return JsonError(f'duplicate key "{name[:64]}"')

    @property
    def changed(self) -> bool:
        return bool(self._edits)

    def __iter__(self) -> Iterator[str]:
        if not self._edits:
            return iter(self._members)
        return (name for name in self._members | self._edits if self.raw(name) is not None)

    def raw(self, name: str) -> msgspec.Raw | None:
        """The member's JSON text, or None if it is absent."""
        if name in self._edits:
            edit = self._edits[name]
            return None if edit is None else msgspec.Raw(edit)
        return self._members.get(name)

    def get(self, name: str) -> Any:
        return _value(name, self.raw(name))

    def scalar(self, name: str) -> str | int | float | bool | None:
        """None for a list or an object, which could be huge and is not built."""
        raw = self.raw(name) if self._edits else self._members.get(name)
        try:
            value: str | float | None = None if raw is None else _text_or_flag(raw)
        except (msgspec.DecodeError, UnicodeDecodeError):
            value = None if memoryview(raw or b"")[0] in b"[{" else _value(name, raw)
        return value

    def set(self, name: str, value: Any) -> None:
        self._edits[name] = _encode(value)

    def remove(self, name: str) -> None:
        if name in self._members:
            self._edits[name] = None
        else:
            self._edits.pop(name, None)

    def pieces(self) -> list[Bytes]:
        """The edited object, mostly as views of the original bytes."""
        if not self._edits:
            return [self._data]
        if not self._spans:
            self._locate(self._data)
        view, opening = memoryview(self._data), self._data.index(b"{") + 1
        pieces: list[Bytes] = []
        copied, end, any_kept = 0, opening, False
        for name, (start, key, value, end) in self._spans.items():
            edit = self._edits.get(name, b"")
            if edit is None:
                pieces.append(view[copied:start])
                copied = end
                continue
            if not any_kept and start > opening:
                # Those before it were removed, so its comma goes too.
                copied = key
            any_kept = True
            if edit:
                pieces += view[copied:value], edit
                copied = end
        pieces.append(view[copied:end])
        for name, edit in self._edits.items():
            if edit and name not in self._spans:
                pieces.append(b"%b%b:%b" % (b"," if any_kept else b"", _encode(name), edit))
                any_kept = True
        pieces.append(view[end:])
        return pieces
