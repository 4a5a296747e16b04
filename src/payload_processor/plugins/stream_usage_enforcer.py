"""`stream-usage-enforcer`: asks for token counts in Chat and Completions streams, which omit them unasked."""

import msgspec

from payload_processor.formats.json_object import JsonError, JsonObject
from payload_processor.plugin_api import ApiFormat, Request, RequestPlugin

# Servers built on pydantic, such as vLLM, stream for any of these, and would then go unmetered.
_TRUE = frozenset({"true", "t", "yes", "y", "on", "1", "1.0"})


def _takes_stream_options(request: Request) -> bool:
    if request.body_format is None:
        # Such as Azure's `/openai/deployments/<name>/chat/completions`.
        return request.path.endswith("/completions")
    return request.body_format in (ApiFormat.CHAT, ApiFormat.COMPLETIONS)


def _with_usage(raw: msgspec.Raw | None) -> msgspec.Raw | None:
    """None if they ask for it already. The copy made here is gone before `Body.set` makes its own."""
    try:
        options = JsonObject(bytes(raw) if raw and memoryview(raw)[0] == ord("{") else b"{}")
    except JsonError:
        options = JsonObject(b"{}")
    if options.raw("include_usage") == msgspec.Raw(b"true"):
        return None
    options.set("include_usage", True)
    return msgspec.Raw(b"".join(options.pieces()))


class StreamUsageEnforcer(RequestPlugin):
    async def on_request(self, request: Request) -> None:
        body = request.body
        if not _takes_stream_options(request) or str(body.scalar("stream")).lower() not in _TRUE:
            return
        if (options := _with_usage(body.raw("stream_options"))) is not None:
            body.set("stream_options", options)
