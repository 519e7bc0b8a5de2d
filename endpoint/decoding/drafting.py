"""Drafting the next few tokens from the grammar and the prompt, so that one pass can score them all.

A draft never decides anything. The sampler draws each token as it always would, and a right draft only
means that the next logits are already there. So the samples, seeded ones included, stay as they were.
"""

import re
from array import array
from functools import cached_property
from itertools import cycle, islice

from endpoint.decoding.logits import Mask
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenMask
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import fewest_tokens, takes
from endpoint.json_text import BLANKS

_LONGEST_MATCH = 3
_LAYOUT_BYTES = 400
_MOST_CHOICES_BETWEEN_STRINGS = 64
_INDENT = re.compile(rb"\n[ \t]*(?=[^\s\]}])")
_STRING_SO_FAR = re.compile(rb'"([^"]{2,40})\Z')
# After this many wrong drafts in a row, only a match of full length is worth another.
_PATIENCE = 6


class Drafter:
    """Follows one sample."""

    def __init__(self, task: Task) -> None:
        self._task = task
        # The place and the id of the first token of the last draft.
        self._last: tuple[int, int] | None = None
        self._misses = 0
        # The prompt and the sample so far, packed so that a search runs in C.
        self._history = bytearray()

    def draft(self, sample: SampleState, mask: TokenMask | None, limit: int) -> tuple[int, ...]:
        task = self._task
        limit = min(limit, task.max_new_tokens - len(sample.steps) - 1)
        if self._last and self._last[0] < len(sample.ids):
            place, token = self._last
            self._misses = 0 if sample.ids[place] == token else self._misses + 1
        tokens: tuple[int, ...] = ()
        if sample.matcher and mask is not None and not task.stop_endings:
            tokens = self._forced(sample.matcher, sample.data, mask.flags, limit)
        if not tokens:
            tokens = self._quoted(sample.data, limit) or self._copied(sample, limit)
            tokens = self._legal_start(sample.matcher, tokens) if tokens else ()
        self._last = (len(sample.ids), tokens[0]) if tokens else None
        return tokens

    def _legal_start(self, matcher: Matcher | None, tokens: tuple[int, ...]) -> tuple[int, ...]:
        probe = matcher.copy() if matcher else None
        for place, token in enumerate(tokens):
            if token >= self._task.vocabulary.size or (probe and not takes(probe, token)):
                return tokens[:place]
        return tokens

    def _forced(self, matcher: Matcher, data: bytes, allowed: Mask, limit: int) -> tuple[int, ...]:
        """Text that the grammar dictates. In JSON that is up to whitespace and the order of keys.

        Whitespace is drafted as it was laid out so far, and keys in the schema's order.
        """
        text = bytearray()
        while len(text) < 5 * limit and not matcher.complete:
            choices = set(self._task.vocabulary.bytes_among(allowed))
            if self._task.json and 1 < len(choices) <= _MOST_CHOICES_BETWEEN_STRINGS:
                blank = _next_blank(data[-_LAYOUT_BYTES:] + text)
                choices = choices & set(blank) if blank else choices - BLANKS
            following = matcher.key_ahead() or (bytes(choices) if len(choices) == 1 else b"")
            if not following:
                break
            if not text:
                matcher = matcher.copy()
            if not matcher.consume_text(following):
                break
            text += following
            allowed = matcher.allowed()
        return (fewest_tokens(self._task.vocabulary, bytes(text)) or ())[:limit]

    def _quoted(self, data: bytes, limit: int) -> tuple[int, ...]:
        """The rest of a JSON string that the prompt holds, whose first word is tokenized otherwise there."""
        begun = _STRING_SO_FAR.search(data[-41:]) if self._task.json else None
        if not begun or b" " in begun[1] or (found := self._prompt_text.rfind(b" " + begun[1])) < 0:
            return ()
        following = self._prompt_text[found + 1 + len(begun[1]) :][: 4 * limit]
        return (fewest_tokens(self._task.vocabulary, following) or ())[:limit]

    @cached_property
    def _prompt_text(self) -> bytes:
        vocabulary = self._task.vocabulary
        return b"".join(vocabulary.pieces[token] for token in self._task.prompt if token < vocabulary.size)

    def _copied(self, sample: SampleState, limit: int) -> tuple[int, ...]:
        """What followed the latest earlier occurrence of the last few tokens."""
        history, size = self._history, sample.ids.itemsize
        if not history:
            history += array(sample.ids.typecode, self._task.prompt)
        history += sample.ids[len(history) // size - len(self._task.prompt) :]
        shortest = 1 if self._misses < _PATIENCE else _LONGEST_MATCH
        for length in range(_LONGEST_MATCH, shortest - 1, -1):
            found = history.rfind(history[-length * size :], 0, len(history) - size)
            if found >= 0 and found % size == 0:
                following = array(sample.ids.typecode, history[found + length * size :][: limit * size])
                # A longer match gets a longer draft. A match that runs up to the newest token is repeated.
                return tuple(islice(cycle(following), min(limit, 3 * length)))
        return ()


def _next_blank(json: bytes) -> bytes:
    """The blank that is likely to follow, if any: a comma starts a line indented like the last one."""
    written = json.rstrip()
    gap = b" " if written.endswith((b":", b",")) else b""
    if written.endswith(b",") and (indents := _INDENT.findall(written)):
        gap = indents[-1]
    return gap[len(json) - len(written) :][:1]
