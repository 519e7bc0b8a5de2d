"""One thought: drawn by an ordinary decoder with no grammar, which is left off where the answer begins."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from endpoint.decoding.decode import decode
from endpoint.decoding.protocol import Decoder, TimeUp, ask
from endpoint.decoding.questions import Score
from endpoint.decoding.sample import scored
from endpoint.decoding.task import Task
from endpoint.events import Event, Finished, Text, Token
from endpoint.grammar.spelling import fewest_tokens
from endpoint.reasoning.policy import ThoughtPlan
from endpoint.reasoning.stages import Stage, ThoughtReader

Emit = Callable[[Event], None]

# Mixed into the seed of the second of two decoders, which must not use the first one's random numbers.
_OTHER_STREAM = 0x9E3779B97F4A7C15


class Thought:
    """Emits the tokens before the answer as sample `index`, and then turns the answer's events into its own.

    Where nothing sets the answer apart from free text, the thought's decoder carries on and writes it too.
    """

    def __init__(self, plan: ThoughtPlan, task: Task, index: int, emit: Emit) -> None:
        self._plan = plan
        self._task = task
        self._index = index
        self._emit = emit
        self._reader = ThoughtReader(plan.style, plan.stage)
        self.events: list[Token | Text] = []
        self._tokens: list[int] = []
        # Tokens that may yet turn out to be the opener.
        self._pending: list[Token] = []
        self._opened = plan.stage is Stage.THINKING
        # What we still have to write before the answer. None until the model has had its say.
        self._rest: tuple[int, ...] | None = None
        self._free_answer: list[str] = []
        self._sample_is_over = False
        has_stops = bool(task.stop or task.stop_token_ids)
        # Stops belong to the answer, unless the reply is the whole text as the model wrote it.
        same_stops = not has_stops or (plan.whole_text and plan.budget is None)
        self._carries_on = task.grammar is None and same_stops and not plan.shared and not plan.bridge

    def draw(self) -> Decoder[Task | None]:
        """Returns the task for the answer, or None if the sample has finished."""
        with closing(decode(self._free_task(), None, self._take)) as decoder:
            for questions in decoder:
                if self._rest is not None:
                    break
                try:
                    yield questions
                except TimeUp:
                    with suppress(StopIteration):
                        decoder.throw(TimeUp())
                    raise
        if self._sample_is_over:
            return None
        yield from self._write(self._rest if self._rest is not None else self._early_ending())
        return self._answer_task()

    def before(self, answer: Finished) -> Finished:
        """The result of the answer's decoder as that of the whole sample."""
        text = "".join(event.text for event in self.events)
        return replace(
            answer,
            generated_text=text + answer.generated_text,
            generated_tokens=len(self._tokens) + answer.generated_tokens,
            reasoning_content=self._reader.text or None,
            reasoning_tokens=len(self._tokens) if self._opened else 0,
        )

    def _free_task(self) -> Task:
        task = self._task
        free = replace(task, grammar=None, syntax=None, alignment="mask", n=1, distinct=False, records=False)
        if task.alignment != "mask" and task.logprobs is None:
            free = replace(free, logprobs=0)  # The aligned methods score every token.
        if not self._carries_on:
            free = replace(free, stop=(), stop_token_ids=frozenset())
        if task.grammar is not None:
            free = replace(free, seed=task.seed ^ _OTHER_STREAM)
        if self._plan.shared and (self._plan.budget == 0 or self._plan.stage is Stage.GAP):
            # No thought is wanted, so every request must start its answer after the same tokens.
            free = replace(free, sampling=replace(task.sampling, do_sample=False))
        return free

    def _answer_task(self) -> Task:
        task = self._task
        used = len(self._tokens)
        if not used:
            return self._plan.for_answer(task)
        least = task.sampling.min_new_tokens
        return replace(
            task,
            start=task.start.then(*self._tokens),
            max_new_tokens=task.max_new_tokens - used,
            sampling=replace(task.sampling, min_new_tokens=least and max(0, least - used)),
            strip_leading_space=task.strip_leading_space and not self._plan.whole_text,
            seed=task.seed ^ _OTHER_STREAM if task.grammar is None else task.seed,
        )

    def _take(self, event: Event) -> None:
        if self._rest is not None:
            return
        if isinstance(event, Finished):
            self._take_ending(event)
        elif isinstance(event, Token | Text) and self._reader.stage is Stage.ANSWER:
            self._pass_on(event)
        elif isinstance(event, Token):
            self._take_token(event)
        elif isinstance(event, Text) and self._reader.stage is Stage.OPENING:
            self._decline_thought(event)
        elif isinstance(event, Text):
            self._keep(event, "")

    def _take_token(self, event: Token) -> None:
        reader = self._reader
        stage = reader.stage
        is_end = event.token.id in self._task.vocabulary.end_tokens
        if stage is Stage.THINKING and is_end and self._task.grammar is not None:
            self._rest = self._early_ending()
            return
        reasoning = reader.read(event.token)
        if reader.stage is Stage.OPENING:
            self._pending.append(event)
            return
        if stage is Stage.OPENING and reader.stage is Stage.ANSWER and reader.overlap is None:
            self._decline_thought(event)
            return
        if stage is Stage.OPENING:
            self._opened = True
            for pending in self._pending:
                self._keep(pending, "")
            self._pending = []
        if reader.stage is Stage.ANSWER:
            self._begin_answer(event, reasoning)
            return
        self._keep(event, reasoning)
        budget = self._plan.budget
        if reader.stage is Stage.GAP and self._plan.bridge:
            self._rest = self._plan.bridge
        elif reader.stage is Stage.THINKING and budget is not None and reader.length >= budget and not is_end:
            self._rest = self._early_ending()

    def _decline_thought(self, *events: Token | Text) -> None:
        self._reader.stage = Stage.ANSWER
        if not self._carries_on:
            self._rest = self._plan.header
            return
        for event in (*self._pending, *events):
            self._pass_on(event)

    def _begin_answer(self, event: Token, reasoning: str) -> None:
        """`event` is the first token with something of the answer in it."""
        end_of_thought, start = self._reader.overlap or (b"", None)
        if self._carries_on:
            text = event.text if start is None else start.decode(errors="ignore")
            shown = event.text if self._plan.whole_text else text.lstrip()
            self._pass_on(replace(event, text=shown, reasoning=reasoning))
            return
        # The answer's decoder draws that part again, under its own rules.
        if reasoning:
            self._keep(Text(index=self._index, text=""), reasoning)
        self._rest = (fewest_tokens(self._task.vocabulary, end_of_thought) or ()) + self._plan.bridge

    def _take_ending(self, event: Finished) -> None:
        if self._reader.stage is Stage.OPENING:
            self._decline_thought()
        if self._rest is not None or self._task.grammar is not None:
            return
        self._flush()
        self._sample_is_over = True
        answer = replace(
            event,
            index=self._index,
            generated_text="".join(self._free_answer),
            generated_tokens=event.generated_tokens - len(self._tokens),
        )
        self._emit(self.before(answer))

    def _early_ending(self) -> tuple[int, ...]:
        """What closes the thought for the model and leads on to the answer."""
        if self._reader.stage is not Stage.THINKING:
            return ()
        self._flush()
        tokens = self._plan.closing
        if self._reader.ends_in_newline and self._task.vocabulary.pieces[tokens[0]] == b"\n":
            tokens = tokens[1:]
        return tokens + self._plan.bridge

    def _write(self, tokens: tuple[int, ...]) -> Decoder[None]:
        task = self._task
        for token in tokens[: task.max_new_tokens - len(self._tokens)]:
            event = Token(index=self._index, token=scored(task, token, None), text="")
            if task.scored:
                path = task.start.then(*self._tokens)
                question = Score(path=path, tokens=[token], mask=task.drawable, top=task.logprobs or 0)
                scores = yield from ask(question)
                top = tuple(scored(task, *entry) for entry in scores.top)
                event = replace(event, token=scored(task, token, scores.logprobs[0]), top=top)
            if not (event.token.special and task.skip_special_tokens):
                event = replace(event, text=event.token.piece.decode(errors="replace"))
            self._keep(event, "")

    def _flush(self) -> None:
        if held := self._reader.flush():
            self._keep(Text(index=self._index, text=""), held)

    def _keep(self, event: Token | Text, reasoning: str) -> None:
        """Emits an event from before the answer."""
        text = event.text if self._plan.whole_text else ""
        event = replace(event, index=self._index, text=text, reasoning=reasoning)
        if isinstance(event, Token):
            self._tokens.append(event.token.id)
        self.events.append(event)
        self._emit(event)

    def _pass_on(self, event: Token | Text) -> None:
        """Emits an event of a free answer."""
        self._free_answer.append(event.text)
        self._emit(event if event.index == self._index else replace(event, index=self._index))
