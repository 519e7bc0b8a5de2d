"""Guessing the next few tokens from the grammar and the prompt, so that one pass can score them all.

A guess never decides anything. The sampler draws each token as it always would, and a right guess only
means that the next logits are already there. So the samples, seeded ones included, stay as they were.
"""

import re
from array import array
from functools import cached_property
from itertools import cycle, islice

from endpoint.decoding.logits import Mask
from endpoint.decoding.protocol import Path
from endpoint.decoding.sample import Draft
from endpoint.decoding.task import Task
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import ByteView, fewest_tokens, takes

_BLANKS = frozenset(b" \t\r\n")
_LONGEST_MATCH = 3
_LAYOUT_BYTES = 400
_INDENT = re.compile(rb"\n[ \t]*(?=[^\s\]}])")
_STRING_SO_FAR = re.compile(rb'"([^"]{2,40})\Z')
# After this many wrong guesses in a row, only a match of full length is worth another.
_PATIENCE = 6


class Guesser:
    def __init__(self, task: Task, draft: Draft) -> None:
        self._task, self._draft = task, draft
        self._last: tuple[int, int] | None = None
        self._misses = 0

    def guess(self, allowed: Mask | None, limit: int) -> Path:
        task, draft = self._task, self._draft
        limit = min(limit, task.max_new_tokens - len(draft.path) - 1)
        if self._last:
            self._misses = 0 if draft.path[self._last[0]] == self._last[1] else self._misses + 1
        tokens: Path = ()
        if draft.matcher and allowed is not None and not task.stop_endings:
            tokens = self._forced(draft.matcher.copy(), allowed, limit)
        if not tokens:
            matcher = draft.matcher.copy() if draft.matcher else None
            for token in self._quoted(limit) or self._copied(limit):
                if token >= task.vocabulary.size or (matcher and not takes(matcher, token)):
                    break
                tokens += (token,)
        self._last = (len(draft.path), tokens[0]) if tokens else None
        return tokens

    def _forced(self, matcher: Matcher, allowed: Mask, limit: int) -> Path:
        """Text that the grammar dictates. In JSON that is up to whitespace, laid out as it was so far."""
        view, text = ByteView.of(self._task.vocabulary), bytearray()
        while len(text) < 5 * limit and not matcher.complete:
            choices = set(view.among(allowed))
            if self._task.json and len(choices) > 1:
                blank = _next_blank(self._draft.data[-_LAYOUT_BYTES:] + text)
                choices = choices & set(blank) if blank else choices - _BLANKS
            if len(choices) != 1:
                break
            text.append(choices.pop())
            matcher.consume(view.token[text[-1]])
            allowed = matcher.allowed()
        return (fewest_tokens(self._task.vocabulary, bytes(text)) or ())[:limit]

    def _quoted(self, limit: int) -> Path:
        """The rest of a JSON string that the prompt holds, whose first word is tokenized otherwise there."""
        begun = _STRING_SO_FAR.search(self._draft.data[-41:]) if self._task.json else None
        if not begun or b" " in begun[1] or (found := self._prompt_text.rfind(b" " + begun[1])) < 0:
            return ()
        following = self._prompt_text[found + 1 + len(begun[1]) :][: 4 * limit]
        return (fewest_tokens(self._task.vocabulary, following) or ())[:limit]

    @cached_property
    def _prompt_text(self) -> bytes:
        vocabulary = self._task.vocabulary
        return b"".join(vocabulary.pieces[token] for token in self._task.prompt if token < vocabulary.size)

    def _copied(self, limit: int) -> Path:
        """What followed the latest earlier occurrence of the last few tokens."""
        history = self._task.prompt + self._draft.path
        packed = array("i", history)
        data, size = packed.tobytes(), packed.itemsize
        for length in range(_LONGEST_MATCH, 0 if self._misses < _PATIENCE else _LONGEST_MATCH - 1, -1):
            found = data.rfind(data[-length * size :], 0, len(data) - size)
            if found >= 0 and found % size == 0:
                start = found // size + length
                # A longer match is likelier to go on. One that reaches the present is a loop.
                return tuple(islice(cycle(history[start : start + limit]), min(limit, 3 * length)))
        return ()


def _next_blank(json: bytes) -> bytes:
    """The blank that is likely to follow, if any: a comma starts a line indented like the last one."""
    written = json.rstrip()
    gap = b" " if written.endswith((b":", b",")) else b""
    if written.endswith(b",") and (indents := _INDENT.findall(written)):
        gap = indents[-1]
    return gap[len(json) - len(written) :][:1]
