"""Closing a call that must be made before its token budget runs out."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from endpoint.decoding.closing import Closer
from endpoint.decoding.protocol import Decoder
from endpoint.decoding.questions import Pause
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenPath
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import ByteView, fewest_tokens, takes
from endpoint.tools.arguments import Schemas
from endpoint.tools.call_forms import pieces_of
from endpoint.tools.families import CallFormat
from endpoint.tools.notations import Bracketed, Tagged

# An ending with more bytes than this for each token left is not going to fit.
_BYTES_PER_TOKEN = 16
_MOVES_BETWEEN_PAUSES = 24
# The bytes that begin the shortest values, or end a format's parts, come first. Whitespace and
# escapes come last of all.
_LIKED = b':,"@ZnN0123456789[{fF.-/'
_DISLIKED = b" \t\r\n\\"
# A byte that was taken this often in a row gives way to others, to get out of a loop in a pattern.
_PATIENCE = 4


@dataclass(frozen=True)
class Moves:
    """The texts that bring a call of some format closer to its end."""

    string_ends: tuple[bytes, ...]
    key_end: bytes
    closers: tuple[bytes, ...]
    # For each tool, how each key that it requires is written.
    required_keys: Mapping[bytes, tuple[bytes, ...]]
    # The markers that are special tokens.
    tokens: Mapping[bytes, int]
    # The reply may be a JSON answer in place of a call.
    may_answer: bool


def moves_of(style: CallFormat, schemas: Schemas, tokens: Mapping[str, int]) -> Moves:
    notation = style.notation
    # JSON's own always count, for the values and the answers that are JSON.
    string_ends = ['"']
    key_end = '"'
    key_forms = ['"%s":']
    if isinstance(notation, Tagged):
        string_ends += [notation.padding + notation.value_close, notation.value_close]
        key_end = notation.key_close
        key_forms.append(f"{notation.key_open}%s{notation.key_close}")
    elif isinstance(notation, Bracketed):
        string_ends.append(notation.quote or "'")
        key_end = notation.assign
        key_forms.append(f"%s{notation.assign}")
    closers = ["}", "]", ")", *pieces_of(style.calls[0].rpartition("ARGS")[2])]
    if style.listing:
        closers += pieces_of(style.listing[2])
    required_keys = {
        tool.encode(): tuple((form % key).encode() for key in keys for form in key_forms)
        for tool, keys in schemas.required.items()
    }
    return Moves(
        string_ends=tuple(end.encode() for end in string_ends),
        key_end=key_end.encode(),
        closers=tuple(closer.encode() for closer in closers),
        required_keys=required_keys,
        tokens={marker.encode(): token for marker, token in tokens.items()},
        may_answer=schemas.answer is not None,
    )


class CallCloser(Closer):
    def __init__(self, moves: Moves, task: Task) -> None:
        super().__init__(task)
        self._moves = moves
        self._bytes = ByteView.of(task.vocabulary)
        # The ending found last, if it began by closing a string: as text, and as tokens.
        self._from_string: tuple[bytes, tuple[int, ...]] | None = None

    def instead_of(
        self, token: int, matcher: Matcher, path: TokenPath, data: bytes, room: int
    ) -> Decoder[tuple[int, ...] | None]:
        """Never chooses what to do for the model, since a client would run a tool that it did not ask for."""
        ending = yield from super().instead_of(token, matcher, path, data, room)
        if not ending:
            return ending
        if self._moves.may_answer and not data.strip():
            return None
        text = b"".join(self._task.vocabulary.pieces[each] for each in ending)
        return None if self._chooses_tool(matcher.copy(), data, text) else ending

    def ending(
        self, matcher: Matcher, data: bytes, piece: bytes, room: int
    ) -> Decoder[tuple[int, ...] | None]:
        """Takes the move that closes most, again and again. Short, though not always the shortest."""
        string_end = self._string_end(matcher, data + piece)
        # While a string goes on, the same ending will do.
        if string_end and self._from_string:
            text, known = self._from_string
            if text.startswith(string_end) and len(known) <= room and matcher.completed_by(text):
                return known
        probe = matcher.copy()
        found = b""
        taken = Counter[bytes]()
        while not probe.complete:
            move = self._next_move(probe, data + piece + found, taken)
            if move is None or len(found) > _BYTES_PER_TOKEN * room:
                return None
            if not all(takes(probe, self._bytes.token.get(byte, -1)) for byte in move):
                return None
            found += move
            taken[move] += 1
            if taken.total() % _MOVES_BETWEEN_PAUSES == 0:
                yield (Pause(path=self._here),)
        tokens = self._spell(found, matcher.copy())
        self._from_string = (found, tokens) if string_end and tokens else None
        return tokens if tokens is not None and len(tokens) <= room else None

    def _chooses_tool(self, matcher: Matcher, written: bytes, ending: bytes) -> bool:
        """Whether `ending` passes a place at which the names of two tools may stand."""

        def may_be_named(tool: bytes) -> bool:
            rests = (tool[done:] for done in range(len(tool) + 1) if written.endswith(tool[:done]))
            # A string that may hold the name may also go on after it.
            return any(matcher.allows_text(rest) and not matcher.allows_text(rest + b"qx") for rest in rests)

        for byte in ending:
            if not _in_free_text(matcher) and sum(map(may_be_named, self._moves.required_keys)) > 1:
                return True
            takes(matcher, self._bytes.token.get(byte, -1))
            written += bytes([byte])
        return False

    def _next_move(self, matcher: Matcher, written: bytes, taken: Counter[bytes]) -> bytes | None:
        allows = matcher.allows_text
        if end := self._string_end(matcher, written):
            return end
        if _in_free_text(matcher):
            move = b" " if allows(b"<") else self._moves.key_end
            if allows(move):
                return move
        unwritten = (key for key in self._required_keys(written) if not taken[key])
        closers = (closer for closer in self._moves.closers if _closes(matcher, closer))
        if word := next(closers, None) or next(filter(allows, unwritten), None):
            return word
        options = [bytes([byte]) for byte in self._bytes.among(matcher.allowed())]
        return min(options, key=lambda byte: _rank(byte, written), default=None)

    def _string_end(self, matcher: Matcher, written: bytes) -> bytes | None:
        """What would close the string that is open: the rest of an end that is begun, or a whole one."""
        ends = self._moves.string_ends
        rests = [end[done:] for end in ends for done in range(1, len(end)) if written.endswith(end[:done])]
        return next((end for end in (*rests, *ends) if _closes(matcher, end)), None)

    def _required_keys(self, written: bytes) -> tuple[bytes, ...]:
        """Those of the tool that was named last."""
        keys = self._moves.required_keys
        return keys[max(keys, key=lambda tool: (written.rfind(tool), len(tool)))]

    def _spell(self, text: bytes, matcher: Matcher) -> tuple[int, ...] | None:
        """`text` with each marker as its special token, wherever the grammar takes that."""
        special = self._moves.tokens
        pattern = b"(%s)" % b"|".join(map(re.escape, special))
        tokens: list[int] = []
        for part in re.split(pattern, text) if special else [text]:
            if part in special and takes(matcher, special[part]):
                tokens.append(special[part])
                continue
            spelled = fewest_tokens(self._task.vocabulary, part)
            if spelled is None or not all(takes(matcher, token) for token in spelled):
                return None
            tokens += spelled
        return tuple(tokens) if matcher.complete else None


def _closes(matcher: Matcher, text: bytes) -> bool:
    """Where a tilde may follow `text`, it has opened a string, or is a part of one."""
    return matcher.allows_text(text) and not matcher.allows_text(text + b"~")


def _in_free_text(matcher: Matcher) -> bool:
    """Only a key or a string that takes any text may go on with either bracket."""
    return matcher.allows_text(b"}") and matcher.allows_text(b"]")


def _rank(byte: bytes, written: bytes) -> tuple[bool, bool, int]:
    liking = _LIKED.index(byte) if byte in _LIKED else len(_LIKED) + byte[0]
    return byte in _DISLIKED, written.endswith(byte * _PATIENCE), liking
