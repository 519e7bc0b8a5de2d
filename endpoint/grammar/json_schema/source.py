"""The text that is quoted from, and the places where a quote may start and end."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import regex  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

# The offsets of a quote, in code points.
Span = tuple[int, int]

# The inside of a character class. No quote starts or ends with one of these.
_BLANKS = "\t-\r\x1c- \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
TRIMMED = rf"[^{_BLANKS}]([\s\S]*[^{_BLANKS}])?"
_WITHOUT_SPACES = "Han Hiragana Katakana Bopomofo Yi Thai Lao Khmer Myanmar Tibetan"
_LETTER = r"[\w--[{}\u30fc]]".format("".join(rf"\p{{{script}}}" for script in _WITHOUT_SPACES.split()))
# 3.14 and 1,200 are one word each, since a part of one is another number.
_WORD = rf"{_LETTER}+(?:(?<=\d)(?:\.(?=\d)|,(?=\d{{3}}(?!\d))){_LETTER}+)*"
# Anything else is cut into graphemes. Flags are spelled out, as \X takes quadratic time on a run of them.
_CHUNK = regex.compile(rf"[{_BLANKS}]+|{_WORD}|\p{{Regional_Indicator}}{{2}}|\X", regex.VERSION1)
_BLANK_POINTS = [ord(blank) for blank in re.findall(f"[{_BLANKS}]", "".join(map(chr, range(0x10000))))]
_INDEX = re.compile(r"/[0-9]+(?=/|\Z)")


def chunks_of(text: str) -> list[str]:
    """The parts that a quote takes whole or not at all."""
    return _CHUNK.findall(text)


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", errors="surrogatepass"), np.uint32)


class Source:
    """Threads may share it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._chunks = chunks_of(text)
        is_edge = np.zeros(len(text) + 1, np.bool_)
        is_edge[np.cumsum([0, *map(len, self._chunks)])] = True
        is_filled = ~np.isin(code_points(text), _BLANK_POINTS)
        # For each offset, whether a quote may start there, and whether one may end there.
        self.may_start = is_edge & np.append(is_filled, False)
        self.may_end = is_edge & np.append(False, is_filled)

    @cached_property
    def ends(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.may_end)

    def terminal(self, in_json: bool) -> str:
        """Lark for every run of chunks. llguidance makes it a suffix automaton, in linear time."""
        chunks = self._chunks
        if in_json:
            spellings = {chunk: json.dumps(chunk, ensure_ascii=False)[1:-1] for chunk in set(chunks)}
            chunks = [spellings[chunk] for chunk in chunks]
        return "%regex " + json.dumps({"substring_chunks": chunks}, ensure_ascii=False)

    def has_quote(self, least: int, most: int | None) -> bool:
        """Whether any quote has a length in this range."""
        starts = np.flatnonzero(self.may_start)
        nearest = np.searchsorted(self.ends, starts + max(least, 1))
        reached = nearest < len(self.ends)
        lengths = self.ends[nearest[reached]] - starts[reached]
        return bool(lengths.size) and (most is None or int(lengths.min()) <= most)

    def occurrences(self, quote: str) -> Iterator[Span]:
        start = self.text.find(quote) if quote else -1
        while start >= 0:
            if self.may_start[start] and self.may_end[start + len(quote)]:
                yield start, start + len(quote)
            start = self.text.find(quote, start + 1)

    def locate(self, quotes: Iterable[tuple[str, str]]) -> dict[str, Span]:
        """The span of each quote, by its JSON Pointer.

        It is the first occurrence. The items of a list are different mentions, so each takes the first
        that no earlier item overlaps, if there is one.
        """
        spans = {}
        taken: dict[str, bytearray] = {}
        for pointer, quote in quotes:
            used = taken.setdefault(_INDEX.sub("/", pointer), bytearray())
            unused = (span for span in self.occurrences(quote) if used.find(1, *span) < 0)
            start, end = spans[pointer] = next(unused, None) or next(self.occurrences(quote))
            used += bytes(max(0, end - len(used)))
            used[start:end] = b"\1" * (end - start)
        return spans
