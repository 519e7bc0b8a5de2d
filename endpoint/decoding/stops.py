"""Stop strings as ways to end a valid text.

Free output that is valid up to a stop string is a valid reply, although the stop string is not in the
grammar. The aligned methods must count those endings, or a base model that ends its answers with a
newline would be scored on an end token that it hardly ever writes.
"""

import numpy as np

from endpoint.decoding.logits import Mask
from endpoint.grammar.grammar import Grammar
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import ByteView, agreeing_with, ids_by_piece, takes
from endpoint.grammar.vocabulary import Vocabulary


class StopEndings:
    def __init__(self, vocabulary: Vocabulary, grammar: Grammar, stop: tuple[str, ...]) -> None:
        self._vocabulary, self._grammar = vocabulary, grammar
        self._stops = [text.encode() for text in stop]
        self._continuing: dict[bytes, list[int]] = {}
        # Tokens in which a stop string begins, by the bytes that come before it.
        starts: dict[bytes, list[int]] = {
            b"": [t for t in vocabulary.special if vocabulary.pieces[t] in self._stops]
        }
        for token, piece in enumerate(vocabulary.pieces):
            for ending in self._stops if token not in vocabulary.special else ():
                place = piece.find(ending[0])
                while place >= 0:
                    if ending.startswith(piece[place : place + len(ending)]):
                        starts.setdefault(piece[:place], []).append(token)
                    place = piece.find(ending[0], place + 1)
        self._at_once = starts.pop(b"")
        self._inside = [(head, token) for head, tokens in starts.items() for token in tokens]
        # A head can only be allowed if its own longest token is, which rules out most of them cheaply.
        ids = ids_by_piece(vocabulary)
        guards = [
            next((ids[head[:end]][-1] for end in range(len(head), 0, -1) if ids[head[:end]]), token)
            for head, token in self._inside
        ]
        self._guards, self._tokens = (
            np.array(guards, np.intp),
            np.array([t for _, t in self._inside], np.intp),
        )

    def allowed(self, matcher: Matcher | None, data: bytes) -> Mask:
        """What may follow `data`. `matcher` is None once the text has left the grammar for a stop string."""
        allowed = matcher.allowed() if matcher else np.zeros(self._vocabulary.size, np.bool_)
        if matcher:
            view = ByteView.of(self._vocabulary)
            for place in np.flatnonzero(allowed[self._guards] & ~allowed[self._tokens]):
                (head, token), probe = self._inside[place], matcher.copy()
                if all(takes(probe, view.token.get(byte, -1)) for byte in head) and probe.complete:
                    allowed[token] = True
            if matcher.complete:
                allowed[self._at_once] = True
        for ending in self._stops:
            for done in range(1, min(len(ending), len(data) + 1)):
                if data.endswith(ending[:done]) and self._grammar.accepts(
                    data[:-done].decode(errors="replace")
                ):
                    allowed[self._agreeing_with(ending[done:])] = True
        return allowed

    def _agreeing_with(self, rest: bytes) -> list[int]:
        if rest not in self._continuing:
            self._continuing[rest] = np.flatnonzero(agreeing_with(self._vocabulary, rest)).tolist()
        return self._continuing[rest]
