"""How sure the model was of each scalar in a finished JSON sample.

Each scalar gets a search of its own. It starts at the token that holds the last byte before the value, since
tokens such as `":"` or ` true` straddle that border, and it follows only the text that the sample has there.
"""

import json
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from endpoint.decoding.protocol import Decoder, gather
from endpoint.decoding.questions import Score
from endpoint.decoding.sample import SampleState, grammar_mask
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask, TokenPath
from endpoint.events import FieldOdds
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import fewest_tokens
from endpoint.json_text import Scalar, scalars_of
from endpoint.probabilities.offsets import token_offsets
from endpoint.probabilities.search import Ending, Extension, Prefix, Search

_WHITESPACE = (b" ", b"\n", b"\t", b"\r")
# Only what follows a number shows that it has ended. UTF-8 has no 0xFF, so that stands for an end token.
_END_TOKEN = b"\xff"
_AFTER_A_NUMBER = (b",", b"}", b"]", *_WHITESPACE, _END_TOKEN)
_FIELDS_AT_ONCE = 16


@dataclass
class _Alternatives:
    """What the prefixes of one scalar's search share."""

    task: Task
    # The sample's bytes between the start of the search and the value.
    lead: bytes
    # The sample's own tokens from the start of the search, up to the one that ends the value.
    own_tokens: list[int]
    # One outcome each. A last outcome stands for every other value.
    values: list[Any]
    # Each way to write the lead and a value, and that value's outcome.
    spellings: dict[bytes, int]
    # Whether these are all the values that the schema allows here.
    is_complete: bool
    aimed_at: set[int] = field(default_factory=set)


