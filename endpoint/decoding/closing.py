"""Steering a JSON value or a tool call to a valid ending before its token budget runs out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from endpoint.decoding.protocol import Decoder
from endpoint.decoding.questions import Pause
from endpoint.decoding.task import Syntax, Task
from endpoint.decoding.tokens import TokenPath
from endpoint.grammar.grammar import Grammar
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import fewest_tokens, takes
from endpoint.grammar.token_table import Mark
from endpoint.json_text import BLANKS, advance

Tokens = tuple[int, ...]

# A token without these cannot end a string, or open or close anything else.
_STRUCTURE = re.compile(rb"""[][{}"'>\\]""")
# First the bytes that a pattern waits for, and then those that begin the shortest values.
_LIKED = b':"@n0Z123456789[{ft.-/_'
_TRIED_WITHOUT_A_MASK = 5
# A search that has written this has missed a shorter number, as it does for one that must be above zero.
_MANY_ZEROS = b"0" * 16
# An ending with more bytes than this for each token left is not going to fit.
_BYTES_PER_TOKEN = 16
# Part of a word may take this many more tokens than all of it.
_CUT_WORD_TOKENS = 6
_MOST_FAILED_SEARCHES = 3
_LONGEST_SHORTEST_TEXT = 256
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
        self._syntax = task.syntax or Syntax()
        self._vocabulary = task.vocabulary
        self._hopeless = _hopeless.setdefault(task.grammar, set())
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
                self._last = self._text(ending), ending
                self._rest(room - 1 - len(ending))
                return None
            # This token can have put an ending out of reach only if one was in reach before.
            if not self._lost and (ending := (yield from self.ending(matcher, data, b"", room))) is not None:
                return None if self._chooses(matcher.copy(), data, self._text(ending)) else ending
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
        if not (self._is_fresh and text.startswith(self._syntax.string_ends) and len(tokens) <= room):
            return False
        return matcher.allows_text(matcher.text_of(token) + text)

    def _chooses(self, matcher: Matcher, written: bytes, ending: bytes) -> bool:
        """Whether `ending` decides what to do. A client would run a tool that the model did not ask for."""
        if self._syntax.may_answer and ending and not written.strip():
            return True

        def may_be_named(tool: bytes) -> bool:
            rests = (tool[done:] for done in range(len(tool) + 1) if written.endswith(tool[:done]))
            # A string that may hold the name may also go on after it.
            return any(matcher.allows_text(rest) and not matcher.allows_text(rest + b"qx") for rest in rests)

        for byte in ending:
            if not _in_free_text(matcher) and sum(map(may_be_named, self._syntax.tools)) > 1:
                return True
            matcher.consume_text(bytes([byte]))
            written += bytes([byte])
        return False

    def ending(self, matcher: Matcher, data: bytes, piece: bytes, room: int) -> Decoder[Tokens | None]:
        """At most `room` tokens that complete the text. `matcher` has taken `data` and then `piece`."""
        if matcher.complete:
            return ()
        if (adapted := self._adapted(matcher, piece)) and len(adapted) <= room:
            return adapted
        endings = []
        for varies in (False, True):
            probe = matcher.copy()
            found = yield from self._search(probe, data + piece, room, varies)
            if probe.complete and (spelled := self._spelled(matcher, found)) and len(spelled) <= room:
                endings.append(spelled)
            # Other bytes help only if the search was stuck inside one value.
            moved_on = any(end in found[len(found) // 2 :] for end in self._syntax.string_ends)
            if (probe.complete or moved_on) and _MANY_ZEROS not in found:
                break
        return min(endings, key=len, default=None)

    def _adapted(self, matcher: Matcher, piece: bytes) -> Tokens | None:
        """The last ending, less what `piece` has just written of it. Most tokens need no more than that."""
        last, ends = self._last[0], self._syntax.string_ends
        for text in filter(None, dict.fromkeys([last.removeprefix(b"".join(piece.split())), last])):
            # A raw string would take any stale ending as its content.
            closes = any(text.startswith(end) and _closes(matcher, end) for end in ends)
            if (closes or not _in_free_text(matcher)) and matcher.completed_by(text):
                return self._spelled(matcher, text)
        return None

    def _search(self, matcher: Matcher, data: bytes, room: int, varies: bool) -> Decoder[bytes]:
        """Takes the text that closes most, again and again. Short, though not always the shortest."""
        found = b""
        # The bytes of the open value. Varying them gets out of a loop in a pattern.
        used = Counter[int]()
        pause_at = _BYTES_BETWEEN_PAUSES
        recount_at = room
        while not matcher.complete and len(found) < _BYTES_PER_TOKEN * room:
            if len(found) >= pause_at:
                pause_at += _BYTES_BETWEEN_PAUSES
                yield (Pause(path=self._here),)
                if len(found) >= recount_at:
                    plain = b"".join(self._split_at_markers(found)[::2])
                    if len(fewest_tokens(self._vocabulary, plain) or ()) > room + _CUT_WORD_TOKENS:
                        break
                    recount_at = len(found) * 5 // 4
            punctuation = self._punctuation(matcher, data + found)
            text = punctuation or self._best_byte(matcher, used)
            if punctuation or text == b'"':
                used.clear()
            elif varies:
                used.update(text)
            if text == b"," and (item := _last_item(found)) and matcher.allows_text(item):
                text = item
            if not text or not matcher.consume_text(text):
                break
            found += text
        return found

    def _punctuation(self, matcher: Matcher, written: bytes) -> bytes:
        """What ends a string or a container, or else leads on to a required key."""
        if key := matcher.key_ahead(required=True):
            return key
        ends, closers = self._syntax.string_ends, self._syntax.closers
        if _is_null_safest(matcher, written):
            return b"null"
        # After an opening bracket, a quote would open a string.
        closings = closers + ends if written.rstrip().endswith((b"[", b"{", b"(")) else ends + closers
        if closing := next((text for text in _rests(written, closings) if _closes(matcher, text)), None):
            return closing
        if matcher.allows_text(b",") and not matcher.allows_text(b",,"):
            return b","
        keys = _rests(written, self._syntax.keys)
        return next((key for key in keys if matcher.allows_mark(key, Mark.REQUIRED)), b"")

    def _best_byte(self, matcher: Matcher, used: Counter[int]) -> bytes:
        if not used and _in_free_text(matcher):
            # Padding with blanks adds the least. Only a key between tags cannot hold another tag.
            text = b" " if matcher.allows_text(b"<") else self._syntax.key_end
            if matcher.allows_text(text):
                return text
        # One of the first few is nearly always allowed, and asking about each costs far less than a mask.
        for byte in _LIKED[:_TRIED_WITHOUT_A_MASK]:
            if not used[byte] and byte in self._vocabulary.byte_tokens and matcher.allows_text(bytes([byte])):
                return bytes([byte])
        allowed = self._vocabulary.bytes_among(matcher.allowed())
        return bytes([min(allowed, key=lambda byte: (used[byte], _rank(byte)))]) if allowed else b""

    def _spelled(self, matcher: Matcher, text: bytes) -> Tokens | None:
        """`text` with each marker as its special token, wherever the grammar takes that."""
        markers = self._syntax.markers
        if not markers:
            return fewest_tokens(self._vocabulary, text)
        probe = matcher.copy()
        tokens: Tokens = ()
        for part in self._split_at_markers(text):
            if part in markers and takes(probe, markers[part]):
                tokens += (markers[part],)
            elif (spelled := fewest_tokens(self._vocabulary, part)) is not None and probe.consume_text(part):
                tokens += spelled
            else:
                return None
        return tokens if probe.complete else None

    def _split_at_markers(self, text: bytes) -> list[bytes]:
        return re.split(b"(%s)" % (b"|".join(map(re.escape, self._syntax.markers)) or b"(?!)"), text)

    def _text(self, tokens: Tokens) -> bytes:
        return b"".join(self._vocabulary.pieces[token] for token in tokens)


def shortest_text(task: Task) -> Tokens | None:
    """A short text of the task's grammar. This is for a caller's thread, which need not pause for others."""
    assert task.grammar is not None
    search = Closer(task).ending(task.grammar.matcher(), b"", b"", _LONGEST_SHORTEST_TEXT)
    try:
        while True:
            next(search)
    except StopIteration as result:
        return result.value


def _rests(written: bytes, texts: Iterable[bytes]) -> Iterator[bytes]:
    """For each text, what is left of it if it is begun at the end of `written`, and then all of it."""
    for text in texts:
        yield from (text[done:] for done in reversed(range(len(text))) if written.endswith(text[:done]))


def _closes(matcher: Matcher, text: bytes) -> bool:
    """Where a tilde may follow `text`, it has opened a string, or is a part of one."""
    return matcher.allows_text(text) and not matcher.allows_text(text + b"~")


def _is_null_safest(matcher: Matcher, written: bytes) -> bool:
    """A value that cannot be empty, such as a quote, would say something that the model did not."""
    is_value_next = written.rstrip().endswith((b":", b"=", b">"))
    return is_value_next and _closes(matcher, b"null") and not matcher.allows_text(b'""')


def _in_free_text(matcher: Matcher) -> bool:
    """Only a key or a string that takes any text may go on with either bracket."""
    return matcher.allows_text(b"}") and matcher.allows_text(b"]")


def _last_item(found: bytes) -> bytes:
    """The object that ends `found`, with its comma. An array that needs more items can usually repeat it."""
    item = found[found.rfind(b",{") :] if b",{" in found and found.endswith(b"}") else b""
    return item if item.count(b"{") == item.count(b"}") and not advance(item[1:]).brackets else b""


def _rank(byte: int) -> int:
    """Unlisted bytes come after the listed ones, and whitespace and escapes last of all."""
    if byte in _LIKED:
        return _LIKED.index(byte)
    return 1000 if byte in BLANKS or byte == ord("\\") else 256 + byte
