"""Ends samples at tokens that the engine does not treat as end tokens, such as an infill's own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from endpoint.events import Ended, Event, Failed, Finished, Text, Token
from endpoint.request import Request


class Cutoff:
    """Stands between the service and `deliver`. What still runs at the end is cancelled by the server."""

    def __init__(
        self, requests: Sequence[Request], end_tokens: frozenset[int], deliver: Callable[[Event], None]
    ) -> None:
        self._requests = requests
        self._end_tokens = end_tokens
        self._deliver = deliver
        self._tokens: dict[tuple[int, int], list[Token]] = {}
        self._finished: list[set[int]] = [set() for _ in requests]
        self._ended: set[int] = set()

    def __call__(self, event: Event) -> None:
        if event.item in self._ended or getattr(event, "index", None) in self._finished[event.item]:
            return
        match event:
            case Token() if event.token.id in self._end_tokens:
                return self._cut(event)
            case Token():
                self._tokens.setdefault((event.item, event.index), []).append(event)
            case Finished():
                return self._finish(event)
            case Ended() | Failed():
                self._ended.add(event.item)
        self._deliver(event)

    def _cut(self, event: Token) -> None:
        item, index = event.item, event.index
        tokens = self._tokens.pop((item, index), [])
        spelled = b"".join(earlier.token.piece for earlier in tokens if not earlier.token.special)
        text = spelled[len(self._requests[item].forced_prefix) :].decode(errors="replace")
        self._deliver(replace(event, text=""))
        if held_back := text[sum(len(earlier.text) for earlier in tokens) :]:
            self._deliver(Text(item=item, index=index, text=held_back))
        count = len(tokens) + 1
        self._finish(
            Finished(
                item=item, index=index, generated_text=text, finish_reason="eos_token", generated_tokens=count
            )
        )

    def _finish(self, event: Finished) -> None:
        self._deliver(event)
        self._finished[event.item].add(event.index)
        if len(self._finished[event.item]) == self._requests[event.item].n:
            self._ended.add(event.item)
            self._deliver(Ended(item=event.item))
