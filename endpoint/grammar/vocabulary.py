"""The bytes that each token id adds to a text."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endpoint.errors import SetupError
from endpoint.grammar.pieces import PieceIndex

# For each token of a vocabulary, whether it is allowed.
Mask = NDArray[np.bool_]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level BPE writes a printable byte as itself and numbers the others from U+0100.
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}
_SAMPLE_SIZE = 200


class Vocabulary:
    """A tokenizer as seen from logits of width `size`, which may be wider or narrower than it.

    `pieces` holds the bytes an id adds in the middle of a text: a special token's name, and nothing for
    an id that has no token. Such ids are not `drawable`. The `nameable` special tokens are those that give
    a conversation no structure, such as the span markers that a fine-tune added.
    """

    def __init__(self, tokenizer: Any, size: int, end_tokens: Iterable[int]) -> None:
        self.size = size
        self.end_tokens = frozenset(int(token) for token in end_tokens if 0 <= token < size)
        names = {token: name for name, token in tokenizer.get_vocab().items() if 0 <= token < size}
        if not names:
            raise SetupError("the tokenizer has no tokens; check that its files are beside the model's")
        added = {token: entry for token, entry in tokenizer.added_tokens_decoder.items() if token < size}
        control = {token for token, entry in added.items() if entry.special}
        control |= names.keys() & tokenizer.all_special_ids
        self.special = frozenset(control | self.end_tokens)

        decoder = _Detokenizer(tokenizer)
        ordinary = {token: name for token, name in names.items() if token not in control}
        spell = _speller(decoder, {token: name for token, name in ordinary.items() if token not in added})
        self.pieces = [b""] * size
        for token, name in ordinary.items():
            self.pieces[token] = spell(token, name)
        # Added tokens are stored as plain text, whatever alphabet the other tokens are written in.
        for token in added.keys() - control:
            whole = decoder.piece(token)
            self.pieces[token] = (added[token].content if "\ufffd" in whole else whole).encode()
        for token in control:
            self.pieces[token] = (added[token].content if token in added else names[token]).encode()

        structure = _conversation_text(tokenizer).encode()
        roles = {getattr(tokenizer, f"{role}_token_id", None) for role in ("bos", "eos", "pad", "unk")}
        candidates = control - self.end_tokens - roles
        self.nameable = frozenset(token for token in candidates if self.pieces[token] not in structure)

        self.drawable = np.zeros(size, dtype=bool)
        self.drawable[[*names, *added, *self.end_tokens]] = True
        spaced = (token for token in ordinary if re.fullmatch(rb" \w+", self.pieces[token]))
        spaces = (token for token in ordinary if self.pieces[token] == b" ")
        probe = next(spaced, next(spaces, None))
        self.strips_leading_space = probe is not None and not decoder.text([probe]).startswith(" ")
        # The tokens that are text, and among them those of one byte. Of two that are alike the later counts,
        # because byte-fallback tokens come before the ordinary ones that they double.
        self.texts = {
            token: piece for token, piece in enumerate(self.pieces) if piece and token not in self.special
        }
        self.byte_tokens = {piece[0]: token for token, piece in self.texts.items() if len(piece) == 1}
        self._bytes = np.array(sorted(self.byte_tokens.items()), np.intp).reshape(-1, 2).T

    @cached_property
    def index(self) -> PieceIndex:
        return PieceIndex(self.texts)

    @cached_property
    def ids_by_piece(self) -> dict[bytes, list[int]]:
        """The tokens that spell each piece of text. Every prefix of a piece is a key too."""
        ids: dict[bytes, list[int]] = {b"": []}
        for token, piece in self.texts.items():
            for length in range(1, len(piece) + 1):
                ids.setdefault(piece[:length], [])
            ids[piece].append(token)
        return ids

    def bytes_among(self, allowed: Mask) -> list[int]:
        """A token mask as a set of bytes, through the tokens that are one byte long."""
        return self._bytes[0][allowed[self._bytes[1]]].tolist()


def _conversation_text(tokenizer: Any) -> str:
    """A text that holds every turn marker: the chat template, and what it writes for a short exchange."""
    text = str(getattr(tokenizer, "chat_template", None) or "")
    exchange = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    for messages in (exchange, exchange[1:]):
        # A template is a program that may raise anything, as some do for a system message.
        with suppress(Exception):
            text += tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return text


class _Detokenizer:
    """The tokenizer's own decoding: slow, blind to parts of characters, but the authority."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self._skip = len(self.text(self._before))

    def text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> str:
        return self.text([*self._before, token])[self._skip :]

    def steps(self) -> set[str]:
        """The kinds of step in a fast tokenizer's decoder."""
        decoder = getattr(getattr(self._tokenizer, "backend_tokenizer", None), "decoder", None)
        try:
            pending = [json.loads(decoder.__getstate__())] if decoder else []
        except Exception:  # The library raises a bare Exception for a decoder written in Python.
            return set()
        for step in pending:
            pending.extend(step.get("decoders", ()))
        return {step["type"] for step in pending}


def _speller(decoder: _Detokenizer, names: dict[int, str]) -> Callable[[int, str], bytes]:
    """The first known way of writing tokens that agrees with the tokenizer, else the tokenizer itself."""

    def byte_level(token: int, name: str) -> bytes:
        try:
            return bytes(map(_BYTE_OF_LETTER.__getitem__, name))
        except KeyError:
            return name.encode()

    def sentence_piece(token: int, name: str) -> bytes:
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()

    def single_byte(token: int, name: str) -> bytes:
        return bytes([ord(name)]) if len(name) == 1 and ord(name) < 256 else name.encode()

    def decoded(token: int, name: str) -> bytes:
        text = decoder.piece(token)
        # Part of a character whose bytes we cannot learn must not pass for U+FFFD.
        return b"" if "\ufffd" in text and "\ufffd" not in name else text.encode()

    def agrees(spell: Callable[[int, str], bytes], token: int) -> bool:
        piece = spell(token, names[token])
        return sample[token] in (piece.decode(errors="replace"), piece.decode(errors="ignore"))

    if "ByteLevel" in decoder.steps():
        return byte_level
    tokens = sorted(names)
    chosen = tokens[:: len(tokens) // _SAMPLE_SIZE + 1]
    chosen += [token for token in tokens if not names[token].isascii()][:_SAMPLE_SIZE]
    chosen += [token for token in tokens if _BYTE_TOKEN.fullmatch(names[token])][:1]
    sample = {token: decoder.piece(token) for token in chosen}
    known = (sentence_piece, byte_level, single_byte)
    return next((spell for spell in known if all(agrees(spell, token) for token in sample)), decoded)