class _ValuePrefix(Prefix):
    def __init__(
        self, shared: _Alternatives, path: TokenPath, matcher: Matcher, written: bytes, own: list[int] | None
    ) -> None:
        """`own` is the rest of the sample's own tokens, or None once the path has left them."""
        self._shared = shared
        self._path = path
        self._matcher = matcher
        self._written = written
        self._own = own
        self._rests = {
            spelling[len(written) :]: outcome
            for spelling, outcome in shared.spellings.items()
            if spelling.startswith(written)
        }
        allowed = self._allowed()
        # For each token that agrees with a spelling: the outcome that it completes, or None.
        self._completes: dict[int, int | None] = {}
        for rest, outcome in self._rests.items():
            for token, text in self._agreeing_with(rest, allowed):
                if len(text) >= len(rest):
                    self._completes[token] = outcome
                else:
                    self._completes.setdefault(token, None)
        self.allows_other_values = np.count_nonzero(allowed) > len(self._completes)
        super().__init__(Score(path=path, tokens=list(self._completes), mask=TokenMask.of(allowed)))

    def split(self, logprob: float) -> Iterator[Ending | Extension]:
        assert self.question is not None and self.question.answer is not None
        scores = self.question.answer
        shared = self._shared
        if scores.mass == -math.inf:
            return
        # Free values cannot all be followed to their ends. So once one has begun, it is taken to end validly,
        # and each step is normalised over the allowed tokens, as masked sampling does.
        has_begun = len(self._written) > len(shared.lead)
        normalizer = scores.mass if has_begun and not shared.is_complete else 0.0
        every_outcome = range(len(shared.values) + 1)
        for (token, outcome), step in zip(self._completes.items(), scores.logprobs, strict=True):
            if outcome is None:
                yield Extension(token, step - normalizer, every_outcome)
            else:
                yield Ending(outcome, step - normalizer)
        others = 1 - sum(math.exp(step - scores.mass) for step in scores.logprobs)
        if self.allows_other_values and others > 0:
            yield Ending(len(shared.values), math.log(others) + scores.mass - normalizer)

    def lookahead(self, logprob: float) -> Iterable[int]:
        """The sample's own tokens, or else the rest of a value that nothing has been aimed at yet."""
        shared = self._shared
        if self._own is not None:
            return self._own[:-1]
        for rest, outcome in self._rests.items():
            if shared.is_complete and outcome not in shared.aimed_at:
                shared.aimed_at.add(outcome)
                return (fewest_tokens(shared.task.vocabulary, rest) or ())[:-1]
        return ()

    def _extended(self, token: int) -> Self:
        written = self._written + self._matcher.text_of(token)
        matcher = self._matcher.copy()
        matcher.consume(token)
        own = self._own[1:] if self._own and self._own[0] == token else None
        return type(self)(self._shared, self._path.then(token), matcher, written, own)

    def _allowed(self) -> np.ndarray:
        """The tokens that the grammar allows, and that leave the text before the value as it is."""
        shared = self._shared
        allowed = grammar_mask(shared.task, self._matcher).flags
        if len(self._written) > len(shared.lead):
            return allowed
        rest = shared.lead[len(self._written) :]
        kept = np.zeros_like(allowed)
        for token, text in self._agreeing_with(rest, allowed):
            # More whitespace, or the end of an empty array, would not be a value in this place.
            kept[token] = not text[len(rest) :].startswith((*_WHITESPACE, b"]"))
        return kept

    def _agreeing_with(self, rest: bytes, allowed: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """The allowed tokens that spell the start of `rest`, or all of it and more, with their texts."""
        task = self._shared.task
        if rest == _END_TOKEN:
            yield from ((token, rest) for token in task.ending_tokens if allowed[token])
            return
        for token in self._candidates(rest, allowed):
            if token not in task.ending_tokens:
                text = self._matcher.text_of(token)
                if rest.startswith(text) or text.startswith(rest):
                    yield token, text

    def _candidates(self, rest: bytes, allowed: np.ndarray) -> list[int]:
        """Allowed tokens, among which are all that agree with `rest`."""
        task = self._shared.task
        assert task.grammar is not None
        # Few tokens are allowed before a value, while half a vocabulary starts with the space that stands
        # there. And a first token may lose its leading space, which the index does not know.
        if rest in (b"", b" ") or len(self._path) == len(task.start):
            return np.flatnonzero(allowed).tolist()
        agreeing = [*task.vocabulary.index.agreeing_with(rest), *task.grammar.text_tokens]
        return [token for token in agreeing if allowed[token]]


def score_fields(task: Task, sample: SampleState) -> Decoder[None]:
    """A review that gives the sample its `fields`."""
    if not sample.valid:
        sample.warnings.append("probabilities: a sample that is not valid JSON has no fields")
        return
    text = sample.text.encode()
    scalars = list(scalars_of(text))
    odds = yield from gather(_searches(task, sample, text, scalars), _FIELDS_AT_ONCE)
    sample.extras["fields"] = {scalar.pointer: each for scalar, each in zip(scalars, odds, strict=True)}


def _searches(
    task: Task, sample: SampleState, text: bytes, scalars: list[Scalar]
) -> Iterator[Decoder[FieldOdds]]:
    tokens = [step.token for step in sample.steps]
    offsets = token_offsets(task, sample)
    matcher = SampleState(task).matcher
    assert matcher is not None
    path = task.start
    for scalar in scalars:
        first = bisect_right(offsets, scalar.start - 1) - 1 if scalar.start else 0
        for token in tokens[len(path) - len(task.start) : first]:
            matcher.consume(token)
            path = path.then(token)
        spelling = text[scalar.start : scalar.end]
        deciding_byte = scalar.end if _is_number(spelling) else scalar.end - 1
        own_tokens = tokens[first : bisect_right(offsets, deciding_byte)]
        lead = text[offsets[first] : scalar.start]
        yield _score_value(task, path, matcher.copy(), lead, spelling, own_tokens)


def _score_value(
    task: Task, path: TokenPath, matcher: Matcher, lead: bytes, spelling: bytes, own_tokens: list[int]
) -> Decoder[FieldOdds]:
    value = _value_of(spelling)
    own_spellings = _endings(lead, spelling)
    values, spellings = _listed_values(task, matcher, lead)
    for own in {spellings[text] for text in own_spellings if text in spellings}:
        listed = _Alternatives(task, lead, own_tokens, values, spellings, is_complete=True, aimed_at={own})
        root = _ValuePrefix(listed, path, matcher, b"", own_tokens)
        # A free string may happen to equal a value that the schema lists for another field.
        if not any(prefix.allows_other_values for prefix in (root, *root.along(own_tokens[:-1]))):
            shares = yield from _shares(root, listed)
            return FieldOdds(value, shares[own], _by_name(values, shares))
    free = _Alternatives(task, lead, own_tokens, [value], dict.fromkeys(own_spellings, 0), is_complete=False)
    [share] = yield from _shares(_ValuePrefix(free, path, matcher, b"", own_tokens), free)
    return FieldOdds(value, share)


def _shares(root: _ValuePrefix, alternatives: _Alternatives) -> Decoder[list[float]]:
    search = Search(root, len(alternatives.values) + 1)
    yield from search.run()
    return search.shares()[:-1].tolist()


def _by_name(values: list[Any], shares: list[float]) -> dict[str, float]:
    """The likeliest comes first."""
    found: dict[str, float] = {}
    for value, share in sorted(zip(values, shares, strict=True), key=lambda pair: -pair[1]):
        name = value if isinstance(value, str) else json.dumps(value)
        found[name] = found.get(name, 0.0) + share
    return found


def _listed_values(task: Task, matcher: Matcher, lead: bytes) -> tuple[list[Any], dict[bytes, int]]:
    """The constants of JSON and of the schema that the grammar allows after `lead`, and their spellings."""
    assert task.grammar is not None
    values: list[Any] = []
    spellings: dict[bytes, int] = {}
    for value in (True, False, None, *task.grammar.listed_values):
        texts = [text for spelling in _spellings(value) for text in _endings(lead, spelling)]
        texts = [text for text in texts if text not in spellings and _allows(matcher, text)]
        if texts:
            spellings |= dict.fromkeys(texts, len(values))
            values.append(value)
    return values, spellings


def _spellings(value: Any) -> list[bytes]:
    forms = [value, int(value)] if isinstance(value, float) and value.is_integer() else [value]
    texts = dict.fromkeys(json.dumps(form, ensure_ascii=each) for form in forms for each in (False, True))
    return [text.encode(errors="backslashreplace") for text in texts]


def _endings(lead: bytes, spelling: bytes) -> list[bytes]:
    """The texts that show that the value is `spelling`, and not a longer one that starts with it."""
    if _is_number(spelling):
        return [lead + spelling + following for following in _AFTER_A_NUMBER]
    return [lead + spelling]


def _allows(matcher: Matcher, text: bytes) -> bool:
    if text.endswith(_END_TOKEN):
        return matcher.completed_by(text.removesuffix(_END_TOKEN))
    return matcher.allows_text(text)


def _is_number(spelling: bytes) -> bool:
    return spelling[-1:].isdigit()


def _value_of(spelling: bytes) -> Any:
    """A number that Python, or a JSON reply, cannot hold is given as its text."""
    try:
        value = json.loads(spelling)
    except ValueError:
        return spelling.decode()
    return spelling.decode() if isinstance(value, float) and math.isinf(value) else value
