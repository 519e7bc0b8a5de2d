"""Turning the events of a reply with calls in its text into `ToolCall` events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from endpoint.events import Event, Finished, Text, Token, ToolCall
from endpoint.tools.parser import CallParser, Delta


@dataclass
class _Reading:
    parser: CallParser
    shown: list[str] = field(default_factory=list)


@dataclass
class Translator:
    """Takes the events of one decoder, in order and from one thread, and returns those to pass on."""

    new_parser: Callable[[], CallParser]
    # The special tokens that are part of a call, by id.
    markers: Mapping[int, str]
    # Judges a reply without calls. None if any text will do.
    accepts_text: Callable[[str], bool] | None = None
    _samples: dict[int, _Reading] = field(default_factory=dict, init=False)

    def __call__(self, event: Event) -> list[Event]:
        if not isinstance(event, Token | Text | Finished):
            return [event]
        if event.index not in self._samples:
            self._samples[event.index] = _Reading(self.new_parser())
        sample = self._samples[event.index]
        if isinstance(event, Finished):
            return self._finish(self._samples.pop(event.index), event)
        # A special token has no text of its own.
        marker = self.markers.get(event.token.id, "") if isinstance(event, Token) else ""
        events = _events(sample, event, sample.parser.feed(event.text + marker))
        if isinstance(event, Text):
            return events
        if events and isinstance(events[0], Text):
            return [replace(event, text=events[0].text), *events[1:]]
        return [replace(event, text=""), *events]

    def _finish(self, sample: _Reading, event: Finished) -> list[Event]:
        parser = sample.parser
        events = _events(sample, event, parser.finish(event.finish_reason == "eos_token"))
        text = "".join(sample.shown)
        valid = None
        if parser.failed or parser.calls:
            valid = not parser.failed and event.valid is not False
        elif self.accepts_text:
            valid = self.accepts_text(text)
        return [*events, replace(event, generated_text=text, tool_calls=tuple(parser.calls), valid=valid)]


def _events(sample: _Reading, source: Token | Text | Finished, pieces: list[str | Delta]) -> list[Event]:
    events: list[Event] = []
    item = source.item
    index = source.index
    for piece in pieces:
        if isinstance(piece, Delta):
            events.append(
                ToolCall(
                    item=item,
                    index=index,
                    call=piece.call,
                    id=piece.id,
                    name=piece.name,
                    arguments=piece.arguments,
                )
            )
            continue
        sample.shown.append(piece)
        if events and isinstance(last := events[-1], Text):
            events[-1] = replace(last, text=last.text + piece)
        else:
            events.append(Text(item=item, index=index, text=piece))
    return events
