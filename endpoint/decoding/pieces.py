"""Searching a whole vocabulary's text with array operations, since a loop over it would stall every stream."""

from weakref import WeakKeyDictionary

import numpy as np

from endpoint.decoding.logits import Ids, Mask
from endpoint.grammar.vocabulary import Vocabulary

_indexes: WeakKeyDictionary[Vocabulary, "PieceIndex"] = WeakKeyDictionary()


class PieceIndex:
    """The pieces of the ordinary tokens, end to end."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = list(vocabulary.pieces)
        for token in vocabulary.special:
            pieces[token] = b""
        lengths = np.fromiter(map(len, pieces), np.intp, len(pieces))
        self._bytes = np.frombuffer(b"".join(pieces), np.uint8)
        self._ends = lengths.cumsum()
        self._starts = self._ends - lengths

    @staticmethod
    def of(vocabulary: Vocabulary) -> "PieceIndex":
        if vocabulary not in _indexes:
            _indexes[vocabulary] = PieceIndex(vocabulary)
        return _indexes[vocabulary]

    def agreeing_with(self, prefix: bytes) -> Mask:
        """The tokens that spell the start of `prefix`, or all of it and more."""
        tokens = np.flatnonzero(self._ends > self._starts)
        tokens, _ = self._matching(prefix, tokens, self._starts[tokens])
        mask = np.zeros(len(self._ends), np.bool_)
        mask[tokens] = True
        return mask

    def beginnings(self, text: bytes) -> tuple[Ids, Ids]:
        """Each token in which `text` may begin, and how many of its bytes come before that."""
        places = np.flatnonzero(self._bytes == text[0])
        tokens, places = self._matching(text, self._ends.searchsorted(places, side="right"), places)
        return tokens, places - self._starts[tokens]

    def _matching(self, text: bytes, tokens: Ids, places: Ids) -> tuple[Ids, Ids]:
        """Those of the tokens whose bytes from their place on agree with `text` until either ends."""
        for offset, byte in enumerate(text):
            ended = places + offset >= self._ends[tokens]
            if ended.all():
                break
            agrees = ended | (self._bytes.take(places + offset, mode="clip") == byte)
            tokens, places = tokens[agrees], places[agrees]
        return tokens, places
