"""A vocabulary as llguidance sees it."""

from collections.abc import Iterable
from types import SimpleNamespace

from llguidance import LLTokenizer, TokenizerWrapper

from endpoint.grammar.vocabulary import Vocabulary


class TokenTable:
    """The model's ids, and after them some tokens of our own:

    - one for each byte, so that a text can be checked whatever the tokenizer can spell;
    - an end token, since a model may have several or none;
    - for each special token that a grammar may name, a twin that stands for its name as plain text.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        end = vocabulary.size + 256
        pieces = [*vocabulary.pieces, *(bytes([byte]) for byte in range(256)), b""]
        # llguidance takes a leading 0xFF, which UTF-8 never has, to mean that a token is not text.
        for token in (*vocabulary.special, end):
            pieces[token] = b"\xff<[%d]>" % token
        self.twins: dict[int, int] = {}
        for token in sorted(vocabulary.nameable):
            self.twins[token] = len(pieces)
            pieces.append(vocabulary.pieces[token])
        source = SimpleNamespace(eos_token_id=end, bos_token_id=None, tokens=pieces)
        self.tokenizer = LLTokenizer(_Untokenizing(source))

    def byte_tokens(self, text: Iterable[int]) -> list[int]:
        first = self.vocabulary.size
        return [first + byte for byte in text]


class _Untokenizing(TokenizerWrapper):
    """llguidance tokenizes text only to force tokens, which our grammars turn off."""

    def __call__(self, s: str) -> list[int]:
        return []
