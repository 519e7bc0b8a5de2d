"""Finding tokens by how their text starts, without a scan of the vocabulary."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping


class PieceIndex:
    """Tokens sorted by their pieces, so that those which start alike are neighbours."""

    def __init__(self, pieces: Mapping[int, bytes]) -> None:
        self._tokens = sorted(pieces, key=pieces.__getitem__)
        self._pieces = [pieces[token] for token in self._tokens]

    def has_prefix(self, prefix: bytes) -> bool:
        place = bisect_left(self._pieces, prefix)
        return place < len(self._pieces) and self._pieces[place].startswith(prefix)

    def starting_with(self, prefix: bytes) -> list[int]:
        first = bisect_left(self._pieces, prefix)
        stop = bisect_right(self._pieces, prefix, lo=first, key=lambda piece: piece[: len(prefix)])
        return self._tokens[first:stop]

    def spelling(self, piece: bytes) -> list[int]:
        """The tokens that are exactly `piece`."""
        return self._tokens[bisect_left(self._pieces, piece) : bisect_right(self._pieces, piece)]

    def agreeing_with(self, text: bytes) -> list[int]:
        """The tokens that spell the start of `text`, or all of it and more."""
        tokens: list[int] = []
        for length in range(1, len(text)):
            if not self.has_prefix(text[:length]):
                return tokens
            tokens += self.spelling(text[:length])
        return tokens + self.starting_with(text)
