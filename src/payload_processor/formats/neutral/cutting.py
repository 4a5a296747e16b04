"""Parts of a string, found without decoding a long one whole."""

import functools
import re
from collections import deque
from collections.abc import Iterator

from payload_processor.formats.neutral.pacing import spend
from payload_processor.formats.neutral.pieces import KEPT_BYTES
from payload_processor.formats.neutral.storage import restored
from payload_processor.formats.neutral.strings import LongString, String

# More than the header of any `data:` URL, and than any test of how a string starts or ends needs.
_EDGE = 1024
# One search between two counts of work, and what it counts for each byte and each match.
_SEARCHED_BYTES, _SEARCH_WORK, _MATCH_WORK = 32 << 10, 16, 512


def head(string: String) -> str:
    """All of a `str`, and the start of a long string."""
    if isinstance(string, str):
        return string
    start = ""
    for text in LongString(string.pieces).texts():
        if len(start := start + text) >= _EDGE:
            break
    return start[:_EDGE]


def tail(string: String) -> str:
    """All of a `str`, and the end of a long string."""
    if isinstance(string, str):
        return string
    return functools.reduce(lambda end, text: (end + text)[-_EDGE:], LongString(string.pieces).texts(), "")


def partition(string: String, mark: str, *, anywhere: bool = False) -> tuple[String, String]:
    """Before and after the first mark, which in a long string is sought only near the start by default.

    Without the mark, nothing is after. A mark opens with punctuation, and a long string is one piece.
    """
    if isinstance(string, str):
        before, _, after = string.partition(mark)
        return before, after
    found = next(_marks(string, mark, len(string.pieces[0]) if anywhere else _EDGE), None)
    return (string, "") if found is None else _around(string, found)


def rpartition(string: String, mark: str) -> tuple[String, String]:
    """Before and after the last mark. Without it, nothing is before."""
    if isinstance(string, str):
        before, _, after = string.rpartition(mark)
        return before, after
    found = deque(_marks(string, mark, len(string.pieces[0])), maxlen=1)
    return _around(string, found[0]) if found else ("", string)


def _marks(string: LongString, mark: str, end: int) -> Iterator[re.Match[bytes]]:
    # Any character may be escaped. Passing over escaped backslashes leaves those that open an escape.
    spelt = "".join(rf"(?:{re.escape(each)}|\\u(?i:{ord(each):04x}))" for each in mark)
    pattern, text, start = re.compile(rf"\\\\|({spelt})".encode()), restored(string.pieces[0]), 0
    while start < end:
        stop = min(start + _SEARCHED_BYTES, end)
        found = pattern.search(text, start, stop + len(r"\u0000") * len(mark))
        if found and found.start() < stop:
            stop = found.end()
            if found[1]:
                yield found
        spend(_SEARCH_WORK * (stop - start) + _MATCH_WORK)
        start = stop


def _around(string: LongString, mark: re.Match[bytes]) -> tuple[String, String]:
    before, after = (
        LongString([piece], string.on_copy) if len(piece) > KEPT_BYTES else str(LongString([piece]))
        for piece in (mark.string[: mark.start()], mark.string[mark.end() :])
    )
    return before, after
