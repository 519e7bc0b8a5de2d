"""Stop strings as ways to end a valid text.

Free output that is valid up to a stop string is a valid reply, although the stop string is not in the
grammar. The aligned methods must count those endings, or a base model that ends its answers with a
newline would be scored on an end token that it hardly ever writes.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from endpoint.decoding.logits import Ids, Mask
from endpoint.grammar.grammar import Grammar
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import agreeing_with, takes
from endpoint.grammar.vocabulary import Vocabulary


class _Beginnings(NamedTuple):
    """The tokens in which a stop string may begin."""

    # Those where it begins at the first byte.
    at_once: Ids
    # The others, and the bytes that come before it in each.
    inside: Ids
    heads: list[bytes]
    # A head can only be allowed if its own longest token is, which rules out most of them cheaply.
    guards: Ids


_known: WeakKeyDictionary[Vocabulary, dict[tuple[bytes, ...], _Beginnings]] = WeakKeyDictionary()
_MOST_REMEMBERED = 16


def _occurrences(vocabulary: Vocabulary, stops: tuple[bytes, ...]) -> tuple[Ids, Ids]:
    """Each ordinary token in which a stop string may begin, and how many of its bytes come before that.

    It uses array operations, because a loop over the vocabulary would keep the interpreter from the model.
    """
    pieces = list(vocabulary.pieces)
    for token in vocabulary.special:
        pieces[token] = b""
    text = np.frombuffer(b"".join(pieces), np.uint8)
    lengths = np.fromiter(map(len, pieces), np.intp, len(pieces))
    ends = lengths.cumsum()
    found = []
    for stop in stops:
        places = np.flatnonzero(text == stop[0])
        limits = ends[ends.searchsorted(places, side="right")]
        for offset, byte in enumerate(stop[: lengths.max()]):
            agrees = (places + offset >= limits) | (text.take(places + offset, mode="clip") == byte)
            places, limits = places[agrees], limits[agrees]
        found.append(places)
    places = np.concatenate(found)
    tokens = ends.searchsorted(places, side="right")
    return tokens, places - (ends - lengths)[tokens]


def _find_beginnings(vocabulary: Vocabulary, stops: tuple[bytes, ...]) -> _Beginnings:
    tokens, offsets = _occurrences(vocabulary, stops)
    special = [token for token in vocabulary.special if vocabulary.pieces[token] in stops]
    at_once = np.concatenate([tokens[offsets == 0], np.array(special, np.intp)])
    inside = tokens[offsets > 0]
    ids = vocabulary.ids_by_piece
    heads, guards = [], []
    for token, offset in zip(inside.tolist(), offsets[offsets > 0].tolist(), strict=True):
        head = vocabulary.pieces[token][:offset]
        heads.append(head)
        while head and not ids[head]:
            head = head[:-1]
        guards.append(ids[head][-1] if head else token)
    return _Beginnings(at_once, inside, heads, np.array(guards, np.intp))


class StopEndings:
    def __init__(self, vocabulary: Vocabulary, grammar: Grammar, stop: tuple[str, ...]) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._stops = tuple(text.encode() for text in stop)
        self._continuing: dict[bytes, Ids] = {}
        # The prompts of a batch, and most of a client's requests, have the same stop strings.
        known = _known.setdefault(vocabulary, {})
        self._beginnings = known.get(self._stops) or _find_beginnings(vocabulary, self._stops)
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        known[self._stops] = self._beginnings

    def allowed(self, matcher: Matcher | None, data: bytes) -> Mask:
        """What may follow `data`. `matcher` is None once the text has left the grammar for a stop string."""
        allowed = matcher.allowed() if matcher else np.zeros(self._vocabulary.size, np.bool_)
        if matcher:
            tokens = self._vocabulary.byte_tokens
            at_once, inside, heads, guards = self._beginnings
            for place in np.flatnonzero(allowed[guards] & ~allowed[inside]):
                probe = matcher.copy()
                if all(takes(probe, tokens.get(byte, -1)) for byte in heads[place]) and probe.complete:
                    allowed[inside[place]] = True
            if matcher.complete:
                allowed[at_once] = True
        for ending in self._stops:
            for done in range(1, min(len(ending), len(data) + 1)):
                if data.endswith(ending[:done]) and self._grammar.accepts(
                    data[:-done].decode(errors="replace")
                ):
                    allowed[self._agreeing_with(ending[done:])] = True
        return allowed

    def _agreeing_with(self, rest: bytes) -> Ids:
        if rest not in self._continuing:
            self._continuing[rest] = np.flatnonzero(agreeing_with(self._vocabulary, rest))
        return self._continuing[rest]
