"""One request's questions on their way through the engine.

Queries that start alike become one job, whose prompt is what they share and whose paths are the questions.
So the input is prefilled once, with its images, and a recurrent model keeps its state at the input's end.
"""

import math
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from endpoint.calibration import Asking, CalibratedQuestion, Calibration
from endpoint.decisions.scoring import Query, score_labels
from endpoint.decoding.protocol import Decoder, TimeUp, gather
from endpoint.decoding.tokens import EMPTY_PATH, common_length
from endpoint.errors import RequestError
from endpoint.events import LabelOdds
from endpoint.probabilities.conflict import LITTLE
from endpoint.prompt.prompt import Prompt

# This share of a prior is spread evenly. A label that is the right answer to an empty input, such as "none",
# would otherwise be all but ruled out.
PRIOR_SMOOTHING = 0.1
# Every open path holds a row of logits, so a job asks about a bounded number.
_MOST_QUERIES = 16
_MOST_PATHS = 256
_REMEMBERED_PRIORS = 4096


class Priors:
    """The log-priors of the questions that were asked last. Thread-safe."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, Sequence[float]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Sequence[float] | None:
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
            return self._known.get(key)

    def put(self, key: Hashable, prior: Sequence[float]) -> None:
        with self._lock:
            self._known[key] = prior
            if len(self._known) > _REMEMBERED_PRIORS:
                self._known.popitem(last=False)


@dataclass
class Asked:
    query: Query
    digest: str
    temperature: float = 1.0
    # Without one, no prior is divided out, so the odds are not those that a calibration was fitted on.
    has_input: bool = True
    # What is subtracted from each label's log-probability.
    prior: Sequence[float] | None = None
    # If the prior has yet to be found: the question about each empty input, and where to keep the result.
    empty: Sequence[Query] = ()
    prior_key: Hashable = None
    calibrated: CalibratedQuestion | None = None


@dataclass(frozen=True)
class Part:
    """What one job does."""

    prompt: Prompt
    decoder: Decoder[None]
    # How many of the request's own queries start from the prompt. A job for priors has none.
    queries: int


class Decision:
    def __init__(self, asked: Sequence[Asked], priors: Priors, shares: bool) -> None:
        self._asked = asked
        self._priors = priors
        self._shares = shares
        self._logprobs: dict[int, list[float]] = {}
        self.prompt_tokens = sum(len(each.query.prompt.ids) for each in asked)
        self.warnings = tuple(dict.fromkeys(text for each in asked for text in each.query.prompt.warnings))

    def askings(self) -> list[Asking]:
        return [Asking(each.digest) for each in self._asked]

    def calibrate(self, calibration: Calibration, fingerprint: str) -> None:
        for each in self._asked:
            each.calibrated = calibration.find(fingerprint, Asking(each.digest))

    def parts(self) -> list[Part]:
        own = [each.query for each in self._asked]
        parts = [self._part(group, len(group), lambda query: True) for group in self._grouped(own)]
        owners = {id(query): each for each in self._asked for query in each.empty}
        empty = [query for each in self._asked for query in each.empty]
        return parts + [
            self._part(group, 0, lambda query: self._lacks_prior(owners[id(query)]))
            for group in self._grouped(empty)
        ]

    def answers(self) -> tuple[LabelOdds, ...]:
        """Once every part has run. This is where log-probabilities become the odds of an answer."""
        answers = []
        for each in self._asked:
            if each.prior is None and each.empty:
                each.prior = _prior([self._logprobs[id(query)] for query in each.empty])
                self._priors.put(each.prior_key, each.prior)
            scores = np.array(self._logprobs[id(each.query)]) / each.temperature - np.array(each.prior or 0.0)
            odds = LabelOdds.of(scores.tolist(), each.digest)
            if each.calibrated:
                shares, accepted = each.calibrated.decide(odds.probabilities)
                accepted = accepted and each.has_input
                odds = LabelOdds.of(np.log(shares + sys.float_info.min).tolist(), each.digest, accepted)
            answers.append(odds)
        return tuple(answers)

    def doubts(self) -> tuple[str, ...]:
        """A warning for the first question whose labels the model would hardly write."""
        for place, each in enumerate(self._asked):
            if sum(map(math.exp, self._logprobs[id(each.query)])) < LITTLE:
                # The same words for every input, so that a batch job counts them as one kind.
                return (
                    f"questions[{place}]: the model gave all its labels together under {LITTLE:.0%}, so the "
                    "answer may be a guess; use labels that the model would write",
                )
        return ()

    def _lacks_prior(self, asked: Asked) -> bool:
        """An earlier row of a batch may have found it while this one waited."""
        asked.prior = asked.prior or self._priors.get(asked.prior_key)
        return asked.prior is None

    def _grouped(self, queries: Sequence[Query]) -> list[list[Query]]:
        groups: dict[Hashable, list[Query]] = {}
        for place, query in enumerate(queries):
            prompt = query.prompt
            start = prompt.media_digest, prompt.ids[: max(prompt.media_end, 1)]
            groups.setdefault(start if self._shares else place, []).append(query)
        return list(groups.values())

    def _part(self, queries: Sequence[Query], own: int, is_needed: Callable[[Query], bool]) -> Part:
        prompts = [query.prompt.ids for query in queries]
        shared = common_length(min(prompts), max(prompts))
        width = min(len(queries), _MOST_QUERIES)

        def score(query: Query) -> Decoder[None]:
            if is_needed(query):
                start = EMPTY_PATH.then(*query.prompt.ids[shared:])
                self._logprobs[id(query)] = yield from score_labels(
                    query.spellings, start, _MOST_PATHS // width
                )

        def decoder() -> Decoder[None]:
            try:
                yield from gather(map(score, queries), width)
            except TimeUp:
                reason = "ran out before every question was answered; raise it, or ask fewer at once"
                raise RequestError("max_time", reason) from None

        return Part(queries[0].prompt.only(range(shared)), decoder(), own)


def _prior(logprobs: Sequence[Sequence[float]]) -> list[float]:
    mean = np.mean(logprobs, axis=0)
    shares = np.exp(mean - np.logaddexp.reduce(mean))
    return np.log((1 - PRIOR_SMOOTHING) * shares + PRIOR_SMOOTHING / len(shares)).tolist()
