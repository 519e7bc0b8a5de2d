"""Steering a JSON value to a valid ending before its token budget runs out."""

import re
from collections import Counter
from weakref import WeakKeyDictionary

from endpoint.decoding.protocol import Decoder
from endpoint.decoding.questions import Pause
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenPath
from endpoint.grammar.grammar import Grammar
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import ByteView, fewest_tokens
from endpoint.json_text import advance

Tokens = tuple[int, ...]

_QUOTE = ord('"')
_STRUCTURE = re.compile(rb'[][{}"\\]')
_ALPHANUMERIC = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_BETWEEN_STRINGS = b'}]:,"n0123456789[{ft-'
# Padding with blanks adds the least. A pattern or format may want punctuation instead.
_IN_STRINGS = (b'" ' + _ALPHANUMERIC, b'"@.-:/_Z' + _ALPHANUMERIC)
# An ending with more bytes than this for each token left is not going to fit.
_BYTES_PER_TOKEN = 6
# Part of a word may take this many more tokens than all of it.
_CUT_WORD_TOKENS = 6
_MOST_FAILED_SEARCHES = 3
_TRIED_WITHOUT_A_MASK = 7
_BYTES_BETWEEN_PAUSES = 24
# For each grammar, the pairs of a first token and a budget after which no ending was found. Such a search is
# the longest of all, and most samples start alike, so it is not repeated.
_hopeless: WeakKeyDictionary[Grammar, set[tuple[int, int]]] = WeakKeyDictionary()
_MOST_REMEMBERED = 64


