"""Turning the events of a reply with calls in its text into `ToolCall` events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from endpoint.events import Event, Finished, Text, Token
from endpoint.tools.parser import CallParser


@dataclass
class Translator:
    """Takes the events of one decoder, in order and from one thread, and returns those to pass on."""

    new_parser: Callable[[], CallParser]
    # The special tokens that are part of a call, by id.
    markers: Mapping[int, str]
    # Judges a reply without calls. None if any text will do.
    accepts_text: Callable[[str], bool] | None = None
    _parsers: dict[int, CallParser] = field(default_factory=dict, init=False)

    def __call__(self, event: Event) -> list[Event]:
        if not isinstance(event, Token | Text | Finished):
            return [event]
        if event.index not in self._parsers:
            self._parsers[event.index] = self.new_parser()
        parser = self._parsers[event.index]
        if isinstance(event, Finished):
            found = parser.finish(event.finish_reason == "eos_token")
        else:
            # A special token has no text of its own.
            marker = self.markers.get(event.token.id, "") if isinstance(event, Token) else ""
            found = parser.feed(event.text + marker)
        events: list[Event] = [replace(each, item=event.item, index=event.index) for each in found]
        if isinstance(event, Finished):
            return [*events, self._result(self._parsers.pop(event.index), event)]
        if isinstance(event, Text):
            return events
        if events and isinstance(events[0], Text):
            return [replace(event, text=events[0].text), *events[1:]]
        return [replace(event, text=""), *events]

    def _result(self, parser: CallParser, event: Finished) -> Finished:
        valid = None
        if parser.failed or parser.calls:
            valid = not parser.failed and event.valid is not False
        elif self.accepts_text:
            valid = self.accepts_text(parser.text)
        return replace(event, generated_text=parser.text, tool_calls=tuple(parser.calls), valid=valid)
