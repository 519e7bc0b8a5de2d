"""Turning a sample's bytes into text as they arrive."""

import codecs
from dataclasses import dataclass


@dataclass
class ReplyText:
    """Holds back part of a character, and whatever could be the start of a stop string."""

    stop: tuple[str, ...] = ()
    # Bytes to leave out if the output starts with them.
    skip: bytes = b""
    text: str = ""
    stopped: bool = False
    _partial: bytes = b""
    _held: str = ""

    def add(self, piece: bytes) -> str:
        """The text that `piece` releases."""
        if self.skip and piece:
            shared = min(len(self.skip), len(piece))
            if self.skip[:shared] == piece[:shared]:
                self.skip = self.skip[shared:]
                piece = piece[shared:]
            else:
                self.skip = b""
        data = self._partial + piece
        characters, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if not self.stop:
            return self._release(characters, "")
        pending = self._held + characters
        # The match that ends first wins, so the reply does not depend on where tokens split.
        found = [(start + len(stop), start) for stop in self.stop if (start := pending.find(stop)) >= 0]
        if found:
            self.stopped = True
            self._partial = b""
            return self._release(pending[: min(found)[1]], "")
        safe = min((_possible_start(pending, stop) for stop in self.stop), default=len(pending))
        return self._release(pending[:safe], pending[safe:])

    def flush(self, *, mark_partial: bool) -> str:
        """The text still held. An unfinished character becomes U+FFFD, or is dropped."""
        mark = self._partial.decode(errors="replace") if mark_partial else ""
        self._partial = b""
        return self._release(self._held + mark, "")

    def _release(self, text: str, held: str) -> str:
        self.text += text
        self._held = held
        return text


def _possible_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
