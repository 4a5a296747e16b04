"""Large requests of each shape that is dear to guard. No text is like another, and none compresses well."""

import base64
import json
import random

CHAT, TRANSCRIPTIONS = "/v1/chat/completions", "/v1/audio/transcriptions"
# The word that makes the simulated NeMo give each verdict.
WORDS = {"passed": "fine", "blocked": "forbidden", "modified": "al@b.org"}
# Just under the guard's limit.
_MOST_TEXTS = 49_000
# As a `str`, a text with this in it takes four bytes for every character.
_WIDE = ' "ø" 😀\n'


def _words(size, between=" "):
    digits = random.randbytes(size // 2).hex()
    return between.join(
        digits[at : at + 40] for at in range(0, size * 40 // (40 + len(between.encode())), 40)
    )


def _user(content):
    return {"role": "user", "content": content}


def _call(text):
    function = {"name": "write", "arguments": json.dumps({"path": "a", "text": text}, ensure_ascii=False)}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


def _file(media_type, data):
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return _user([{"type": "file", "file": {"file_data": url}}])


def _tiny_turns(size):
    count = min(size // 40, _MOST_TEXTS)
    return [
        _user(f"{number:05}{random.randbytes((size // count - 33) // 2).hex()}") for number in range(count)
    ]


# Each gives a history of about so many bytes, which holds the word.
HISTORIES = {
    "long text": lambda n, word: [_user(f"{word} {_words(n)}")],
    "wide text": lambda n, word: [_user(f"{word} {_words(n, _WIDE)}")],
    "escaped text": lambda n, word: [_user(f"{word} {_words(n * 4 // 5, _WIDE)}")],
    "two texts": lambda n, word: [_user(_words(n // 10)), _user(f"{word} {_words(n * 9 // 10, _WIDE)}")],
    "tiny turns": lambda n, word: [_user(word), *_tiny_turns(n)],
    "turns": lambda n, word: [_user(f"{word} {_words(500, _WIDE)}") for _ in range(n // 550)],
    "long call": lambda n, word: [_call(f"{word} {_words(n * 7 // 8, _WIDE)}")],
    "half an emoji": lambda n, word: [_user(f"{word} \ud83d {_words(n)}")],
    "nested call": lambda n, word: [_call(json.dumps({"a": f"{word} ø {_words(n)}"}))],
    "calls": lambda n, word: [_call(f"{word} {_words(200)}") for _ in range(n // 330)],
    "text file": lambda n, word: [_user(word), _file("text/plain", _words(n * 3 // 4, _WIDE).encode())],
    "image": lambda n, word: [_user(word), _file("image/png", random.randbytes(n * 3 // 4))],
}
SHAPES = (*HISTORIES, "form")


def guarded_request(shape, size, verdict, model):
    """Its body, its headers and its path."""
    if shape == "form":
        part = '--cut\r\ncontent-disposition: form-data; name="{}"\r\n\r\n{}\r\n'.format
        form = (
            part("model", model) + part("prompt", f"{WORDS[verdict]} {_words(size, _WIDE)}") + "--cut--\r\n"
        )
        return form.encode(), {"content-type": "multipart/form-data; boundary=cut"}, TRANSCRIPTIONS
    body = {"model": model, "messages": HISTORIES[shape](size, WORDS[verdict])}
    text = json.dumps(body, separators=(",", ":"), ensure_ascii="escaped" in shape)
    return text.encode(errors="backslashreplace"), {}, CHAT
