"""Large requests of each shape that is dear to translate, in each client's API."""

import base64
import json

from payload_processor.formats.names import ApiFormat

CHAT, RESPONSES, MESSAGES = ApiFormat.CHAT, ApiFormat.RESPONSES, ApiFormat.MESSAGES
# Translation takes 100,000 values in one member, so a body of small entries has a size of its own.
_MOST_VALUES = 96_000
# As a `str`, this takes four bytes for every character.
_WIDE = 'Tromsø 😀 said, "it\'s cold" and went in.\n'
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "Where it is. " * 8}}}


def _filled(size, words="word "):
    return words * (size // len(json.dumps(words)[1:-1]))


def _text(client, text):
    return {"type": "input_text" if client is RESPONSES else "text", "text": text}


def _file(client, media_type, data):
    url = f"data:{media_type};base64,{data}"
    if client is MESSAGES:
        kind = "image" if media_type.startswith("image") else "document"
        return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}
    if client is RESPONSES:
        return {"type": "input_file", "file_data": url}
    return {"type": "file", "file": {"file_data": url}}


def _user(content):
    return {"role": "user", "content": content}


def _tool(client, number, description="Reads a file."):
    named = {"name": f"tool_{number}", "description": description}
    if client is MESSAGES:
        return named | {"input_schema": _SCHEMA}
    function = named | {"parameters": _SCHEMA}
    return {"type": "function", **({"function": function} if client is CHAT else function)}


def _calls(client, numbers, text, result="Done, and nothing else was changed."):
    """One turn of calls, and their results."""
    ids, arguments = [f"call_{number:024}" for number in numbers], {"text": text}
    function = {"name": "write", "arguments": json.dumps(arguments, ensure_ascii=False)}
    if client is MESSAGES:
        calls = [{"type": "tool_use", "id": each, "name": "write", "input": arguments} for each in ids]
        results = [{"type": "tool_result", "tool_use_id": each, "content": result} for each in ids]
        return [{"role": "assistant", "content": calls}, _user(results)]
    if client is RESPONSES:
        calls = [{"type": "function_call", "call_id": each, **function} for each in ids]
        return calls + [{"type": "function_call_output", "call_id": each, "output": result} for each in ids]
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": result} for each in ids]
    return [{"role": "assistant", "tool_calls": calls}, *results]


def _count(size, each, values):
    return range(min(size // each, _MOST_VALUES // values))


def _turns(size, text, roles=("user", "assistant")):
    numbers = _count(size, len(json.dumps(text)) + 32, 2)
    return [{"role": roles[number % len(roles)], "content": text} for number in numbers]


def _parts(client, size):
    return [_text(client, _filled(60)) for _ in _count(size, 90, 2)]


# Each gives the history, and perhaps tools, for a client and a size in bytes.
SHAPES = {
    "long text": lambda c, n: ([_user(_filled(n, _WIDE))], []),
    "long prefill": lambda c, n: ([_user("Go."), {"role": "assistant", "content": _filled(n, _WIDE)}], []),
    "image": lambda c, n: ([_user([_file(c, "image/png", _filled(n, "QUJ/"))])], []),
    "small images": lambda c, n: ([_user([_file(c, "image/png", "QUJ/" * 250)] * (n // 1100))], []),
    "text file": lambda c, n: (
        [_user([_file(c, "text/plain", base64.b64encode(_filled(n * 3 // 4, _WIDE).encode()).decode())])],
        [],
    ),
    "turns": lambda c, n: (_turns(n, _filled(500)), []),
    "short turns": lambda c, n: (_turns(n, _filled(50)), []),
    "wide turns": lambda c, n: (_turns(n, "😀" + _filled(20_000)), []),
    "escaped turns": lambda c, n: (_turns(n, _filled(200, _WIDE)), []),
    "one role": lambda c, n: (_turns(n, _filled(60), ["user"]), []),
    "system turns": lambda c, n: (_turns(n, _filled(60), ["system", "user"]), []),
    "parts": lambda c, n: ([_user(_parts(c, n))], []),
    "answer parts": lambda c, n: ([{"role": "assistant", "content": _parts(c, n)}, _user("Go.")], []),
    "result parts": lambda c, n: (_calls(c, [0], "", _parts(c, n)), []),
    "calls": lambda c, n: ([turn for i in _count(n, 400, 9) for turn in _calls(c, [i], _filled(100))], []),
    "parallel calls": lambda c, n: (_calls(c, _count(n, 360, 8), _filled(100)), []),
    "long call": lambda c, n: (_calls(c, [0], _filled(n * 4 // 5, _WIDE)), []),
    "tools": lambda c, n: ([_user("Go.")], [_tool(c, i) for i in _count(n, 300, 6)]),
    "long tool": lambda c, n: ([_user("Go.")], [_tool(c, 0, _filled(n, _WIDE))]),
}


def shaped(shape, client, size, model):
    """About `size` bytes, or as many as translation takes of this shape's entries."""
    history, tools = SHAPES[shape](client, size)
    body = {"model": model, "input" if client is RESPONSES else "messages": history, "tools": tools}
    return json.dumps(body, separators=(",", ":"), ensure_ascii="escaped" in shape).encode()
