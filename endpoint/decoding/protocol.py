"""How decoders talk to an engine.

A decoder is a generator. It yields questions, each about the next token after some path, and is resumed
once all of them are answered. It knows nothing of batches or caches: to append, fork or go back is just
to ask about another path. When its time is up, `TimeUp` is thrown into it.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from endpoint.decoding.questions import Prepare, Question

Result = TypeVar("Result")
Questions = Sequence[Question[Any]]
Decoder = Generator[Questions, None, Result]


class TimeUp(Exception):
    """The request's `max_time` has passed."""


def only_prepares(questions: Questions) -> bool:
    return len(questions) == 1 and isinstance(questions[0], Prepare)


def ask(question: Question[Result]) -> Decoder[Result]:
    if question.answer is None:
        yield (question,)
    assert question.answer is not None
    return question.answer


def ask_all(questions: Sequence[Question[Result]]) -> Decoder[list[Result]]:
    """The answers in order. Every path holds a row of logits until all have theirs."""
    yield questions
    return [question.answer for question in questions if question.answer is not None]


def gather(decoders: Iterable[Decoder[Result]], width: int) -> Decoder[list[Result]]:
    """Runs the decoders side by side, up to `width` at a time, and returns their results in order."""
    results: dict[int, Result] = {}

    def run(number: int, decoder: Decoder[Result]) -> Decoder[None]:
        results[number] = yield from decoder

    runs = (run(number, decoder) for number, decoder in enumerate(decoders))
    yield from together(lambda waiting: next(runs, None), width, width + 1)
    return [results[number] for number in sorted(results)]


def together(
    launch: Callable[[Collection[Questions]], Decoder[None] | None], width: int, launches_per_step: int
) -> Decoder[None]:
    """Runs up to `width` decoders in step. `launch` sees what the running ones wait for, and may decline."""
    waiting: dict[Decoder[None], Questions] = {}

    def resume(decoder: Decoder[None]) -> Decoder[None]:
        try:
            waiting[decoder] = next(decoder)
            while only_prepares(waiting[decoder]):
                yield waiting[decoder]
                waiting[decoder] = next(decoder)
        except StopIteration:
            waiting.pop(decoder, None)

    try:
        while True:
            for _ in range(launches_per_step):
                if len(waiting) >= width:
                    break
                if (decoder := launch(waiting.values())) is None:
                    if not waiting:
                        return
                    break
                yield from resume(decoder)
            yield [question for questions in waiting.values() for question in questions]
            for decoder in list(waiting):
                yield from resume(decoder)
    except TimeUp:
        for decoder in waiting:
            with suppress(TimeUp, StopIteration):
                decoder.throw(TimeUp())
        raise
    finally:
        for decoder in waiting:
            decoder.close()
