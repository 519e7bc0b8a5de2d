"""Finding the tokens that complete a repeat, or after which nothing but a repeat could follow."""

import json
import re
from collections.abc import Iterable, Iterator

from llguidance import LLMatcher

from endpoint.errors import RequestError
from endpoint.grammar.pieces import PieceIndex
from endpoint.grammar.program import check_engine, feed
from endpoint.grammar.repeats.place import Place
from endpoint.grammar.repeats.preview import Preview
from endpoint.grammar.token_table import TokenTable
from endpoint.json_text import BLANKS, QUOTES, RAW_END

# A string that may be this long counts as having endless values.
LONG_STRING = 16

# Only a comma starts a repeat. These are the tokens whose comma matters, from the fewest to the most.
# Before anything may not be repeated, a token has to write that thing as well.
_SELF_CONTAINED = rb'[\[{]\s*["0-9\[{tfn-].*,|".*:.*,.*".*"'
# Where new values are endless, a token has to get to the end of one, or near it.
_REACHING = (
    rb""",[\s\[{]*((["']).*\2|["'].{%d}|[-0-9tfnTFN\]}]|\S+:)|""" % (LONG_STRING - 1) + _SELF_CONTAINED
)
_ANY_COMMA = rb","
# Trying these first nearly always saves computing which bytes may follow.
_USUAL_IN_STRINGS = b'x0"A'
_USUAL_ELSEWHERE = b',]}"1'
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_NEEDLESS_ESCAPE = re.compile(rb'\\[/u].*"', re.DOTALL)
_MAX_SEARCHED_PLACES = 2000


