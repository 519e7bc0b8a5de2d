"""Where a request's samples are numbered and turned into events."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.distinct import Drawn
from endpoint.decoding.protocol import Decoder, TimeUp
from endpoint.decoding.sample import SampleState, scored
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask
from endpoint.events import Aligned, Event, Finished, Text, Token
from endpoint.json_text import Unescaper

# Looks at a finished sample before its `Finished` is sent. It may ask questions, and add extras and warnings.
Review = Callable[[SampleState], Decoder[None]]

_UNREVIEWED = "max_time: the deadline came before every sample's probabilities were worked out"


class Outbox:
    def __init__(
        self, task: Task, emit: Callable[[Event], None], trie: Trie | None, review: Review | None = None
    ) -> None:
        self._task = task
        self._emit = emit
        self._trie = trie
        self._review = review
        self._unescapes = task.grammar is not None and task.grammar.has_escapes
        # For each sample that is being streamed: its index, how many tokens are sent, and its filter.
        self._live: dict[SampleState, tuple[int, int, Unescaper]] = {}
        self._numbered = 0
        self._unreviewed: deque[tuple[SampleState, Finished]] = deque()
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

    def remaining(self, sample: SampleState, allowed: TokenMask | None) -> TokenMask | None:
        """`allowed`, less what `distinct` rules out."""
        if self.drawn is None or allowed is None:
            return allowed
        return self.drawn.restrict(sample.data, allowed, is_first=not sample.steps)

    def stream(self, sample: SampleState) -> None:
        """Sends what is new in a sample that is sure to be kept. With `distinct`, none is."""
        if self.drawn is None:
            self._send_tokens(sample)

    def finish(self, sample: SampleState, method: str, *, exact: bool = False) -> bool:
        """Sends a finished sample, unless it repeats a text or enough are sent."""
        assert sample.reason is not None
        if sample not in self._live and not self.missing:
            return False
        if self.drawn and not self.drawn.add(sample.text, in_language=bool(sample.valid)):
            return False
        index = self._send_tokens(sample)
        _, _, unescaper = self._live.pop(sample)
        if tail := unescaper.add(sample.tail, is_last=True):
            self._emit(Text(index=index, text=tail))
        finished = Finished(
            index=index,
            generated_text=Unescaper(self._unescapes).add(sample.text, is_last=True),
            finish_reason=sample.reason,
            generated_tokens=len(sample.steps),
            valid=sample.valid,
            logprob=sum(step.logprob or 0.0 for step in sample.steps) if self._trie else None,
            alignment=self._alignment(index, method, exact),
        )
        self.attempts = 0
        if self._review:
            self._unreviewed.append((sample, finished))
        else:
            self._emit(finished)
        return True

    def next_review(self) -> Decoder[None] | None:
        return self._reviewing(*self._unreviewed.popleft()) if self._unreviewed else None

    def skip_reviews(self) -> None:
        """Sends the samples that wait for a review without one, when time is up."""
        while self._unreviewed:
            self._emit(self._unreviewed.popleft()[1])

    def _reviewing(self, sample: SampleState, finished: Finished) -> Decoder[None]:
        assert self._review is not None
        try:
            yield from self._review(sample)
        except TimeUp:
            sample.warnings.append(_UNREVIEWED)
        for warning in sample.warnings:
            if warning not in self.warnings:
                self.warnings.append(warning)
        self._emit(replace(finished, **sample.extras))

    def _alignment(self, index: int, method: str, exact: bool) -> Aligned | None:
        if not (self._trie or self.drawn):
            return None
        # After the first, `distinct` draws from what is left, which is no longer the model's odds.
        if self.drawn and (index > 0 or self._task.stop):
            exact = False
        bounds = self._trie.bounds() if self._trie else (0.0, 1.0)
        return Aligned(method, exact, max(1, self.attempts), bounds)

    def _send_tokens(self, sample: SampleState) -> int:
        if sample not in self._live:
            self._live[sample] = self._numbered, 0, Unescaper(self._unescapes)
            self._numbered += 1
        task = self._task
        index, sent, unescaper = self._live[sample]
        for step in sample.steps[sent:]:
            # A recorded step has a log-probability even when the request did not ask for them.
            token = scored(task, step.token, step.logprob if task.scored else None)
            top = tuple(scored(task, *entry) for entry in step.top) if step.top else ()
            self._emit(Token(index=index, token=token, text=unescaper.add(step.text), top=top))
        self._live[sample] = index, len(sample.steps), unescaper
        return index
