"""Typed chat events from this server, or from any other with TGI's routes."""

import ast
import asyncio
import json
import re
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal

from huggingface_hub import AsyncInferenceClient, get_session
from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

from endpoint.errors import GenerationError, SetupError

StopReason = Literal["end_of_turn", "end_of_message", "out_of_tokens"]

_PYTHON_TAG = "<|python_tag|>"
_ENDINGS: dict[str, StopReason] = {"<|eot_id|>": "end_of_turn", "<|eom_id|>": "end_of_message"}
_CUT_OFF = "the stream ended before the reply did; the server may have stopped"


@dataclass(frozen=True)
class ParsedCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Start:
    """The server accepted the request."""


@dataclass(frozen=True)
class TextProgress:
    text: str


@dataclass(frozen=True)
class ToolCallProgress:
    """Each call is `started`, then `in_progress` with pieces of text, then `parsed` or `failed`."""

    status: Literal["started", "in_progress", "parsed", "failed"]
    # The call's place among those of the reply.
    index: int = 0
    # The new piece; for `failed`, all that could not be parsed.
    text: str = ""
    call: ParsedCall | None = None


@dataclass(frozen=True)
class Complete:
    stop_reason: StopReason
    # Under a schema with quotes: each one's `start` and `end` in the source, by JSON Pointer.
    quotes: Mapping[str, Mapping[str, int]] = field(default_factory=dict, hash=False)


ChatEvent = Start | TextProgress | ToolCallProgress | Complete


