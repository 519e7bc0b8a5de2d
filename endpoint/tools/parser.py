"""Finding the calls in a reply as it is written."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from endpoint.events import Call, Text, ToolCall
from endpoint.json_text import Unescaper
from endpoint.tools.arguments import Schemas
from endpoint.tools.call_forms import ANY_ID, ID_LENGTH, Form, Pieces, pieces_of
from endpoint.tools.families import CallFormat
from endpoint.tools.notations import Bracketed, Tagged
from endpoint.tools.to_json import (
    SPACES,
    ArgumentReader,
    BracketedReader,
    CodeReader,
    JsonReader,
    TaggedReader,
)

_BLANK = re.compile(f"[{SPACES}]*")
_NO = -2
_NOT_YET = -1


@dataclass
class _CallSoFar:
    form: Form
    number: int
    id: str
    reader: ArgumentReader
    # As the model wrote it, to be given back as text if the call comes to nothing.
    written: list[str]
    unescaper: Unescaper
    arguments: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Opening:
    """Pieces that open a call of `form`. Without one they are markup, which is dropped."""

    pieces: Pieces
    form: Form | None = None
    # Text follows this markup. After any other, a call may open as at the start of a reply.
    opens_text: bool = False


class CallParser:
    """Splits a sample into text and calls, as events of sample 0. A call that is cut off or wrong is text.

    Only whitespace next to a good call is dropped. With `prose` false, no call opens after text.
    With `unescapes`, arguments and a JSON answer have characters outside ASCII in place of their escapes.
    """

    def __init__(
        self,
        style: CallFormat,
        forms: Sequence[Form],
        schemas: Schemas,
        prose: bool = True,
        unescapes: bool = False,
    ) -> None:
        self.calls: list[Call] = []
        self.text = ""
        # Whether some call was opened and came to nothing.
        self.failed = False
        self._style = style
        self._schemas = schemas
        self._prose = prose
        self._unescapes = unescapes
        self._answer = Unescaper(unescapes and not prose)
        self._at_start = [_Opening(form.opener + form.head, form) for form in forms]
        self._in_text = [start for start in self._at_start if start.form and start.form.marked]
        self._in_list: list[_Opening] = []
        if style.listing:
            between = pieces_of(style.listing[1])
            self._in_list = [_Opening(between + form.head, form) for form in forms]
            self._in_list.append(_Opening(pieces_of(style.listing[2])))
        if style.headers:
            answer, remark, remark_end = map(pieces_of, style.headers)
            self._at_start += [_Opening(answer, opens_text=True), _Opening(remark, opens_text=True)]
            self._in_text.append(_Opening(remark_end))
        if style.end:
            self._at_start.append(_Opening((style.end,)))
        self._markers = {start.pieces[0] for start in self._in_text}
        self._held = ""
        self._after_text = False
        self._listing = False
        self._open: _CallSoFar | None = None
        self._opened = 0
        self._finishing = False
        self._out: list[Text | ToolCall] = []

    def feed(self, text: str) -> list[Text | ToolCall]:
        self._held += text
        while self._advance():
            pass
        out = self._out
        self._out = []
        return out

    def finish(self, ended_by_model: bool) -> list[Text | ToolCall]:
        """Code has no closing marker, so it is whole only if the model itself ended the reply."""
        self._finishing = True
        before = self.feed("")
        if self._open and isinstance(self._open.reader, CodeReader) and ended_by_model:
            self._send(self._open, self._open.reader.ending)
            self._close(self._open)
        elif self._open:
            self._give_back(self._open)
        elif self.calls and not self._after_text:
            self._held = ""
        self._release(len(self._held))
        return before + self.feed("")

    def _advance(self) -> bool:
        """False when it needs more text."""
        if self._open is None:
            return self._seek()
        if self._open.reader.done:
            return self._read_tail(self._open)
        return bool(self._held) and self._read_body(self._open)

    def _candidates(self) -> list[_Opening]:
        if self._listing:
            return self._in_list
        if not self._after_text:
            return self._at_start
        return self._in_text if self._prose else []

    def _seek(self) -> bool:
        held = self._held
        if not held.strip(SPACES):
            return False
        if self._after_text and (plain := self._plain_length()):
            self._release(plain)
            return True
        starts = self._candidates()
        ends = [_match(held, start.pieces) for start in starts]
        # One tool's name may be the start of another's, so the longest match counts.
        if _NOT_YET in ends and not self._finishing:
            return False
        if (end := max(ends, default=_NO)) >= 0:
            self._begin(starts[ends.index(end)], self._take(end))
            return True
        opened = any(_match(held, start.form.opener) >= 0 for start in starts if start.form)
        self.failed |= opened or self._listing
        self._listing = False
        self._release(_skip_blank(held, 0) + 1)
        return True

    def _begin(self, start: _Opening, written: str) -> None:
        form = start.form
        if form is None:
            self._listing = False
            self._after_text = start.opens_text
            return
        identifier = f"call_{secrets.token_hex(12)}"
        reader = self._reader_for(form)
        self._open = _CallSoFar(form, self._opened, identifier, reader, [written], Unescaper(self._unescapes))
        self._opened += 1
        self._out.append(ToolCall(index=0, call=self._open.number, id=identifier, name=form.tool))

    def _reader_for(self, form: Form) -> ArgumentReader:
        notation = self._style.notation
        if form.body == "code":
            return CodeReader(form.argument)
        if isinstance(notation, Tagged):
            return TaggedReader(notation, self._schemas.types_of(form.tool))
        if isinstance(notation, Bracketed):
            return BracketedReader(notation.brackets[0], notation.quote)
        return BracketedReader("(", "") if form.body == "string" else JsonReader()

    def _plain_length(self) -> int:
        """How much of the held text cannot be a marker, or the whitespace before one."""
        held = self._held
        if not self._prose:
            return len(held)
        for start in re.finditer("|".join(re.escape(marker[0]) for marker in self._markers) or "(?!)", held):
            if any(marker.startswith(held[start.start() :][: len(marker)]) for marker in self._markers):
                return len(held[: start.start()].rstrip(SPACES))
        return len(held.rstrip(SPACES))

    def _read_body(self, call: _CallSoFar) -> bool:
        length, arguments = call.reader.read(self._held)
        call.written.append(self._take(length))
        self._send(call, arguments)
        return bool(length or arguments) or call.reader.done

    def _read_tail(self, call: _CallSoFar) -> bool:
        end = max(_match(self._held, tail) for tail in call.form.tails)
        if end == _NO:
            self._give_back(call)
        elif end >= 0:
            call.written.append(self._take(end))
            self._close(call)
        return end != _NOT_YET

    def _send(self, call: _CallSoFar, arguments: str) -> None:
        if not (arguments := call.unescaper.add(arguments)):
            return
        call.arguments.append(arguments)
        last = self._out[-1] if self._out else None
        if isinstance(last, ToolCall) and last.call == call.number and last.id is None:
            self._out[-1] = replace(last, arguments=last.arguments + arguments)
        else:
            self._out.append(ToolCall(index=0, call=call.number, arguments=arguments))

    def _close(self, call: _CallSoFar) -> None:
        arguments = "".join(call.arguments)
        if not self._schemas.accepts(call.form.tool, arguments):
            self._give_back(call)
            return
        self.calls.append(Call(call.id, call.form.tool, arguments))
        self._open = None
        self._after_text = False
        self._listing = self._style.listing is not None

    def _give_back(self, call: _CallSoFar) -> None:
        self._show("".join(call.written))
        self._open = None
        self._listing = False
        self.failed = True

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        return taken

    def _release(self, length: int) -> None:
        taken = self._take(length)
        self._after_text |= bool(taken)
        if text := self._answer.add(taken, is_last=self._finishing):
            self._show(text)

    def _show(self, text: str) -> None:
        self.text += text
        self._after_text = True
        if self._out and isinstance(last := self._out[-1], Text):
            self._out[-1] = replace(last, text=last.text + text)
        else:
            self._out.append(Text(index=0, text=text))


def _skip_blank(text: str, place: int) -> int:
    blank = _BLANK.match(text, place)
    return blank.end() if blank else place


def _match(text: str, pieces: Pieces) -> int:
    """The place after `pieces`, or `_NO`, or `_NOT_YET` if more text could complete them."""
    place = 0
    for piece in pieces:
        place = _skip_blank(text, place)
        if piece == ANY_ID:
            written = text[place : place + ID_LENGTH]
            piece = (written if written.isalnum() else "").ljust(ID_LENGTH, "0")
        if not text.startswith(piece, place):
            return _NOT_YET if piece.startswith(text[place : place + len(piece)]) else _NO
        place += len(piece)
    return place
