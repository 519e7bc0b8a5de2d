"""Sequences and sets of tokens, in the forms that keep a step's cost independent of a sample's length."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from endpoint.decoding.logits import Mask


class TokenPath:
    """The tokens after a prompt. It is immutable, and appending, hashing and `len` take constant time."""

    __slots__ = ("_hash", "_length", "last", "parent")

    def __init__(self, parent: "TokenPath | None" = None, last: int = -1) -> None:
        self.parent: TokenPath = self if parent is None else parent
        self.last = last
        self._length: int = 0 if parent is None else parent._length + 1
        self._hash: int = 0 if parent is None else hash((parent._hash, last))

    def then(self, *tokens: int) -> "TokenPath":
        """This path followed by `tokens`."""
        path = self
        for token in tokens:
            path = TokenPath(path, token)
        return path

    def prefix(self, length: int) -> "TokenPath":
        path = self
        for _ in range(self._length - length):
            path = path.parent
        return path

    def after(self, length: int) -> list[int]:
        """The tokens that follow the first `length`."""
        tokens = []
        path = self
        for _ in range(self._length - length):
            tokens.append(path.last)
            path = path.parent
        tokens.reverse()
        return tokens

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(self.after(0))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TokenPath) or self._hash != other._hash or self._length != other._length:
            return False
        ours, theirs = self, other
        while ours is not theirs and ours._length:
            if ours.last != theirs.last:
                return False
            ours, theirs = ours.parent, theirs.parent
        # Samples that write the same tokens are compared at every step. Sharing ends the next walk early.
        self.parent = other.parent
        return True

    def __repr__(self) -> str:
        return f"TokenPath{tuple(self)}"


EMPTY_PATH = TokenPath()


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two start with alike."""
    differences = (place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))


class TokenMask:
    """A set of token ids at one bit each, which is how the grammar gives it and how a device takes it."""

    __slots__ = ("_flags", "bits", "size")

    def __init__(self, bits: NDArray[np.uint8], size: int) -> None:
        self.bits = bits
        self.size = size
        self._flags: Mask | None = None

    @staticmethod
    def of(flags: Mask) -> "TokenMask":
        mask = TokenMask(np.packbits(flags, bitorder="little"), len(flags))
        mask._flags = flags
        return mask

    @property
    def flags(self) -> Mask:
        """One boolean for each token. Do not change it."""
        if self._flags is None:
            self._flags = np.unpackbits(self.bits, count=self.size, bitorder="little").view(np.bool_)
        return self._flags

    def __contains__(self, token: int) -> bool:
        return bool(self.bits[token >> 3] >> (token & 7) & 1)

    def including(self, tokens: Iterable[int]) -> "TokenMask":
        bits = self.bits.copy()
        for token in tokens:
            bits[token >> 3] |= 1 << (token & 7)
        return TokenMask(bits, self.size)

    def without(self, tokens: Iterable[int]) -> "TokenMask":
        flags = self.flags.copy()
        flags[list(tokens)] = False
        return TokenMask.of(flags)

    def few(self, most: int) -> list[int] | None:
        """The ids in order, or None if there are more than `most`."""
        if np.count_nonzero(self.bits) > most:
            return None
        places = np.flatnonzero(self.bits != 0).tolist()
        ids = [8 * place + bit for place in places for bit in range(8) if int(self.bits[place]) >> bit & 1]
        return ids if len(ids) <= most else None

    @property
    def empty(self) -> bool:
        return not np.count_nonzero(self.bits)
