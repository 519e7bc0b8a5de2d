"""Finding the quote that a model meant, when what it wrote is not quite in the source."""

import unicodedata
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from endpoint.grammar.json_schema.source import Source, chunks_of, code_points

# What it costs to leave out or add a character. Another case, accent or kind of dash costs 1.
_LETTER_COST = 16
_OTHER_COST = 4
_ALIKE = {"Pd": "-", "Pi": '"', "Pf": '"'}
# A cell holds a cost above these bits, and in them where its stretch starts.
_START_BITS = 32
_NEVER = 1 << 60
_CELLS_BETWEEN_PAUSES = 400_000
# This similar, a draft is the stretch with a slip of the pen.
_SLIP = 0.9
_LOOSELY = 0.5


class Nearest(NamedTuple):
    start: int
    end: int
    # Whether it says what the draft says. If not, the source has nothing like the draft.
    is_meant: bool


def nearest(source: Source, draft: str) -> Generator[None, None, Nearest]:
    """The quote with the least edit distance to `draft` (Sellers 1980). It yields to let others run."""
    exact = code_points(source.text)
    folded, costs = _folded(exact)
    wanted = code_points(draft)
    wanted_folded, wanted_costs = _folded(wanted)
    skipped = np.append(0, costs.cumsum()) << _START_BITS
    # One row of the table, less `skipped`, which turns the cost of added characters into a running minimum.
    row = np.minimum.accumulate(np.where(source.may_start, np.arange(len(skipped)), _NEVER) - skipped)
    cells = 0
    for point, like, cost in zip(wanted, wanted_folded, wanted_costs, strict=True):
        places = np.flatnonzero(folded == like)
        matched = row[places] + (((exact[places] != point) - costs[places]) << _START_BITS)
        row += cost << _START_BITS
        row[places + 1] = np.minimum(row[places + 1], matched)
        np.minimum.accumulate(row, out=row)
        if (cells := cells + len(row)) > _CELLS_BETWEEN_PAUSES:
            cells = 0
            yield
    last = np.where(source.may_end, row + skipped, _NEVER)
    end = int(last.argmin())
    distance, start = divmod(int(last[end]), 1 << _START_BITS)
    similarity = 1 - distance / max(1, int(wanted_costs.sum() + costs[start:end].sum()))
    # Letters alone would take "unknown" for "known", and "none" for "one".
    shares_words = similarity >= _LOOSELY and _shared(draft, source.text[start:end]) > _LOOSELY
    return Nearest(start, end, start < end and (similarity >= _SLIP or shares_words))


def _folded(points: NDArray[np.uint32]) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """For each character: what it is compared as, and the cost of leaving it out."""
    distinct, places = np.unique(points, return_inverse=True)
    plain = [_plain(chr(point)) for point in distinct.tolist()]
    costs = [_LETTER_COST if character.isalnum() else _OTHER_COST for character in plain]
    return np.array([*map(ord, plain)], np.int32)[places], np.array(costs, np.int64)[places]


def _plain(character: str) -> str:
    if character.isspace():
        return " "
    if character == "'":
        return '"'
    base, *rest = unicodedata.normalize("NFKD", character.casefold())
    # A Korean syllable decomposes too, but into letters.
    is_accented = all(map(unicodedata.combining, rest))
    return _ALIKE.get(unicodedata.category(character), base if is_accented else character)


def _shared(draft: str, stretch: str) -> float:
    """The share of the draft's letters that are in words of the stretch, whatever their endings."""
    ours, theirs = _words(draft), set(_words(stretch))

    def is_shared(word: str) -> bool:
        pairs = (sorted((word, other), key=len) for other in theirs if other[0] == word[0])
        return word in theirs or any(
            long.startswith(short) and (len(short) > 3 or short.isdigit()) for short, long in pairs
        )

    return sum(len(word) for word in ours if is_shared(word)) / max(1, sum(map(len, ours)))


def _words(text: str) -> list[str]:
    words = ("".join(filter(str.isalnum, map(_plain, chunk))) for chunk in chunks_of(text))
    return [word for word in words if word]
