"""From bytes back to tokens."""

from weakref import WeakKeyDictionary

import numpy as np

from endpoint.errors import RequestError
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.pieces import PieceIndex
from endpoint.grammar.vocabulary import Mask, Vocabulary

_tables: WeakKeyDictionary[Vocabulary, dict[bytes, list[int]]] = WeakKeyDictionary()
_views: WeakKeyDictionary[Vocabulary, "ByteView"] = WeakKeyDictionary()


def ids_by_piece(vocabulary: Vocabulary) -> dict[bytes, list[int]]:
    """The tokens that spell each piece of text. Every prefix of a piece is a key too."""
    if vocabulary not in _tables:
        ids: dict[bytes, list[int]] = {b"": []}
        for token, piece in enumerate(vocabulary.pieces):
            if piece and token not in vocabulary.special:
                for length in range(1, len(piece) + 1):
                    ids.setdefault(piece[:length], [])
                ids[piece].append(token)
        _tables[vocabulary] = ids
    return _tables[vocabulary]


def fewest_tokens(vocabulary: Vocabulary, data: bytes) -> tuple[int, ...] | None:
    ids = ids_by_piece(vocabulary)
    best: dict[int, tuple[int, ...]] = {0: ()}
    for start in range(len(data)):
        if start not in best:
            continue
        for end in range(start + 1, len(data) + 1):
            if (tokens := ids.get(data[start:end])) is None:
                break
            if tokens and (end not in best or len(best[start]) + 1 < len(best[end])):
                # The last, because byte-fallback tokens come before the ordinary ones that they double.
                best[end] = (*best[start], tokens[-1])
    return best.get(len(data))


class ByteView:
    """Reads a token mask as a set of bytes, through the tokens that are one byte long."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        ids = ids_by_piece(vocabulary)
        self.token = {byte: ids[bytes([byte])][-1] for byte in range(256) if ids.get(bytes([byte]))}
        self._bytes = np.array(list(self.token), np.intp)
        self._tokens = np.array(list(self.token.values()), np.intp)

    @staticmethod
    def of(vocabulary: Vocabulary) -> "ByteView":
        if vocabulary not in _views:
            _views[vocabulary] = ByteView(vocabulary)
        return _views[vocabulary]

    def among(self, allowed: Mask) -> list[int]:
        return self._bytes[allowed[self._tokens]].tolist()


def takes(matcher: Matcher, token: int) -> bool:
    """Consumes `token` if the grammar allows it."""
    try:
        matcher.consume(token)
    except RequestError:
        return False
    return True


def agreeing_with(vocabulary: Vocabulary, prefix: bytes) -> Mask:
    """The tokens that spell the start of `prefix`, or all of it and more."""
    mask = np.zeros(vocabulary.size, np.bool_)
    mask[PieceIndex.of(vocabulary).agreeing_with(prefix)] = True
    return mask
