"""An editor's text as token ids: filling in the middle, healing a partly typed word, and fitting."""

from collections.abc import Sequence
from typing import Any

from endpoint.errors import RequestError
from endpoint.grammar.vocabulary import Vocabulary

# The tokens before the prefix, the suffix and the middle. With two, the suffix comes first and the answer
# simply continues the prefix.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite, StableCode
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("[PREFIX]", "[SUFFIX]"),  # Codestral
)
# Models end a middle with these, though their generation config seldom lists them.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<|EOT|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)
_HEALED_TOKENS = 8
# Text averages far fewer, so what lies beyond this many for each position is not worth tokenizing.
_CHARS_PER_TOKEN = 16


class Infiller:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, context_length: int, max_chars: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context_length = context_length
        self._max_chars = max_chars
        ids = {name: token for name, token in tokenizer.get_vocab().items() if token < vocabulary.size}
        found = next((names for names in _FAMILIES if all(name in ids for name in names)), ())
        self._markers = [ids[name] for name in found]
        self.fills_middle = bool(found)
        self.end_tokens = frozenset(ids[name] for name in (*_ENDINGS, *found) if name in ids)
        # The start token, if the tokenizer adds one.
        first = tokenizer.encode("a")[:1]
        self._start: list[int] = first if first == [tokenizer.bos_token_id] else []

    def whole(self, prefix: str, suffix: str) -> tuple[int, ...]:
        """A fill-in-the-middle prompt with nothing left out."""
        if (length := len(prefix) + len(suffix)) > self._max_chars:
            reason = f"has {length} characters and max_prompt_chars is {self._max_chars}; shorten it"
            raise RequestError("prompt", reason)
        return self._arrange(self._encode(prefix), self._encode_continuation(suffix))

    def near_cursor(self, prefix: str, suffix: str, answer: int, heal: bool) -> tuple[tuple[int, ...], bytes]:
        """A prompt with room for `answer` tokens, and the typed bytes that healing took off its end."""
        window = min(_CHARS_PER_TOKEN * self._context_length, self._max_chars)
        start = max(len(prefix) // window - 1, 0) * window
        before = self._encode(prefix[start:][-self._max_chars :])
        if self._start and before[:1] == self._start:
            del before[0]
        after = self._encode_continuation(suffix[:window]) if self.fills_middle else []
        room = self._context_length - min(answer, self._context_length // 2)
        room = max(room - len(self._start) - (len(self._markers) if after else 0), 1)
        after = after[: max(room // 4, room - len(before))]
        if (excess := len(before) + len(after) - room) > 0:
            # Cutting in steps keeps the start the same from one keystroke to the next, so it stays cached.
            step = max(1, min(64, room // 16))
            before = before[excess + -excess % step :]
        kept = self._healing_point(before) if heal else len(before)
        typed = b"".join(self._vocabulary.pieces[token] for token in before[kept:])
        return self._arrange(before[:kept], after), typed

    def _arrange(self, before: list[int], after: list[int]) -> tuple[int, ...]:
        if not after:
            # An empty file still needs a token to continue from.
            blank = self._tokenizer.bos_token_id
            blank = min(self._vocabulary.end_tokens, default=0) if blank is None else blank
            return (*self._start, *before) or (blank,)
        prefix, suffix, *middle = self._markers
        if middle:
            return (*self._start, prefix, *before, suffix, *after, *middle)
        return (*self._start, suffix, *after, prefix, *before)

    def _healing_point(self, ids: Sequence[int]) -> int:
        """The earliest boundary from which one longer token could cover all that was typed."""
        point, tail, pieces = len(ids), b"", self._vocabulary.pieces
        # The first token stays, so that there is always something to continue.
        for start in range(len(ids) - 1, max(len(ids) - 1 - _HEALED_TOKENS, 0), -1):
            if ids[start] in self._vocabulary.special or ids[start] >= self._vocabulary.size:
                break
            tail = pieces[ids[start]] + tail
            covering = self._vocabulary.index.starting_with(tail)
            longer = any(pieces[token] != tail and token not in self.end_tokens for token in covering)
            inside_character = b"\x80" <= tail[:1] < b"\xc0"
            if longer and not inside_character:
                point = start
        return point

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts at the start of a text."""
        if text and self._vocabulary.strips_leading_space:
            anchor, ids = self._encode("\u263a"), self._encode("\u263a" + text)
            if ids[: len(anchor)] == anchor:
                return ids[len(anchor) :]
        return self._encode(text)
