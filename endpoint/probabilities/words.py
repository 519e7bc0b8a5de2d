"""Where a word ends, so that "Yes, it is" starts with `Yes` and "Yesterday" does not.

The rules are a small part of Unicode's word boundaries (UAX 29). They read each character as one of these
kinds: `a` a letter, `0` a digit, `m` a combining mark, `.` what may stand inside a number, `'` what may stand
inside a word, and `-` anything else.
"""

import codecs
import re
import unicodedata
from collections import defaultdict
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np

from endpoint.decoding.tokens import TokenMask
from endpoint.grammar.vocabulary import Vocabulary

# In these scripts the next word, or a particle, follows with no space, so a word may end at any character.
_UNSPACED = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH", "HANGUL"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)
_JOINERS = {".": ".", ",": ".", "'": "'", "\u2019": "'"}
_SAME_WORD = re.compile(r"[a0][a0]|.m|a'a|0\.0")
_UNDECIDED = re.compile(r".|a'|0\.")
# Two characters decide, and they take at most this many bytes.
_DECIDING_BYTES = 8

_breaks: WeakKeyDictionary[Vocabulary, "WordBreaks"] = WeakKeyDictionary()


@cache
def _kind(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] == "M":
        # A variation selector changes only how its character is drawn.
        return "-" if "\ufe00" <= character <= "\ufe0f" else "m"
    if category == "Nd":
        return "0"
    if character == "_" or (category[0] == "L" and not unicodedata.name(character, "").startswith(_UNSPACED)):
        return "a"
    return _JOINERS.get(character, "-")


def first_kinds(data: bytes) -> str:
    """Of the first two characters. An unfinished one is taken for one from the middle of its block."""
    data = data[:_DECIDING_BYTES]
    text, used = codecs.utf_8_decode(data, "replace", False)
    if len(text) < 2 and used < len(data):
        text += (data[used:] + b"\xa8\xa8\xa8").decode(errors="replace")[0]
    return "".join(map(_kind, text[:2]))


def last_kind(text: str) -> str:
    """A mark belongs to the character that it is on."""
    return next((kind for kind in map(_kind, reversed(text)) if kind != "m"), "-")


def ends_word(kinds: str) -> bool | None:
    """Whether a word ends after the first of these characters. None if that depends on what comes next."""
    return None if _UNDECIDED.fullmatch(kinds) else not _SAME_WORD.match(kinds)


class WordBreaks:
    """Which tokens show that a word has ended."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._special = np.zeros(vocabulary.size, np.bool_)
        self._special[list(vocabulary.special)] = True
        self._tokens: dict[str, list[int]] = defaultdict(list)
        for token, piece in vocabulary.texts.items():
            self._tokens[first_kinds(piece)].append(token)
        self._known: dict[str, tuple[TokenMask, list[int]]] = {}

    @staticmethod
    def of(vocabulary: Vocabulary) -> "WordBreaks":
        if vocabulary not in _breaks:
            _breaks[vocabulary] = WordBreaks(vocabulary)
        return _breaks[vocabulary]

    def after(self, kinds: str) -> tuple[TokenMask, list[int]]:
        """For undecided `kinds`: the tokens that end the word, and those that leave it undecided."""
        if kinds not in self._known:
            flags = self._special.copy()
            undecided = []
            for following, tokens in self._tokens.items():
                if (ends := ends_word(kinds + following)) is None:
                    undecided += tokens
                flags[tokens] = bool(ends)
            self._known[kinds] = TokenMask.of(flags), undecided
        return self._known[kinds]
