"""A vocabulary as llguidance sees it."""

from collections.abc import Iterable
from enum import StrEnum
from types import SimpleNamespace

from llguidance import LLTokenizer, TokenizerWrapper

from endpoint.grammar.vocabulary import Vocabulary


class Mark(StrEnum):
    """Tokens that no model writes. A schema's grammar allows one at a place to say something about it."""

    # After an opening bracket: items or unnamed keys must differ, and there are many or few to choose from.
    MANY = "<mark:many>"
    FEW = "<mark:few>"
    # After an item or an unnamed key that must differ from those before it.
    ONCE = "<mark:once>"
    # After an item that need not.
    AGAIN = "<mark:again>"
    # After a key that the schema names.
    REQUIRED = "<mark:required>"
    OPTIONAL = "<mark:optional>"


class TokenTable:
    """The model's ids, and after them some tokens of our own:

    - one for each byte, so that a text can be checked whatever the tokenizer can spell;
    - an end token, since a model may have several or none;
    - the marks;
    - for each special token that a grammar may name, a twin that stands for its name as plain text.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        end = vocabulary.size + 256
        pieces = [*vocabulary.pieces, *(bytes([byte]) for byte in range(256)), b""]
        # llguidance takes a leading 0xFF, which UTF-8 never has, to mean that a token is not text.
        for token in (*vocabulary.special, end):
            pieces[token] = b"\xff<[%d]>" % token
        self.marks: dict[Mark, int] = {}
        for mark in Mark:
            self.marks[mark] = len(pieces)
            pieces.append(b"\xff" + mark.encode())
        self.twins: dict[int, int] = {}
        for token in sorted(vocabulary.nameable):
            self.twins[token] = len(pieces)
            pieces.append(vocabulary.pieces[token])
        self._texts = [b"" if piece.startswith(b"\xff") else piece for piece in pieces]
        source = SimpleNamespace(eos_token_id=end, bos_token_id=None, tokens=pieces)
        self.tokenizer = LLTokenizer(_Untokenizing(source))

    def byte_tokens(self, text: Iterable[int]) -> list[int]:
        first = self.vocabulary.size
        return [first + byte for byte in text]

    def text_of(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self._texts.__getitem__, tokens))

    def bytes_among(self, mask: bytes) -> list[int]:
        """The bytes that one of llguidance's packed masks allows."""
        first = self.vocabulary.size
        bits = int.from_bytes(mask[first // 8 : first // 8 + 33], "little") >> first % 8
        return [byte for byte in range(0xFF) if bits >> byte & 1]


class _Untokenizing(TokenizerWrapper):
    """llguidance tokenizes text only to force tokens, which our grammars turn off."""

    def __call__(self, s: str) -> list[int]:
        return []
