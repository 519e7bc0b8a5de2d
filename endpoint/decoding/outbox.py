"""Where a request's samples are numbered and turned into events."""

from collections.abc import Callable

from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.distinct import Drawn
from endpoint.decoding.sample import Draft, scored
from endpoint.decoding.task import Task
from endpoint.events import Aligned, Event, Finished, Text, Token


class Outbox:
    def __init__(self, task: Task, emit: Callable[[Event], None], trie: Trie | None) -> None:
        self._task, self._emit, self._trie = task, emit, trie
        self._live: dict[Draft, tuple[int, int]] = {}
        self._numbered = 0
        self.drawn = Drawn(task) if task.distinct else None
        # Attempts since the last sample.
        self.attempts = 0
        self.warnings: list[str] = []

    @property
    def exhausted(self) -> bool:
        return self.drawn is not None and self.drawn.exhausted

    @property
    def missing(self) -> int:
        """How many samples are neither sent nor being streamed."""
        return 0 if self.exhausted else self._task.n - self._numbered

    def stream(self, draft: Draft) -> None:
        """Sends what is new in a draft that is sure to be kept. With `distinct`, none is."""
        if self.drawn is None:
            self._send_tokens(draft)

    def finish(self, draft: Draft, method: str, *, exact: bool = False) -> bool:
        """Sends a finished draft, unless it repeats a text or enough are sent."""
        assert draft.reason is not None
        if draft not in self._live and not self.missing:
            return False
        if self.drawn and not self.drawn.add(draft.text, in_language=bool(draft.valid)):
            return False
        index = self._send_tokens(draft)
        del self._live[draft]
        if draft.tail:
            self._emit(Text(index=index, text=draft.tail))
        aligned = None
        if self._trie or self.drawn:
            # After the first, `distinct` draws from what is left, which is no longer the model's odds.
            exact = exact and (self.drawn is None or (index == 0 and not self._task.stop))
            bounds = self._trie.bounds() if self._trie else (0.0, 1.0)
            aligned = Aligned(method, exact, max(1, self.attempts), bounds)
        self.attempts = 0
        self._emit(
            Finished(
                index=index,
                generated_text=draft.text,
                finish_reason=draft.reason,
                generated_tokens=len(draft.steps),
                valid=draft.valid,
                logprob=sum(step.logprob or 0.0 for step in draft.steps) if self._trie else None,
                alignment=aligned,
            )
        )
        return True

    def _send_tokens(self, draft: Draft) -> int:
        if draft not in self._live:
            self._live[draft] = self._numbered, 0
            self._numbered += 1
        index, sent = self._live[draft]
        for step in draft.steps[sent:]:
            token = scored(self._task, step.token, step.logprob)
            self._emit(Token(index=index, token=token, text=step.text, top=step.top))
        self._live[draft] = index, len(draft.steps)
        return index
