"""The search for the label that a reply starts with.

A reply counts for the longest label that it starts with and that ends on a whole word. What follows does not
matter, so all the tokens that end a label are summed in one question, and none of them is followed.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from endpoint.decoding.questions import Score
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask, TokenPath
from endpoint.grammar.spelling import fewest_tokens
from endpoint.probabilities.search import Ending, Extension, Prefix, Search
from endpoint.probabilities.words import WordBreaks, ends_word, first_kinds, last_kind

# A prefix that is this likely beside another may as well be how the model spells the label.
_LOG_AS_LIKELY = math.log(0.5)
# A model spells a text in hardly more tokens than it needs.
_MOST_DETOUR = 1.25


class _Match(NamedTuple):
    """What a text says about the reply that starts with it, apart from longer labels."""

    # The label that the reply counts for, if it is not `pending`.
    label: int | None = None
    # A label that is spelled out, and the kinds of character from its last on, while its word may yet go on.
    pending: int | None = None
    kinds: str = ""


class Labels:
    """What the prefixes of one search share. Labels that start alike should be neighbours."""

    def __init__(self, task: Task, spellings: Sequence[Sequence[str]]) -> None:
        """`spellings` has the ways to write each label. Where two share one, a label's first way counts."""
        self.task = task
        self.count = len(spellings)
        self.label_of = _spelled(task, spellings)
        # These are followed by a stop string, which ends them whatever comes next.
        self._stopped = {
            text + stop.encode(): label
            for text, label in self.label_of.items()
            for stop in task.stop
            if _is_blank(text) or not ends_word(last_kind(text.decode()) + first_kinds(stop.encode()))
        }
        self._labels = self._stopped | self.label_of
        self._texts = sorted(self._labels)
        self._lengths = sorted({len(text) for text in self._texts}, reverse=True)
        everything = b"\0".join(self._texts)
        vocabulary = task.vocabulary
        self._named = [token for token in vocabulary.nameable if vocabulary.pieces[token] in everything]
        # For each label that a lookahead has spelled out, the log-probability of the prefix it started from.
        self._aimed_from: dict[bytes, float] = {}
        # For each label, the log-probability of its likeliest tokenization, and that path.
        self.likeliest: dict[int, tuple[float, TokenPath]] = {}

    def search(self) -> Search:
        return Search(_LabelPrefix(self, self.task.start, b""), self.count)

    def match(self, text: bytes) -> _Match:
        found = _Match()
        for length in self._lengths:
            start = text[:length]
            if length > len(text) or (label := self._labels.get(start)) is None:
                continue
            if start in self._stopped:
                return found._replace(label=label)
            if _is_blank(start):
                # Every reply starts with the empty label, so it counts only for one that ends there.
                kinds, ends = "", None if start == text else False
            else:
                kinds = last_kind(start.decode()) + first_kinds(text[length:])
                ends = ends_word(kinds)
            if ends:
                return found._replace(label=label)
            if ends is None and found.pending is None:
                found = _Match(None, label, kinds)
        return found

    def reach(self, text: bytes, match: _Match) -> range | None:
        """The labels that a reply may still count for. None if `match.label` is the last word."""
        labels = [self._labels[longer] for longer in self._longer_than(text)]
        if match.pending is not None:
            labels.append(match.pending)
        if not labels:
            return None
        if match.label is not None:
            labels.append(match.label)
        return range(min(labels), max(labels) + 1)

    def question(self, path: TokenPath, text: bytes, match: _Match) -> Score:
        """It lists the tokens that lead towards a label, and its mask has the others that end `pending`."""
        task = self.task
        tokens = {token for longer in self._longer_than(text) for token in self._towards(longer, len(text))}
        mask = None
        if match.pending is not None:
            flags = np.zeros(task.vocabulary.size, np.bool_)
            if match.kinds:
                breaks, undecided = WordBreaks.of(task.vocabulary).after(match.kinds)
                flags |= breaks.flags
                tokens.update(undecided)
            flags[list(tokens)] = False
            flags[task.end_ids] = True
            mask = TokenMask.of(flags)
        return Score(path=path, tokens=sorted(tokens - task.ending_tokens), mask=mask, is_start=not text)

    def lookahead(self, text: bytes, tokens: int, logprob: float) -> Iterable[int]:
        """The rest of a label, if these `tokens` are a natural way to begin it and none is far likelier."""
        vocabulary = self.task.vocabulary
        for longer in () if _is_blank(text) else self._longer_than(text):
            if longer in self.label_of and logprob > self._aimed_from.get(longer, -math.inf) + _LOG_AS_LIKELY:
                rest = fewest_tokens(vocabulary, longer[len(text) :]) or ()
                if tokens + len(rest) > _MOST_DETOUR * len(fewest_tokens(vocabulary, longer) or ()):
                    return ()
                self._aimed_from[longer] = logprob
                return rest
        return ()

    def _longer_than(self, start: bytes) -> list[bytes]:
        first = bisect_right(self._texts, start)
        stop = bisect_left(self._texts, True, lo=first, key=lambda text: not text.startswith(start))
        return self._texts[first:stop]

    def _towards(self, text: bytes, written: int) -> Iterator[int]:
        pieces = self.task.vocabulary.pieces
        rest = text[written:]
        tokens = self.task.vocabulary.index.agreeing_with(rest)
        if text[-1:].isalnum() and text not in self._stopped:
            # Thousands of words start with a label such as "a", and none of them counts for it.
            tokens = [token for token in tokens if not pieces[token][len(rest) : len(rest) + 1].isalnum()]
        yield from tokens
        yield from (token for token in self._named if rest.startswith(pieces[token]))