class Client:
    """`model`, if given, is the model id that the server must report before it is sent any text."""

    def __init__(
        self, url: str, *, model: str | None = None, token: str | None = None, timeout: float | None = None
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise SetupError(f"the URL must start with http:// or https://, not {url!r}")
        self._url = url.rstrip("/").removesuffix("/v1")
        self._model = model
        # With no token at all, huggingface_hub would send the user's stored Hub token to whatever the URL is.
        self._token = token or "none"
        self._timeout = timeout
        self._served: str | None = None

    async def info(self) -> dict[str, Any]:
        async with self._connect() as hub:
            return await hub.get_endpoint_info()

    async def check(self) -> str:
        """The served model's id. Raises `SetupError` if it is not the one asked for."""
        if self._served is None:
            served = (await self.info()).get("model_id")
            if not isinstance(served, str):
                raise SetupError(f"{self._url}/info has no model_id, so it is not a TGI-style server")
            if self._model not in (None, served):
                raise SetupError(f"{self._url} serves {served!r}, not {self._model!r}; check its served_name")
            self._served = served
        return self._served

    async def chat(
        self, messages: Sequence[Mapping[str, Any]], **options: Any
    ) -> AsyncGenerator[ChatEvent, None]:
        """`options` are fields of OpenAI's chat body, such as `tools`, `max_tokens` and `grammar`."""
        if options.get("n") not in (None, 1):
            raise ValueError("n: the events describe one reply; call chat once for each")
        if any(tool.get("type") == "custom" for tool in options.get("tools") or ()):
            raise ValueError("tools: the events describe functions; call a custom tool with OpenAI's client")
        model = await self.check()
        turns = [{**turn, "role": "tool"} if turn.get("role") == "ipython" else {**turn} for turn in messages]
        reply = _DeltaReader(bool(options.get("tools")))
        # A connection for each call: the library keeps a stream open until its client is closed.
        async with self._connect() as hub:
            body = options | {"stream": True}
            chunks: Any = await hub.chat_completion([*turns], model=model, stream=True, extra_body=body)
            yield Start()
            finish_reason = None
            async with aclosing(chunks):
                async for chunk in chunks:
                    for choice in chunk.choices or ():
                        for event in reply.delta(choice.delta.content, choice.delta.tool_calls or ()):
                            yield event
                        finish_reason = choice.finish_reason or finish_reason
                        reply.quotes |= choice.get("quotes") or {}
        for event in reply.finish(finish_reason):
            yield event

    async def complete(self, prompt: str, **options: Any) -> AsyncGenerator[ChatEvent, None]:
        """Continues a prompt as it is. `options` are those of `InferenceClient.text_generation`."""
        await self.check()
        reply = _DeltaReader(has_tools=False)
        async with self._connect("/generate_stream") as hub:
            outputs: Any = await hub.text_generation(prompt, stream=True, details=True, **options)
            yield Start()
            finish_reason = None
            async with aclosing(outputs):
                async for output in outputs:
                    text = output.token.text
                    if not output.token.special or text == _PYTHON_TAG or text in _ENDINGS:
                        for event in reply.delta(text, ()):
                            yield event
                    finish_reason = output.details.finish_reason if output.details else finish_reason
                    reply.quotes |= output.get("quotes") or {}
        for event in reply.finish(finish_reason):
            yield event

    async def decide(
        self, input: str | Sequence[Mapping[str, Any]], questions: Sequence[Mapping[str, Any]], **options: Any
    ) -> list[dict[str, Any]]:
        """The answers of /v1/decisions, in order. `options` are further fields of its body."""
        body = {"model": await self.check(), "input": input, "questions": questions} | options
        # The library's inference client has no call for this route.
        response = await asyncio.to_thread(
            get_session().post,
            f"{self._url}/v1/decisions",
            json=body,
            headers={"authorization": f"Bearer {self._token}"},
            timeout=self._timeout,
        )
        hf_raise_for_status(response)
        return response.json()["answers"]

    def _connect(self, route: str = "") -> AsyncInferenceClient:
        url = self._url + route
        return AsyncInferenceClient(url, provider="hf-inference", token=self._token, timeout=self._timeout)


@dataclass
class _PartialCall:
    id: str
    # None for a call in Llama 3.1's own notation, whose name is somewhere in the text.
    name: str | None
    text: str = ""


class _DeltaReader:
    def __init__(self, has_tools: bool) -> None:
        self.quotes: dict[str, Mapping[str, int]] = {}
        self._has_tools = has_tools
        self._calls: dict[int, _PartialCall] = {}
        self._tagged = False
        self._text = ""
        self._stop_reason: StopReason | None = None

    def delta(self, text: str | None, calls: Sequence[Any]) -> Iterator[ChatEvent]:
        if text in _ENDINGS:
            self._stop_reason, text = _ENDINGS[text], None
        elif text and text.startswith(_PYTHON_TAG) and not self._tagged:
            self._tagged, text = True, text.removeprefix(_PYTHON_TAG)
            yield from self._extend(0, None, None, "")
        if text and self._tagged:
            yield from self._extend(0, None, None, text)
        elif text:
            self._text += text
            yield TextProgress(text)
        for call in calls:
            yield from self._extend(
                call.index or 0, call.id, call.function.name, call.function.arguments or ""
            )

    def _extend(self, index: int, identifier: str | None, name: str | None, text: str) -> Iterator[ChatEvent]:
        # TGI repeats the id in every delta, so only the first one counts.
        if index not in self._calls:
            self._calls[index] = _PartialCall(identifier or f"call_{uuid.uuid4().hex[:24]}", name)
            yield ToolCallProgress("started", index)
        self._calls[index].name = self._calls[index].name or name
        if text:
            self._calls[index].text += text
            yield ToolCallProgress("in_progress", index, text)

    def finish(self, finish_reason: str | None) -> Iterator[ChatEvent]:
        if finish_reason is None:
            raise GenerationError(_CUT_OFF)
        # Llama 3.1 writes this form without the tag, so it can only be told from text afterwards.
        if not self._calls and not self._has_tools and _TAGGED_CALL.fullmatch(self._text.strip()):
            yield from self._extend(0, None, None, self._text)
        cut_off = finish_reason == "length"
        for index, call in self._calls.items():
            # Half a program still reads as a program.
            parsed = None if cut_off and call.name is None else _parse(call)
            yield ToolCallProgress(
                "parsed" if parsed else "failed", index, "" if parsed else call.text, parsed
            )
        natural: StopReason = "end_of_message" if self._calls else "end_of_turn"
        yield Complete("out_of_tokens" if cut_off else self._stop_reason or natural, self.quotes)


_TAGGED_CALL = re.compile(r"<function=([^>]+)>(.*)</function>", re.DOTALL)
_BUILT_IN_CALL = re.compile(r"(brave_search|wolfram_alpha)\.call\(.*", re.DOTALL)


def _parse(call: _PartialCall) -> ParsedCall | None:
    text = call.text.strip()
    try:
        name, arguments = (call.name, json.loads(text or "{}")) if call.name else _parse_llama(text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return None
    return (
        ParsedCall(call.id, name, arguments)
        if isinstance(name, str) and isinstance(arguments, dict)
        else None
    )


def _parse_llama(text: str) -> tuple[Any, Any]:
    if match := _TAGGED_CALL.fullmatch(text):
        return match[1], json.loads(match[2])
    if match := _BUILT_IN_CALL.fullmatch(text):
        node = ast.parse(text, mode="eval").body
        if not isinstance(node, ast.Call) or node.args or not all(keyword.arg for keyword in node.keywords):
            raise ValueError("a built-in tool takes only named arguments")
        return match[1], {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
    if text.startswith("{"):
        call = json.loads(text)
        return call.get("name"), call.get("parameters", call.get("arguments"))
    return ("code_interpreter", {"code": text}) if text else (None, None)