class Closer:
    """Follows one sample. Searching is costly, so it looks ahead less often the more room there is."""

    def __init__(self, task: Task) -> None:
        assert task.grammar is not None
        self._task = task
        self._vocabulary = task.vocabulary
        self._hopeless = _hopeless.setdefault(task.grammar, set())
        self._view = ByteView.of(task.vocabulary)
        # The ending found last, and its tokens.
        self._last: tuple[bytes, Tokens] = b"", ()
        # True while no bracket or quote has been written since that ending was found. If the grammar allows
        # the ending then, it still closes everything.
        self._is_fresh = False
        # The path that a search pauses on.
        self._here = task.start
        # Tokens until the next search.
        self._wait = 0
        self._failures = 0
        # The last search found no ending.
        self._lost = False

    def is_due(self, token: int) -> bool:
        """Counts a token, and says whether to look for an ending after it."""
        self._wait -= 1
        if _STRUCTURE.search(self._vocabulary.pieces[token]):
            self._is_fresh = False
        gave_up = self._failures >= _MOST_FAILED_SEARCHES
        return self._wait <= 0 and not gave_up and token not in self._task.ending_tokens

    def instead_of(
        self, token: int, matcher: Matcher, path: TokenPath, data: bytes, room: int
    ) -> Decoder[Tokens | None]:
        """The ending to write now, if after `token` none would fit in `room` tokens."""
        if self._still_fits(matcher, token, room - 1):
            self._rest(room - 1 - len(self._last[1]))
            return None
        if data or (token, room) not in self._hopeless:
            self._here = path
            after = matcher.copy()
            piece = after.text_of(token)
            after.consume(token)
            ending = yield from self.ending(after, data, piece, room - 1)
            if ending is not None:
                self._last = b"".join(self._vocabulary.pieces[each] for each in ending), ending
                self._rest(room - 1 - len(ending))
                return None
            # This token can have put an ending out of reach only if one was in reach before.
            if not self._lost and (ending := (yield from self.ending(matcher, data, b"", room))) is not None:
                return ending
            if not data and len(self._hopeless) < _MOST_REMEMBERED:
                self._hopeless.add((token, room))
        # The model may yet take a shorter way than the search did.
        self._failures += 1
        self._wait = room // 3
        self._lost = True
        return None

    def _rest(self, slack: int) -> None:
        """An ending fits, with `slack` tokens to spare."""
        self._lost = False
        self._is_fresh = True
        self._wait = slack // 4 if slack > 64 else 0

    def _still_fits(self, matcher: Matcher, token: int, room: int) -> bool:
        """Whether the last ending also follows `token`. Within a string, that can be told without a copy."""
        text, tokens = self._last
        if not (self._task.json and self._is_fresh and text.startswith(b'"') and len(tokens) <= room):
            return False
        return matcher.allows_text(matcher.text_of(token) + text)

    def _adapted(self, matcher: Matcher, piece: bytes, room: int) -> Tokens | None:
        """The last ending, less what `piece` has just written of it. Most tokens need no more than that."""
        text, tokens = self._last
        written = b"".join(piece.split())
        if written and text.startswith(written) and matcher.completed_by(rest := text[len(written) :]):
            shorter = fewest_tokens(self._vocabulary, rest)
            return shorter if shorter and len(shorter) <= room else None
        return tokens if text and len(tokens) <= room and matcher.completed_by(text) else None

    def ending(self, matcher: Matcher, data: bytes, piece: bytes, room: int) -> Decoder[Tokens | None]:
        """At most `room` tokens that complete the text. `matcher` has taken `data` and then `piece`."""
        if matcher.complete:
            return ()
        if adapted := self._adapted(matcher, piece, room):
            return adapted
        for attempt in range(len(_IN_STRINGS)):
            probe = matcher.copy()
            found = yield from self._search(probe, data + piece, room, attempt)
            tokens = fewest_tokens(self._vocabulary, found) if probe.complete else None
            if tokens and len(tokens) <= room:
                return tokens
            # The next attempt prefers other bytes, which helps only if this one was stuck inside one string.
            if probe.complete or found[len(found) // 2 :].count(_QUOTE):
                break
        return None

    def _search(self, matcher: Matcher, data: bytes, room: int, attempt: int) -> Decoder[bytes]:
        """Takes the byte that closes most, again and again. Short, though not always the shortest."""
        found = bytearray()
        cursor = advance(data)
        used = Counter[int]()
        pause_at = _BYTES_BETWEEN_PAUSES
        recount_at = room
        while not matcher.complete and len(found) < _BYTES_PER_TOKEN * room:
            if len(found) >= pause_at:
                pause_at += _BYTES_BETWEEN_PAUSES
                yield (Pause(path=self._here),)
                if len(found) >= recount_at:
                    spent = len(fewest_tokens(self._vocabulary, bytes(found)) or ())
                    if spent > room + _CUT_WORD_TOKENS:
                        break
                    recount_at = len(found) * 5 // 4
            # Keys come in any order, and only a required one brings the end nearer.
            text = matcher.key_ahead(required=True) if cursor.in_string else b""
            text = text or self._best_byte(matcher, cursor.in_string, attempt, used)
            if (
                text == b","
                and not cursor.in_string
                and (item := _last_item(found))
                and matcher.allows_text(item)
            ):
                text = item
            if not text or not matcher.consume_text(text):
                break
            used[text[0]] += 1
            found += text
            cursor = advance(text, cursor)
        return bytes(found)

    def _best_byte(self, matcher: Matcher, in_string: bool, attempt: int, used: Counter[int]) -> bytes:
        liked = _IN_STRINGS[attempt] if in_string else _BETWEEN_STRINGS
        # One of the first few is nearly always allowed, and asking about each costs far less than a mask.
        for byte in liked[: 1 if in_string else _TRIED_WITHOUT_A_MASK]:
            if byte in self._view.token and matcher.allows_text(bytes([byte])):
                return bytes([byte])

        def cost(byte: int) -> tuple[int, int]:
            # The second attempt varies its bytes, to get out of a loop in a pattern.
            return used[byte] if attempt and in_string else 0, _rank(liked, byte)

        allowed = self._view.among(matcher.allowed())
        return bytes([min(allowed, key=cost)]) if allowed else b""


def _last_item(found: bytearray) -> bytes:
    """The object that ends `found`, with its comma. An array that needs more items can usually repeat it."""
    start = found.rfind(b",{")
    item = bytes(found[start:]) if start >= 0 and found.endswith(b"}") else b""
    return item if item.count(b"{") == item.count(b"}") and not advance(item[1:]).in_string else b""


def _rank(liked: bytes, byte: int) -> int:
    """Unlisted bytes come after the listed ones, and whitespace and escapes last of all."""
    if byte in liked:
        return liked.index(byte)
    return 1000 if byte in b" \t\r\n\\" else 256 + byte
