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
# In characters. A longer draft is taken to have the source's order.
_LONGEST_REORDERED = 40


class Nearest(NamedTuple):
    start: int
    end: int
    # Whether it says what the draft says. If not, the source has nothing like the draft.
    is_meant: bool
    # Longer quotes that may be meant instead, which only the model can tell.
    wider: tuple[str, ...] = ()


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
    totals = np.where(source.may_end, row + skipped, _NEVER)
    end = int(totals.argmin())
    distance, start = divmod(int(totals[end]), 1 << _START_BITS)
    similarity = 1 - distance / max(1, int(wanted_costs.sum() + costs[start:end].sum()))
    if start >= end or similarity < _LOOSELY or similarity >= _SLIP:
        return Nearest(start, end, start < end and similarity >= _SLIP)
    first, last, wider = _gathered(source, start, end, draft)
    # Letters alone would take "unknown" for "known", and "none" for "one".
    return Nearest(first, last, _shared(draft, source.text[first:last]) > _LOOSELY, wider)


def _shared(draft: str, stretch: str) -> float:
    """The share of the draft's letters that are in words of the stretch."""
    theirs = _words(stretch)
    shared = 0
    for words in map(_words, draft.split()):
        # What is written as one counts as one, or an invented ann.lee@example.com would pass for Ann Lee.
        if all(_is_among(word, theirs) for word in words if len(word) > 1 and word.isalpha()):
            shared += sum(len(word) for word in words if _is_among(word, theirs))
    return shared / max(1, sum(map(len, _words(draft))))


def _gathered(source: Source, start: int, end: int, draft: str) -> tuple[int, int, tuple[str, ...]]:
    """The stretch with the words beside it that the draft has in another order, as dates and names do.

    If there are any, its edges are in doubt, and it also gives the quotes that have one more word.
    """
    if len(draft) > _LONGEST_REORDERED:
        return start, end, ()
    text = source.text
    present = _words(text[start:end])
    missing = [word for word in _words(draft) if not _is_among(word, present)]
    starts = np.flatnonzero(source.may_start[:start])[: -_LONGEST_REORDERED - 1 : -1].tolist()
    ends = source.ends[source.ends > end][:_LONGEST_REORDERED].tolist()
    # The edges of the words on each side, the nearest first.
    before = [
        (edge, words[0]) for edge in starts if text[edge].isalnum() and (words := _words(text[edge:start]))
    ]
    after = [
        (edge, words[-1]) for edge in ends if text[edge - 1].isalnum() and (words := _words(text[end:edge]))
    ]
    first, earlier = _reach(start, before, missing)
    last, later = _reach(end, after, missing)
    if (first, last) == (start, end):
        return start, end, ()
    if text[last - 1] == "," and source.may_end[last - 1]:
        last -= 1  # That of "Kowalczyk, Marta" has met one after "Marta Kowalczyk".
    return first, last, tuple({text[earlier:last]: None, text[first:later]: None})


def _reach(edge: int, beyond: list[tuple[int, str]], missing: list[str]) -> tuple[int, int]:
    """The edge past the missing words, between which one other word may stand, and the edge after that."""
    skipped: list[int] = []
    for further, word in beyond:
        if _is_among(word, missing):
            missing[:] = [other for other in missing if not _is_among(other, [word])]
            edge, skipped = further, []
        elif skipped:
            break
        else:
            skipped = [further]
    return edge, (*skipped, edge)[0]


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
    parts = unicodedata.normalize("NFKD", character.casefold())
    # A Korean syllable decomposes too, but into letters.
    is_accented = all(map(unicodedata.combining, parts[1:]))
    return _ALIKE.get(unicodedata.category(character), parts[0] if is_accented else character)


def _is_among(word: str, words: list[str]) -> bool:
    """Whatever their endings, as in "refunded" and "15th"."""
    pairs = (sorted((word, other), key=len) for other in words if other[0] == word[0])
    return word in words or any(
        long.startswith(short) and (long[len(short)].isalpha() if short.isdigit() else _letters(short) > 3)
        for short, long in pairs
    )


def _letters(word: str) -> int:
    """A Korean syllable has two or three."""
    return len(unicodedata.normalize("NFD", word))


def _words(text: str) -> list[str]:
    """Without the punctuation and the zeros that spell one number in several ways."""
    chunks = (chunk.rstrip("0") if "." in chunk else chunk for chunk in chunks_of(text))
    words = ("".join(filter(str.isalnum, map(_plain, chunk))) for chunk in chunks)
    return [word.lstrip("0") or "0" for word in words if word]
