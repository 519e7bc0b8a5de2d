"""What a decoder may ask about the next token after a path.

No answer holds a whole vector, so a sampler can leave the logits on their device. A sampler puts each
answer into its question. Log-probabilities called the model's own come before any option or mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from endpoint.decoding.logits import Ids
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import EMPTY_PATH, TokenMask, TokenPath

Answer = TypeVar("Answer")
# Tokens with the model's own log-probabilities, likeliest first.
Ranking = tuple[tuple[int, float], ...]
# A trie node lists this many of the likeliest legal tokens, so most later visits need no forward pass.
LISTED_AT_FIRST = 16


class Speculator(Protocol):
    def draft(self, question: "Question[Any]", limit: int) -> tuple[int, ...]:
        """Up to `limit` tokens that may follow the question's path."""

    def ahead(self, question: "Question[Any]", draft: tuple[int, ...]) -> "Sequence[Question[Any]]":
        """The question that would come after each drafted token, as far as that can be known now."""


@dataclass(eq=False, kw_only=True)
class Question(Generic[Answer]):
    path: TokenPath
    # The tokens that the grammar allows, or None for all.
    mask: TokenMask | None = None
    # Given in place of `mask`, so that the engine can compute it while the device runs the pass.
    find_mask: Callable[[], TokenMask | None] | None = None
    # Other samples will start from this path, so its logits are worth keeping.
    is_start: bool = False
    speculator: Speculator | None = None
    answer: Answer | None = None

    def prepare(self) -> None:
        """Does the part that needs no logits."""
        if self.find_mask is not None:
            self.mask = self.find_mask()
            self.find_mask = None


@dataclass(eq=False, kw_only=True)
class Pause(Question[bool]):
    """Needs nothing. It lets other requests run while the path keeps its keys and values."""

    answer: bool | None = True


@dataclass(eq=False, kw_only=True)
class Prepare(Pause):
    """Asked alone, for a mask that the decoder needs before it knows its question. It takes no step.

    The engine may have `find_mask` run by another thread, and then the whole request waits where it is.
    """


class Scores(NamedTuple):
    logprobs: list[float]
    # The log of the probability of all tokens in the mask.
    mass: float
    top: Ranking


@dataclass(eq=False, kw_only=True)
class Score(Question[Scores]):
    """The model's own log-probabilities of `tokens`, of the whole mask, and of the mask's `top` likeliest."""

    tokens: Sequence[int] = ()
    top: int = 0


@dataclass(eq=False, kw_only=True)
class ScorePrompt(Question[list[float | None]]):
    """The model's own log-probability of each prompt token: None for the first, or one it cannot write."""

    path: TokenPath = EMPTY_PATH
    is_start: bool = True
    # The engine fills this chunk by chunk, and it becomes the answer.
    so_far: list[float | None] = field(default_factory=lambda: [None])


class StepRecord(NamedTuple):
    """What the model thought, at temperature 1, of a step at which the mask forbade its likeliest token."""

    # The log of the probability of all tokens that the mask allowed.
    legal_mass: float
    favourite: int
    favourite_logprob: float


class Outcome(NamedTuple):
    token: int
    # The model's own, if the task reports them or the step has a record.
    logprob: float | None = None
    top: Ranking = ()
    record: StepRecord | None = None


@dataclass(eq=False, kw_only=True)
class Draw(Question[Outcome]):
    """One token under the task's options. The mask comes before truncation, so something is always left."""

    task: Task
    # The path's tokens, if a penalty needs them.
    output: Ids | None = None
    # From the sample's own generator: one picks a block of ids, and the other an id within it.
    uniforms: tuple[float, float] = (0.0, 0.0)

    @property
    def reports(self) -> bool:
        """Whether its answer may need the model's own log-probabilities."""
        return self.task.scored or (self.task.records and self.mask is not None)

    def goes_on(self) -> bool:
        """Whether it is answered, and its sample is likely to ask what follows that token."""
        task = self.task
        if self.answer is None or self.speculator is None or self.answer.token in task.ending_tokens:
            return False
        return len(self.path) - len(task.start) + 1 < task.max_new_tokens


class Steering(NamedTuple):
    """What to draw from: the tokens in `within`, with `bias` added to the log-probabilities of `tokens`."""

    within: TokenMask | None
    tokens: Ids = np.zeros(0, np.intp)
    bias: NDArray[np.float64] = np.zeros(0)


class Findings(Protocol):
    """The answer to a survey. It speaks for the tokens that `likeliest` and `draw` give."""

    def draw(self) -> int | None:
        """The next of the survey's draws, or None if no token is possible."""

    @property
    def mass(self) -> float:
        """The log of the total weight that the draws come from."""

    @property
    def likeliest(self) -> Ids:
        """The legal tokens for a new trie node."""

    def legal(self, token: int) -> float:
        """The log-probability under the task's options, or minus infinity if the mask forbids the token."""

    def logprob(self, token: int) -> float:
        """The model's own."""

    def unlisted(self, listed: Ids) -> float | None:
        """The log-probability of the legal tokens outside `listed`, or None if that is not known.

        It is a sum of what is left. A subtraction would cancel when little is.
        """

    @property
    def top(self) -> Ranking: ...


@dataclass(eq=False, kw_only=True)
class Survey(Question[Findings]):
    """For the aligned methods, where the options come before the mask: draws, and what a trie node needs."""

    task: Task
    output: Ids | None = None
    rng: np.random.Generator
    draws: int = 1
    # Called with the mask, as late as the sampler can, because other samples change the trie meanwhile.
    steer: Callable[[TokenMask | None], Steering] = Steering
