"""What answers the decoders' questions for a whole step, and the one that does so on the host."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from endpoint.decoding import reference
from endpoint.decoding.questions import Question

# One path's logits, in the form that the sampler keeps them.
LogitRow = Any
Asked = tuple[Question[Any], LogitRow]


class Sampler(Protocol):
    # Each call of `answer` waits for a device, so the questions after drafted tokens should come along.
    looks_ahead: bool

    def rows(self, logits: Tensor) -> Sequence[LogitRow]:
        """Takes over a runner's result."""

    def copy(self, row: LogitRow) -> LogitRow:
        """A row to keep for long, which does not hold on to the rest of its batch."""

    def answer(self, asked: Sequence[Asked], fresh: Sequence[LogitRow] = ()) -> list[bool]:
        """Answers the questions, and says of each fresh row whether it is finite.

        The answer to a question on a row that is not finite means nothing.
        """


class HostSampler:
    looks_ahead = False

    def rows(self, logits: Tensor) -> Sequence[LogitRow]:
        return list(logits.cpu().numpy())

    def copy(self, row: LogitRow) -> LogitRow:
        return row.copy()

    def answer(self, asked: Sequence[Asked], fresh: Sequence[LogitRow] = ()) -> list[bool]:
        finite = [bool(np.isfinite(row.max())) for row in fresh]
        all_finite = all(finite)
        for question, row in asked:
            if all_finite or np.isfinite(row.max()):
                reference.answer(question, row)
        return finite
