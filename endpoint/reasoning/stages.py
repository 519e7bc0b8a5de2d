"""Following a reply token by token, to tell its thought from its answer."""

from enum import Enum, auto

from endpoint.decoding.text import ReplyText
from endpoint.events import Scored
from endpoint.reasoning.styles import ThoughtStyle

# Whitespace around a thought is bounded, or a weak model would never come to its answer.
_MOST_BLANK_TOKENS = 3


class Stage(Enum):
    # The model may still open a thought.
    OPENING = auto()
    THINKING = auto()
    # The thought is closed, and line breaks may follow before the answer.
    GAP = auto()
    ANSWER = auto()


class ThoughtReader:
    def __init__(self, style: ThoughtStyle, stage: Stage) -> None:
        self.stage = stage
        # The thought so far, without the whitespace around it.
        self.text = ""
        # How many tokens were read inside the thought.
        self.length = 0
        # If the token that closed the thought also began the answer: its bytes up to there, and the others.
        self.overlap: tuple[bytes, bytes] | None = None
        self._style = style
        self._closer = style.closer.encode()
        self._inside = ReplyText(stop=(style.closer,))
        # The bytes before the opener is whole, and later the last few of the thought.
        self._recent = b""
        self._blank_tokens = 0
        self._trailing_blank = ""

    @property
    def ends_in_newline(self) -> bool:
        return self._trailing_blank.endswith("\n")

    def read(self, token: Scored) -> str:
        """What the token adds to the thought."""
        if self.stage is Stage.OPENING:
            return self._read_opener(token.piece)
        if self.stage is Stage.THINKING:
            self.length += 1
            has_text = not token.special or token.piece == self._closer
            return self._read_thought(token.piece if has_text else b"")
        self._blank_tokens += 1
        is_line_break = token.piece.isspace() and b"\n" in token.piece
        if not is_line_break or self._blank_tokens > _MOST_BLANK_TOKENS:
            self.stage = Stage.ANSWER
        return ""

    def flush(self) -> str:
        """What was held back of a thought that ends without its closer."""
        if self.stage is not Stage.THINKING:
            return ""
        return self._release(self._inside.flush(mark_partial=False))

    def _read_opener(self, piece: bytes) -> str:
        opener = self._style.opener.encode()
        self._recent = (self._recent + piece).lstrip()
        self._blank_tokens += not self._recent
        if self._recent.startswith(opener):
            begun = self._recent.removeprefix(opener)
            self.stage = Stage.THINKING
            self._recent = b""
            self._blank_tokens = 0
            return self._read_thought(begun)
        if not opener.startswith(self._recent) or self._blank_tokens > _MOST_BLANK_TOKENS:
            self.stage = Stage.ANSWER
        return ""

    def _read_thought(self, piece: bytes) -> str:
        released = self._release(self._inside.add(piece))
        self._recent = self._recent[-len(self._closer) :] + piece
        if self._inside.stopped:
            self.stage = Stage.GAP
            rest = self._recent.partition(self._closer)[2]
            if rest.strip():
                self.stage = Stage.ANSWER
                self.overlap = (piece.removesuffix(rest), rest)
        return released

    def _release(self, text: str) -> str:
        text = self._trailing_blank + text
        shown = text.rstrip()
        self._trailing_blank = text[len(shown) :]
        if not self.text:
            shown = shown.lstrip()
        self.text += shown
        return shown
