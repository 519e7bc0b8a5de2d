"""Taking the texts already drawn out of a language."""

from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask
from endpoint.grammar.spelling import ids_by_piece


class _Prefix:
    """A node in the byte trie of drawn texts. It is spent once every string that starts with it is drawn."""

    __slots__ = ("drawn", "next", "spent")

    def __init__(self) -> None:
        self.next: dict[int, _Prefix] = {}
        self.drawn = self.spent = False


class Drawn:
    """Works on bytes, not tokens, so drawing a text rules out all of its tokenizations at once."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._texts: set[str] = set()
        self._root = _Prefix()

    @property
    def exhausted(self) -> bool:
        return self._root.spent

    def add(self, text: str, *, in_language: bool) -> bool:
        """Whether `text` was new."""
        if text in self._texts:
            return False
        self._texts.add(text)
        if in_language and self._task.grammar and not self._task.token_grammar:
            data, trail = text.encode(), [self._root]
            for byte in data:
                trail.append(trail[-1].next.setdefault(byte, _Prefix()))
            trail[-1].drawn = True
            for node, (following, whole) in zip(
                trail[::-1], self._task.grammar.branches(data)[::-1], strict=True
            ):
                if (whole and not node.drawn) or not all(
                    b in node.next and node.next[b].spent for b in following
                ):
                    break
                node.spent = True
        return True

    def spent(self, data: bytes) -> bool:
        node = self._find(data)
        return node is not None and node.spent

    def restrict(self, data: bytes, mask: TokenMask, is_first: bool) -> TokenMask:
        """`mask` without the tokens that could only lead from `data` to a text already drawn."""
        if (start := self._find(data)) is None:
            return mask
        allowed, ids = mask.flags.copy(), ids_by_piece(self._task.vocabulary)
        if start.drawn:
            allowed[self._task.end_ids] = False
        pending = [(start, b"")]
        if is_first and self._task.strip_leading_space and b" " in ids:
            # The first token's space is not part of the text.
            pending = [
                (start, b" "),
                *(
                    (child, bytes([byte]))
                    for byte, child in start.next.items()
                    if byte != 32 and bytes([byte]) in ids
                ),
            ]
        while pending:
            node, piece = pending.pop()
            if node.spent:
                allowed[ids[piece]] = False
            for byte, child in node.next.items():
                if (longer := piece + bytes([byte])) in ids:
                    pending.append((child, longer))
        return TokenMask.of(allowed)

    def _find(self, data: bytes) -> _Prefix | None:
        node = self._root
        for byte in data:
            if byte not in node.next:
                return None
            node = node.next[byte]
        return node