class RepeatGuard:
    """One for each vocabulary. Threads may share it."""

    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._pieces = table.vocabulary.pieces
        self._index = table.vocabulary.index
        pieces = table.vocabulary.texts
        stripped = {token: piece.lstrip(bytes(BLANKS)) for token, piece in pieces.items()}
        self._unindented = PieceIndex({token: piece for token, piece in stripped.items() if piece})
        commas = [token for token, piece in pieces.items() if b"," in piece]
        self._suspects: dict[tuple[bytes, bytes], list[int]] = {}
        for pattern in (_SELF_CONTAINED, _REACHING, _ANY_COMMA):
            found = [token for token in commas if re.search(pattern, pieces[token], re.DOTALL)]
            self._suspects[pattern, b""] = found
            # Inside a string, a comma matters only after its end.
            for quote in (*QUOTES, b":", RAW_END):
                self._suspects[pattern, quote] = [t for t in found if b"," in pieces[t].partition(quote)[2]]
        # The walk along earlier values follows only the shortest spelling of each character, and no special
        # token. One of those may be the marker of a raw string.
        self._not_walked = [token for token, piece in pieces.items() if _NEEDLESS_ESCAPE.search(piece)]
        self._not_walked += [t for t in table.vocabulary.special if self._pieces[t].endswith(RAW_END)]

    def advance(self, engine: LLMatcher, place: Place, data: bytes) -> Preview | None:
        """None if `data` completes a repeat or leaves no way round one."""
        ahead = Preview(engine, self._table, place).after(data)
        return ahead if ahead and self._has_way_on(engine, ahead) else None

    def dead_ends(self, engine: LLMatcher, place: Place, allowed: bytes) -> list[int]:
        """The tokens to take out of `allowed`, which is the engine's packed mask."""
        dead: list[int] = []
        cursor, container, _ = place
        if place.may_repeat:
            dead += self._along_earlier(engine, place)
            others = _among(self._not_walked, allowed)
            dead += [token for token in others if not self.advance(engine, place, self._pieces[token])]
        pattern = _SELF_CONTAINED
        if container.forbids_repeats:
            pattern = _ANY_COMMA if container.may_run_out else _REACHING
        content_is_ignored = cursor.quote == b'"' and not (
            cursor.wants_key or container.in_set or cursor.escape
        )
        verdicts: dict[bytes, bool] = {}
        for token in _among(self._suspects[pattern, cursor.quote], allowed):
            piece = decisive = self._pieces[token]
            if content_is_ignored and b"\\" not in piece:
                decisive = piece[piece.index(cursor.quote) :]
            if decisive not in verdicts:
                verdicts[decisive] = self.advance(engine, place, piece) is None
            if verdicts[decisive]:
                dead.append(token)
        return dead

    def _along_earlier(self, engine: LLMatcher, place: Place) -> Iterator[int]:
        """Walks the vocabulary, but only as far as a token keeps spelling some earlier value."""
        index = self._index if place.cursor.in_scalar else self._unindented
        pending = [(b"", Preview(engine, self._table, place))]
        while pending:
            prefix, ahead = pending.pop()
            for step in self._steps(engine, ahead):
                longer = prefix + step
                if not index.has_prefix(longer) or not ahead.allows(*self._table.byte_tokens(step)):
                    continue
                further = ahead.after(step)
                if further and (further.place is ahead.place or self._has_way_on(engine, further)):
                    pending.append((longer, further))
                else:
                    yield from index.starting_with(longer)

    def _steps(self, engine: LLMatcher, ahead: Preview) -> list[bytes]:
        """The texts that lead on along an earlier value, each up to the next place that may be a dead end."""
        place = ahead.place
        cursor = place.cursor
        if cursor.quote == b'"' and not cursor.escape:
            rests = {_spelled(other[len(cursor.text) :]) for other in place.earlier}
            # A string that could go on past each earlier one has no dead end before its closing quote.
            if all(self._goes_past(engine, ahead, rest) for rest in rests):
                return [rest + b'"' for rest in rests]
        risky = place.risky_bytes()
        if risky and not cursor.in_scalar:
            risky |= BLANKS
        return [bytes([byte]) for byte in risky]

    def _goes_past(self, engine: LLMatcher, ahead: Preview, rest: bytes) -> bool:
        if ahead.allows(*self._table.byte_tokens(rest + b"x")):
            return True
        closed = ahead.after(rest + b'"')
        return closed is not None and closed.allows() and self._has_way_on(engine, closed)

    def _has_way_on(self, engine: LLMatcher, start: Preview) -> bool:
        """Whether the text can go on to differ from every earlier value. After that it can always end."""
        if not start.place.may_repeat:
            return True
        searched: set[Place] = set()
        pending = [iter([start])]
        while pending:
            ahead = next(pending[-1], None)
            if ahead is None:
                pending.pop()
                continue
            risky = ahead.place.risky_bytes()
            if not risky or self._differs_easily(ahead, risky):
                return True
            if ahead.place in searched or ahead.place.is_padded_zero:
                continue
            searched.add(ahead.place)
            if len(searched) > _MAX_SEARCHED_PLACES:
                reason = "has too few different items left to find a new one; lower maxItems or allow more"
                raise RequestError("grammar", reason)
            pending.append(filter(None, map(ahead.after, self._continuations(engine, ahead, risky))))
        return False

    def _differs_easily(self, ahead: Preview, risky: frozenset[int]) -> bool:
        usual = _USUAL_IN_STRINGS if ahead.place.cursor.in_string else _USUAL_ELSEWHERE
        tokens = self._table.byte_tokens(byte for byte in usual if byte not in risky)
        return any(map(ahead.allows, tokens))

    def _continuations(self, engine: LLMatcher, ahead: Preview, risky: frozenset[int]) -> Iterable[bytes]:
        """What the grammar allows next, the likeliest way to differ first. It is computed as it is needed."""
        between = not ahead.place.cursor.in_scalar
        if between and ahead.allows(*self._table.byte_tokens(b'"')):
            yield b'"'
        there = engine.deep_copy()
        if not feed(there, ahead.tokens):
            return
        # The engine writes a token that is not text as 0xFF and its number.
        if forced := there.compute_ff_bytes().partition(b"\xff")[0]:
            yield forced
            return
        following = self._table.bytes_among(there.compute_bitmask())
        check_engine(there)
        # Zeros come last, since a number can take many of them without changing its value.
        for byte in sorted(following, key=lambda byte: (byte in risky, byte == ord("0"))):
            if not (between and (byte in BLANKS or byte == ord('"'))):
                yield bytes([byte])


def _among(tokens: list[int], packed_mask: bytes) -> list[int]:
    return [token for token in tokens if packed_mask[token >> 3] >> (token & 7) & 1]


def _spelled(content: bytes) -> bytes:
    """With only the escapes that JSON requires."""
    return _NEEDS_ESCAPE.sub(lambda match: json.dumps(match[0].decode())[1:-1].encode(), content)
