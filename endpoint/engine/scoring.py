"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Sequence

from endpoint.decoding.questions import Score, ScorePrompt
from endpoint.engine.sampler import Asked, LogitRow


def ask_about_chunk(
    scoring: ScorePrompt, ids: Sequence[int], end: int, rows: Sequence[LogitRow]
) -> list[Asked]:
    """A question for each token still unscored. `rows` are the logits of the last tokens before `end`."""
    asked: list[Asked] = []
    for place, row in enumerate(rows, end - len(rows) + 1):
        if len(scoring.so_far) <= place < len(ids):
            # A model may read tokens, such as an image's, that it has no logit for.
            tokens = [ids[place]] if ids[place] < len(row) else []
            asked.append((Score(path=scoring.path, tokens=tokens), row))
    return asked


def add_chunk(scoring: ScorePrompt, answered: list[Asked]) -> None:
    for question, _ in answered:
        assert question.answer is not None
        scoring.so_far.append(next(iter(question.answer.logprobs), None))
