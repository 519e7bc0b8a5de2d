"""The decoder of a request whose samples may think before they answer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from endpoint.decoding.protocol import Decoder, TimeUp, gather
from endpoint.decoding.task import Task
from endpoint.events import Ended, Event, Finished, Text, Token, ToolCall
from endpoint.reasoning.policy import ThoughtPlan
from endpoint.reasoning.thought import Emit, Thought

# Decodes a task from its `start`, and emits its samples and then `Ended`.
AnswerDecoder = Callable[[Task, Emit], Decoder[None]]


def think_then_answer(plan: ThoughtPlan, task: Task, answer: AnswerDecoder, emit: Emit) -> Decoder[None]:
    """Emits the samples and then `Ended`."""
    samples = _ThinkingSamples(plan, task, answer, emit)
    with suppress(TimeUp):
        if plan.shared:
            yield from samples.run(task, 0)
        else:
            alone = (samples.run(replace(task, n=1, first_sample=index), index) for index in range(task.n))
            yield from gather(alone, task.width)
    samples.end()


class _ThinkingSamples:
    def __init__(self, plan: ThoughtPlan, task: Task, answer: AnswerDecoder, emit: Emit) -> None:
        self._plan = plan
        self._task = task
        self._answer = answer
        self._emit = emit
        self._thoughts: dict[int, Thought] = {}
        self._finished: set[int] = set()
        self._endings: list[Ended] = []

    def run(self, task: Task, first: int) -> Decoder[None]:
        """One thought, and then the task's samples, numbered from `first`."""
        thought = Thought(self._plan, task, first, self._send)
        self._thoughts[first] = thought
        answer_task = yield from thought.draw()
        if answer_task is None:
            missing = f"distinct: {task.n - 1} samples are missing, as the reply ended inside their thought"
            self._endings.append(Ended(warnings=(missing,) if task.n > 1 else ()))
            return

        def relay(event: Event) -> None:
            if isinstance(event, Ended):
                self._endings.append(event)
            elif isinstance(event, Token | Text | ToolCall | Finished):
                self._relay(thought, replace(event, index=first + event.index) if first else event)

        yield from self._answer(answer_task, relay)

    def end(self) -> None:
        """Finishes the samples that the deadline left without an answer, and then the request."""
        task = self._task
        answered = self._plan.shared and self._endings
        for index in range(0 if answered else task.n):
            if index in self._finished:
                continue
            valid = None if task.grammar is None else False
            nothing = Finished(
                index=index, generated_text="", finish_reason="time", generated_tokens=0, valid=valid
            )
            thought = self._thoughts.get(index)
            self._emit(thought.before(nothing) if thought else nothing)
        warnings = [warning for ending in self._endings for warning in ending.warnings]
        exhausted = any(ending.exhausted for ending in self._endings)
        self._emit(Ended(exhausted=exhausted, warnings=tuple(dict.fromkeys(warnings))))

    def _relay(self, thought: Thought, event: Token | Text | ToolCall | Finished) -> None:
        if event.index not in self._thoughts:
            # Every sample's events hold its whole thought, also one that it shares.
            self._thoughts[event.index] = thought
            for earlier in thought.events:
                self._emit(replace(earlier, index=event.index))
        self._send(thought.before(event) if isinstance(event, Finished) else event)

    def _send(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._finished.add(event.index)
        self._emit(event)
