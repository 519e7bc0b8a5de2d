"""A response's events. One output item is open at a time, and each is added, filled and then done."""

import itertools
from collections.abc import Iterator, Sequence

from endpoint.dialects.exchange import Fault, Json
from endpoint.dialects.openai import envelope
from endpoint.dialects.openai.responses import output_items as items
from endpoint.events import Ended, Event, Finished, Started, Text, Token, ToolCall

# For each type of call, the key of what the model wrote.
_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}


class ResponseStream:
    def __init__(self, writer: items.ResponseWriter) -> None:
        self._writer = writer
        self._numbers = itertools.count()
        self._started: Started | None = None
        self._finished: Finished | None = None
        self._done: list[Json] = []
        # The open item as it was added, and what it has been sent since.
        self._item: Json = {}
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        # Tokens whose text is still held back. Their log-probabilities go with that text.
        self._unsent: list[Token] = []
        # A call that fails comes back as text, and only the end of the reply says which calls did.
        self._after_call: list[Token | Text | ToolCall] = []

    def __call__(self, events: Sequence[Event]) -> Iterator[Json]:
        for event in events:
            match event:
                case Started():
                    self._started = event
                    yield self._event("created", response=self._writer.begun(event))
                    yield self._event("in_progress", response=self._writer.begun(event))
                case Token() | Text() | ToolCall() if self._must_wait(event):
                    self._after_call.append(event)
                case Token() | Text() | ToolCall():
                    yield from self._send(event)
                case Finished():
                    yield from self._finish(event)
                case Ended():
                    assert self._started is not None and self._finished is not None
                    response = self._writer.ended(self._started, self._finished, event, self._done)
                    yield self._event(response["status"], response=response)

    def error(self, fault: Fault) -> Json:
        """The protocol's event is flat, but the SDK raises only for one with an `error` object."""
        _, body = envelope.WIRE.error(fault)
        return body["error"] | body | {"type": "error", "sequence_number": next(self._numbers)}

    def _must_wait(self, event: Token | Text | ToolCall) -> bool:
        has_text = not isinstance(event, ToolCall) and bool(event.text)
        return bool(self._after_call) or (has_text and self._item.get("type") in _CALLS)

    def _send(self, event: Token | Text | ToolCall) -> Iterator[Json]:
        return self._call(event) if isinstance(event, ToolCall) else self._write(event)

    def _write(self, event: Token | Text) -> Iterator[Json]:
        if isinstance(event, Token):
            self._unsent.append(event)
        if event.reasoning:
            if self._item.get("type") != "reasoning":
                yield from self._open(items.reasoning_item([], "in_progress"))
            self._pieces.append(event.reasoning)
            yield self._part_event("reasoning_text.delta", delta=event.reasoning)
        if event.text:
            if self._item.get("type") != "message":
                yield from self._open(items.message_item([], "in_progress"))
            logprobs = self._take_logprobs()
            self._pieces.append(event.text)
            yield self._part_event("output_text.delta", delta=event.text, logprobs=logprobs)

    def _take_logprobs(self) -> list[Json]:
        logprobs = self._writer.logprobs(self._unsent)
        self._unsent = []
        self._logprobs += logprobs
        return logprobs

    def _call(self, event: ToolCall) -> Iterator[Json]:
        self._unsent = []
        if event.name is not None:
            yield from self._open(items.call_item(event, "", "in_progress"))
        if event.arguments:
            self._pieces.append(event.arguments)
            yield self._call_event("delta", delta=event.arguments)

    def _finish(self, finished: Finished) -> Iterator[Json]:
        self._finished = finished
        for event in self._after_call:
            yield from self._send(event)
        if self._item.get("type") in (None, "reasoning"):
            yield from self._open(items.message_item([], "in_progress"))
        if self._item["type"] == "message":
            self._take_logprobs()
            yield from self._close(items.status_of(finished))
        else:
            yield from self._close(self._status())

    def _status(self) -> str:
        """Of the open item, when another follows it or it is a call."""
        if self._finished is None or self._item["type"] not in _CALLS:
            return "completed"
        is_whole = any(call.id == self._item["call_id"] for call in self._finished.tool_calls)
        return "completed" if is_whole else "incomplete"

    def _open(self, item: Json) -> Iterator[Json]:
        if self._item:
            yield from self._close(self._status())
        self._item = item
        yield self._event("output_item.added", output_index=len(self._done), item=item)
        if item["type"] not in _CALLS:
            yield self._part_event("content_part.added", part=self._part())

    def _close(self, status: str) -> Iterator[Json]:
        item = self._item | {"status": status}
        text = "".join(self._pieces)
        if key := _CALLS.get(item["type"]):
            item[key] = text
            yield self._call_event("done", name=item["name"], **{key: text})
        else:
            item["content"] = [self._part()]
            if item["type"] == "reasoning":
                yield self._part_event("reasoning_text.done", text=text)
            else:
                yield self._part_event("output_text.done", text=text, logprobs=self._logprobs)
            yield self._part_event("content_part.done", part=self._part())
        yield self._event("output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._item = {}
        self._pieces = []
        self._logprobs = []

    def _part(self) -> Json:
        text = "".join(self._pieces)
        if self._item["type"] == "reasoning":
            return items.reasoning_part(text)
        return items.text_part(text, list(self._logprobs))

    def _call_event(self, stage: str, **fields: object) -> Json:
        kind = self._item["type"]
        return self._item_event(f"{kind}_{_CALLS[kind]}.{stage}", **fields)

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._done), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