def _is_blank(text: bytes) -> bool:
    return text in (b"", b" ")


def _spelled(task: Task, spellings: Sequence[Sequence[str]]) -> dict[bytes, int]:
    """The label of each text that a reply may start with. A word that goes on from a prompt has a space."""
    label_of: dict[bytes, int] = {}
    ranked = sorted(
        (rank, label, way) for label, ways in enumerate(spellings) for rank, way in enumerate(ways)
    )
    for _, label, way in ranked:
        if not any(stop in way for stop in task.stop):
            # The tokenizer drops a reply's first space, so a label that starts with one needs two.
            doubled = task.strip_leading_space and way.startswith(" ")
            label_of.setdefault(b" " * doubled + way.encode(), label)
    for text, label in list(label_of.items()):
        if not text.startswith(b" ") and (text or task.strip_leading_space):
            label_of.setdefault(b" " + text, label)
    return label_of


class _LabelPrefix(Prefix):
    def __init__(self, labels: Labels, path: TokenPath, text: bytes) -> None:
        self._labels = labels
        self._path = path
        self._text = text
        self._match = labels.match(text)
        self._tokens = len(path) - len(labels.task.start)
        is_cut_off = self._tokens >= labels.task.max_new_tokens
        super().__init__(None if is_cut_off else labels.question(path, text, self._match))
        self.is_cut_off = is_cut_off

    def split(self, logprob: float) -> Iterator[Ending | Extension]:
        assert self.question is not None and self.question.answer is not None
        labels, scores = self._labels, self.question.answer
        left = 1.0
        for token, step in zip(self.question.tokens, scores.logprobs, strict=True):
            left -= math.exp(step)
            text = self._text + labels.task.vocabulary.pieces[token]
            match = labels.match(text)
            if reach := labels.reach(text, match):
                yield Extension(token, step, reach)
            elif match.label is not None:
                yield self._ending(match.label, logprob, step, self._path.then(token))
        if self._match.pending is not None:
            left -= math.exp(scores.mass)
            yield self._ending(self._match.pending, logprob, scores.mass, self._path)
        if self._match.label is not None and left > 0:
            yield self._ending(self._match.label, logprob, math.log(left), self._path)

    def lookahead(self, logprob: float) -> Iterable[int]:
        return self._labels.lookahead(self._text, self._tokens, logprob)

    def _extended(self, token: int) -> Self:
        piece = self._labels.task.vocabulary.pieces[token]
        return type(self)(self._labels, self._path.then(token), self._text + piece)

    def _ending(self, label: int, logprob: float, step: float, path: TokenPath) -> Ending:
        likeliest = self._labels.likeliest
        if label not in likeliest or logprob + step > likeliest[label][0]:
            likeliest[label] = logprob + step, path
        return Ending(label, step)
