"""The text that a request's quotes are stretches of."""

from collections.abc import Mapping

from endpoint.errors import RequestError
from endpoint.request import Request


def quoted_text(request: Request, limit: int, schemas: int = 1) -> str:
    """Each of the `schemas` that quote needs a copy of it, and `limit` is on all the copies together."""
    text, origin = request.quote_from, ""
    if text is None:
        text, origin = _default_source(request)
    if len(text) * schemas > limit:
        copies = f" for each of {schemas} schemas with quotes" if schemas > 1 else ""
        reason = f"{origin}has {len(text)} characters{copies}, above max_quote_chars ({limit})"
        raise RequestError("quote_from", f"{reason}; shorten it or raise the limit")
    return text


def _default_source(request: Request) -> tuple[str, str]:
    """The text, and how a message about it begins."""
    if isinstance(request.prompt, str):
        return request.prompt, "is the prompt by default, which "
    for message in reversed(request.prompt):
        if isinstance(message, Mapping) and message["role"] == "user":
            content = message["content"]
            parts = [content] if isinstance(content, str) else content
            text = "\n".join(part for part in parts if isinstance(part, str))
            return text, "is the last user message by default, which "
    raise RequestError("quote_from", "is needed, since there is no user message or text prompt to quote from")
