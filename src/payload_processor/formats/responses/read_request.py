"""A Responses request, into the neutral one. Nothing is stored here, so it must hold the whole history."""

from collections.abc import Iterator
from typing import Any

import msgspec

from payload_processor.formats import openai_dialect as openai
from payload_processor.formats.neutral import reading
from payload_processor.formats.neutral.fields import Fields, Members
from payload_processor.formats.neutral.packing import (
    Items,
    Page,
    collect,
    draining,
    gathered,
    gathering,
    stow,
    unstow,
)
from payload_processor.formats.neutral.pieces import (
    LONG_BYTES,
)
from payload_processor.formats.neutral.request import (
    Media,
    Part,
    Reasoning,
    Request,
    Role,
    Setting,
    Signature,
    Signer,
    Text,
    Thinking,
    Tool,
    Turn,
    invalid,
    untranslatable,
)
from payload_processor.formats.neutral.strings import join

_ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("temperature", "text", "tool_choice", "tools", "top_p"),
)
# An echo is kept for as long as the reply lasts.
_MAX_ECHO_BYTES = 4 * LONG_BYTES
# Tools that the history declares, by name and namespace.
_Added = dict[tuple[str, str], Tool | Page[Tool]]


def read_request(members: Members) -> Request:
    """Raises Refusal."""
    body = Fields.of_body(members)
    echo = {name: raw for name in _ECHOED if (raw := body.peek(name)) and len(raw) <= _MAX_ECHO_BYTES}
    request = reading.begin_request(body)
    request.echo = {name: msgspec.Raw(msgspec.json.format(raw, indent=-1)) for name, raw in echo.items()}
    body.ignore_default("background", b"false")
    body.ignore_default("truncation", b'"disabled"')
    body.refuse("previous_response_id", "conversation", "prompt", "background")
    included = set(body.strings("include")) - {"reasoning.encrypted_content"}
    if "message.output_text.logprobs" in included:
        raise untranslatable("include", "logprobs")
    if included:
        request.dropped.add("include")
    if body.peek("input") is None and body.peek("instructions") is None:
        raise invalid("input", "is required")
    request.tools = collect(Tool, _tools(body))
    turns = gathering(Turn)
    turns.append(Turn("system", [Text(body.prose("instructions"))]))
    if body.is_string("input"):
        turns.append(Turn("user", [Text(body.prose("input"))]))
    added: _Added = {}
    turns.extend(_turn(item, added) for item in body.each("input"))
    request.turns = gathered(turns)
    if added:
        request.tools = collect(Tool, _with_added(request.tools, added))
    openai.read_tool_choice(body, request, nested=False)
    openai.read_settings(body, request)
    reading.read_max_tokens(body, request, "max_output_tokens")
    text = body.child("text")
    request.output = openai.read_output_format(text.child("format"), nested=False)
    request.settings.put(Setting.VERBOSITY, text.get("verbosity", str), "text.verbosity")
    reasoning = body.child("reasoning")
    summarised = reasoning.text("summary") not in ("", "none")
    request.thinking = openai.read_effort(reasoning, "effort") or (
        Thinking("reasoning") if summarised else None
    )
    return reading.end_request(body, request)


def _with_added(tools: Items[Tool], added: _Added) -> Iterator[Tool]:
    yield from (tool for tool in draining(tools) if (tool.name, tool.namespace) not in added)
    for key in list(added):
        yield unstow(added.pop(key))


def _tools(holder: Fields, namespace: str = "", about: str = "") -> Iterator[Tool]:
    for entry in holder.each("tools"):
        kind = entry.text("type")
        if kind == "namespace" and not namespace:
            yield from _tools(entry, entry.required("name"), entry.text("description"))
        elif kind in ("function", "custom"):
            tool = openai.read_tool(entry, kind, entry)
            tool.namespace = namespace
            if about:
                # Said once: a long description on each of many tools would multiply the request.
                tool.description, about = f"{tool.description}\n\nThe {namespace} tools: {about}".lstrip(), ""
            yield tool
        else:
            raise entry.unknown_type(kind)


def _turn(item: Fields, added: _Added) -> Turn:
    item.ignore("id", "status", "parsed_arguments")
    match kind := item.text("type"):
        case "message" | "":
            role = _ROLES[item.choice("role", _ROLES) or item.required("role")]
            return Turn(role, _content(item, "content", media=role == "user"))
        case "function_call" | "custom_tool_call":
            call = openai.read_call(item.required("call_id"), item, freeform=kind == "custom_tool_call")
            return Turn("assistant", [call])
        case "function_call_output" | "custom_tool_call_output":
            item.ignore("name", "namespace")
            parts = _content(item, "output", media=True)
            return Turn("user", [reading.tool_result(item, item.required("call_id"), parts)])
        case "additional_tools":
            # Codex declares its tools here for some models. No other API can add a tool part-way.
            item.ignore("role")
            added.update(((tool.name, tool.namespace), stow(tool)) for tool in _tools(item))
            return Turn("system", [])
        case "reasoning":
            summary, content = _reasoning_texts(item, "summary"), _reasoning_texts(item, "content")
            signature = Signature.parse(item.text("encrypted_content"), Signer.OPENAI)
            text = join("\n\n", (part.text for part in draining(content or summary)))
            return Turn("assistant", [Reasoning(text, signature)])
    raise item.unknown_type(kind)


def _reasoning_texts(item: Fields, name: str) -> Items[Text]:
    texts = gathering(Text)
    for part in item.each(name):
        part.ignore("type")
        texts.append(Text(part.prose("text")))
    return gathered(texts)


def _content(item: Fields, name: str, *, media: bool) -> Items[Any]:
    if item.is_string(name):
        return [Text(item.prose(name))]
    return collect(Part, (reading.with_cache_marker(part, _part(part, media)) for part in item.each(name)))


def _part(part: Fields, media: bool) -> Text | Media:
    match kind := part.text("type"):
        case "input_text" | "output_text" | "text":
            part.ignore("annotations", "logprobs", "parsed")
            return Text(part.prose("text"))
        case "refusal":
            return Text(part.prose("refusal"))
        case "input_image" if media:
            return openai.read_image(part, "image_url")
        case "input_file" if media:
            return openai.read_file(part)
        case "input_audio" if media:
            return openai.read_audio(part.child(kind))
    raise part.unknown_type(kind)
