"""Fits JSON Schemas to the subsets that providers enforce."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from payload_processor.formats.neutral.pacing import OBJECT_WORK, spend
from payload_processor.formats.neutral.pieces import (
    LONG_BYTES,
    Encoded,
)
from payload_processor.formats.neutral.request import OutputFormat, Request, Text, Tool, invalid
from payload_processor.formats.neutral.strings import Json

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_MEMBERS = msgspec.json.Decoder(dict[str, Raw])
_TREE = msgspec.json.Decoder(float_hook=Raw)
# What Claude's constrained decoding knows. Its SDK moves any other keyword into the description.
_CLAUDE_KEYWORDS = frozenset(
    {"$defs", "$ref", "definitions", "type", "enum", "const", "anyOf", "allOf", "title", "description"}
    | {"default", "properties", "required", "additionalProperties", "items"}
)
_CLAUDE_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "uri",
    "ipv4",
    "ipv6",
    "uuid",
)


def subschemas(root: Any) -> Iterator[Json]:
    """Every schema in this one, without recursion. Each may be changed when it is yielded."""
    pending = [root]
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        spend(OBJECT_WORK)
        yield schema
        for keyword in ("properties", "$defs", "definitions"):
            if isinstance(named := schema.get(keyword), dict):
                pending += named.values()
        for keyword in (*_COMBINATORS, "items", "prefixItems", "additionalProperties"):
            inner = schema.get(keyword)
            pending += inner if isinstance(inner, list) else [inner]


def _objects(root: Json) -> Iterator[Json]:
    for schema in subschemas(root):
        kind = schema.get("type")
        if "properties" in schema or "object" in (kind if isinstance(kind, list) else [kind]):
            yield schema


def _describe(schema: Json, keywords: Json) -> None:
    """Tells the model of constraints that the provider will not enforce."""
    note = msgspec.json.encode(keywords).decode(errors="replace")
    described = schema.get("description")
    schema["description"] = f"{described}\n\n{note}" if described else note


def _members(tool: Tool) -> dict[str, Raw]:
    return _MEMBERS.decode(tool.schema if isinstance(tool.schema, bytes) else tool.schema.pieces[0])


def _tree(tool: Tool) -> Json:
    try:
        return {keyword: _TREE.decode(raw) for keyword, raw in _members(tool).items()}
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise invalid(tool.field, "has a schema that cannot be read") from None


def parameters_of(tool: Tool, request: Request, *, may_combine: bool = False) -> Json:
    """The tool's schema with a plain object at its root, which most providers demand."""
    members: Json = _members(tool)
    if may_combine or members.keys().isdisjoint(_COMBINATORS):
        if isinstance(tool.schema, Encoded):
            members |= {
                name: Encoded([memoryview(raw)]) for name, raw in members.items() if len(raw) > LONG_BYTES
            }
        return {"type": "object", **members}
    schema = _tree(tool)
    combined = {keyword: schema.pop(keyword) for keyword in _COMBINATORS if keyword in schema}
    properties: Json = {}
    for branch in [*(each for many in combined.values() if isinstance(many, list) for each in many), schema]:
        if isinstance(branch, dict) and isinstance(branch.get("properties"), dict):
            properties |= branch["properties"]
    _describe(schema, combined)
    request.dropped.add(f"{tool.field}.{next(iter(combined))}")
    return {**schema, "type": "object", "properties": properties}


def fits_openai_strict(root: Json) -> bool:
    """Strict mode needs an object at the root, every object closed and every property required."""

    def is_closed(schema: Json) -> bool:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        return (
            schema.get("additionalProperties") is False
            and isinstance(properties, dict)
            and isinstance(required, list)
            and set(properties) <= {name for name in required if isinstance(name, str)}
        )

    combines = any("oneOf" in schema or "allOf" in schema for schema in subschemas(root))
    return root.get("type") == "object" and not combines and all(map(is_closed, _objects(root)))


def strict_for_openai(tool: Tool, request: Request) -> bool:
    if tool.strict and not fits_openai_strict(_tree(tool)):
        request.dropped.add(f"{tool.field}.strict")
        return False
    return tool.strict


def _beyond_claude(schema: Json) -> list[str]:
    return [
        keyword
        for keyword, value in schema.items()
        if keyword not in _CLAUDE_KEYWORDS
        and not (keyword == "format" and value in _CLAUDE_FORMATS)
        and not (keyword == "minItems" and value in (0, 1))
    ]


def fits_claude_strict(tool: Tool) -> bool:
    root = _tree(tool)
    closed = all(schema.get("additionalProperties") is False for schema in _objects(root))
    return bool(root) and closed and not any(map(_beyond_claude, subschemas(root)))


def claude_output_schema(output: OutputFormat, request: Request) -> Json | None:
    """None if the format allows free-form objects, which Claude's constrained decoding cannot produce."""
    root = output.schema
    if not root or any(
        schema.get("additionalProperties", "properties" not in schema) is not False
        for schema in _objects(root)
    ):
        return None
    for schema in subschemas(root):
        schema.pop("$schema", None)
        if "oneOf" in schema and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
        if beyond := _beyond_claude(schema):
            _describe(schema, {keyword: schema.pop(keyword) for keyword in beyond})
            for keyword in beyond:
                request.dropped.add(f"{output.field}.{keyword}")
    for schema in _objects(root):
        schema["additionalProperties"] = False
    return described_schema(output)


def described_schema(output: OutputFormat) -> Json | None:
    """For APIs in which the format has no description of its own."""
    if output.schema is None or not output.description:
        return output.schema
    own = output.schema.get("description")
    return {**output.schema, "description": f"{output.description}\n\n{own}" if own else output.description}


def json_instruction(output: OutputFormat, request: Request) -> Text:
    """Asks in words for a format that the provider cannot enforce, and reports that it is not enforced."""
    request.dropped.add(output.field)
    text = "Answer with one JSON object and nothing else: no prose and no code fence."
    if schema := described_schema(output):
        text += f" It must match this JSON Schema: {msgspec.json.encode(schema).decode()}"
    return Text(text)
