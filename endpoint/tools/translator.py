"""Turning the events of a reply with calls in its text into `ToolCall` events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from endpoint.events import Event, Finished, Text, Token, ToolCall
from endpoint.tools.parser import CallParser, Delta


@dataclass
class _Reading:
    parser: CallParser
    shown: list[str] = field(default_factory=list)
    # The bytes of tokens whose text has not come yet, because it may be the start of a stop string.
    awaited: bytes = b""
    # Special tokens have no text, so each waits here with its place in `awaited`.
    markers: list[tuple[int, str]] = field(default_factory=list)

    def with_markers(self, text: str, last: bool = False) -> str:
        """`text` with the markers that were written up to its end, each in its place."""
        encoded = text.encode()
        # Decoding may drop a leading space, so the text need not start where the bytes do.
        start = self.awaited.find(encoded)
        end = len(self.awaited) if start < 0 else start + len(encoded)
        due = [marker for marker in self.markers if last or marker[0] <= end]
        self.markers = [(place - end, name) for place, name in self.markers[len(due) :]]
        self.awaited = self.awaited[end:]
        for place, name in reversed(due):
            cut = max(place - start, 0)
            encoded = encoded[:cut] + name.encode() + encoded[cut:]
        return encoded.decode(errors="replace")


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
        if isinstance(event, Token) and event.token.id in self.markers:
            sample.markers.append((len(sample.awaited), self.markers[event.token.id]))
        elif isinstance(event, Token) and not event.token.special:
            sample.awaited += event.token.piece
        pieces = sample.parser.feed(sample.with_markers(event.text))
        events = _events(sample, event, pieces)
        if isinstance(event, Text):
            return events
        if events and isinstance(events[0], Text):
            return [replace(event, text=events[0].text), *events[1:]]
        return [replace(event, text=""), *events]

    def _finish(self, sample: _Reading, event: Finished) -> list[Event]:
        parser = sample.parser
        # A stop string removes what follows it, markers included.
        rest = sample.with_markers("", last=event.finish_reason != "stop_sequence")
        pieces = parser.feed(rest) + parser.finish(event.finish_reason == "eos_token")
        events = _events(sample, event, pieces)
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
