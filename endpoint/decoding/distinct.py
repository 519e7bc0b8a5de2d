"""Taking the texts already drawn out of a language. Under a JSON Schema, it takes out their values."""

import json
from collections.abc import Hashable
from decimal import Decimal

from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask
from endpoint.grammar.json_schema.nodes import identity
from endpoint.json_text import BLANKS, START, advance

_DIGITS = frozenset(b"0123456789")
_IN_NUMBERS = _DIGITS | frozenset(b".eE+-")
_SPACE = ord(" ")


class _TextNode:
    """A node in the byte trie of drawn texts. It is spent once every string that starts with it is drawn."""

    __slots__ = ("drawn", "following", "next", "past_blank", "spent")

    def __init__(self) -> None:
        self.next: dict[int, _TextNode] = {}
        # The bytes that the grammar allows here.
        self.following: set[int] = set()
        # Where a blank leads if it means nothing, as between the parts of a JSON value.
        self.past_blank: _TextNode | None = None
        self.drawn = False
        self.spent = False

    def after(self, byte: int) -> "_TextNode | None":
        return self.past_blank if self.past_blank and byte in BLANKS else self.next.get(byte)

    def ignore_blanks(self, in_number: bool) -> None:
        self.past_blank = self
        if in_number:
            # A blank ends the number, so less can follow it, and that may be spent sooner.
            self.past_blank = _TextNode()
            self.past_blank.next = self.next
            self.past_blank.past_blank = self.past_blank

    def update(self, is_whole: bool) -> None:
        open_bytes = {byte for byte in self.following if not (byte in self.next and self.next[byte].spent)}
        is_open = is_whole and not self.drawn
        self.spent = not (is_open or open_bytes)
        if self.past_blank and self.past_blank is not self:
            self.past_blank.drawn = self.drawn
            self.past_blank.spent = not (is_open or open_bytes - _IN_NUMBERS)


class Drawn:
    """Works on bytes, not tokens, so drawing a text rules out all of its tokenizations at once."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._seen: set[Hashable] = set()
        self._root = _TextNode()
        if task.json:
            self._root.ignore_blanks(in_number=False)

    @property
    def exhausted(self) -> bool:
        return self._root.spent

    def add(self, text: str, *, in_language: bool) -> bool:
        """Whether `text` was new. Another spelling of a known value is not, but is ruled out from now on."""
        key = _value_of(text) if self._task.json and in_language else text
        is_new = key not in self._seen
        self._seen.add(key)
        if in_language and not self._task.token_grammar:
            self._rule_out(text.encode())
        return is_new

    def spent(self, data: bytes) -> bool:
        node = self._find(data)
        return node is not None and node.spent

    def restrict(self, data: bytes, mask: TokenMask, is_first: bool) -> TokenMask:
        """`mask` without the tokens that could only lead from `data` to a text already drawn."""
        if (start := self._find(data)) is None or not self._seen:
            return mask
        allowed = mask.flags.copy()
        ids = self._task.vocabulary.ids_by_piece
        if start.drawn:
            allowed[self._task.end_ids] = False
        # The first token's space is then not part of the text.
        drops_space = is_first and self._task.strip_leading_space
        pending = [(start, b"")]
        while pending:
            node, piece = pending.pop()
            if node.spent:
                allowed[ids[piece]] = False
            blanks = BLANKS if node.past_blank else ()
            children = {byte: node.after(byte) for byte in (*node.next, *blanks)}
            if drops_space and not piece:
                children[_SPACE] = node
            for byte, child in children.items():
                if child and (longer := piece + bytes([byte])) in ids:
                    pending.append((child, longer))
        return TokenMask.of(allowed)

    def _rule_out(self, data: bytes) -> None:
        assert self._task.grammar is not None
        branches = self._task.grammar.branches(data)
        node, cursor = self._root, START
        trail: dict[_TextNode, bool] = {}
        for place, (following, is_whole) in enumerate(branches):
            node.following |= following - BLANKS if node.past_blank else following
            trail[node] = trail.get(node, False) or is_whole
            if place == len(data) or (node.past_blank and data[place] in BLANKS):
                continue
            byte = data[place]
            cursor = advance(bytes([byte]), cursor)
            if byte not in node.next:
                node.next[byte] = _TextNode()
                if self._task.json and not cursor.in_string:
                    node.next[byte].ignore_blanks(in_number=byte in _DIGITS)
            node = node.next[byte]
        node.drawn = True
        for node, is_whole in reversed(trail.items()):
            node.update(is_whole)

    def _find(self, data: bytes) -> _TextNode | None:
        node: _TextNode | None = self._root
        for byte in data:
            if node is None:
                break
            node = node.after(byte)
        return node


def _value_of(text: str) -> Hashable:
    """Equal for texts that differ only in blanks, escapes, the order of keys or the spelling of numbers."""
    try:
        return identity(json.loads(text, parse_float=Decimal, parse_int=Decimal))
    except (ValueError, ArithmeticError, RecursionError):
        return text
