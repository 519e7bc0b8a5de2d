"""Finding the calls in a reply as it is written."""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from endpoint.events import Call
from endpoint.tools.forms import Form

_SPACES = " \t\r\n"
_BLANK = re.compile(f"[{_SPACES}]*")
_NO, _NOT_YET = -2, -1


@dataclass(frozen=True)
class Delta:
    """A piece of call number `call`. Only the first has `id` and `name`."""

    call: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass
class _OpenCall:
    form: Form
    number: int
    id: str
    # As the model wrote it, to be given back as text if the call comes to nothing.
    written: list[str]
    arguments: list[str] = field(default_factory=list)
    in_tail: bool = False
    started: bool = False
    depth: int = 0
    in_string: bool = False
    escaping: bool = False

    def value_end(self, text: str) -> int | None:
        """Reads on through the JSON value, and gives the place after it."""
        for place, character in enumerate(text):
            if self.escaping:
                self.escaping = False
            elif self.in_string:
                self.escaping, self.in_string = character == "\\", character != '"'
            else:
                self.in_string = character == '"'
                self.depth += (character in "{[") - (character in "}]")
            if self.depth <= 0 and not self.in_string:
                return place + 1
        return None


class CallParser:
    """Splits one sample into text and calls. A call that is cut off or wrong comes back as text.

    Only whitespace next to a good call is dropped. With `prose` false, no call opens after text.
    """

    def __init__(
        self, forms: Sequence[Form], accepts: Callable[[str, str], bool], prose: bool = True
    ) -> None:
        self.calls: list[Call] = []
        # Whether some call was opened and came to nothing.
        self.failed = False
        self._forms, self._accepts, self._prose = forms, accepts, prose
        self._markers = {form.opener[0] for form in forms if form.marked}
        self._held = ""
        self._after_text = False
        self._open: _OpenCall | None = None
        self._opened = 0
        self._finishing = False
        self._out: list[str | Delta] = []

    def feed(self, text: str) -> list[str | Delta]:
        self._held += text
        while self._held and self._advance():
            pass
        out, self._out = self._out, []
        return out

    def finish(self, ended_by_model: bool) -> list[str | Delta]:
        """Code has no closing marker, so it is whole only if the model itself ended the reply."""
        self._finishing = True
        before = self.feed("")
        if self._open and self._open.form.body == "code" and ended_by_model:
            self._send(self._open, '"}')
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
        return self._read_tail(self._open) if self._open.in_tail else self._read_body(self._open)

    def _candidates(self) -> list[Form]:
        if not self._after_text:
            return list(self._forms)
        return [form for form in self._forms if form.marked] if self._prose else []

    def _seek(self) -> bool:
        held = self._held
        if not held.strip(_SPACES):
            return False
        if self._after_text and (plain := self._plain_length()):
            self._release(plain)
            return True
        forms = self._candidates()
        ends = [(form, _match(held, form.opener + form.head)) for form in forms]
        found = [(form, end) for form, end in ends if end >= 0 and form.body != "code"]
        if not found and not self._finishing and any(end == _NOT_YET for _, end in ends):
            return False
        for form, end in found or [(form, end) for form, end in ends if end >= 0]:
            self._open = _OpenCall(form, self._opened, f"call_{secrets.token_hex(12)}", [self._take(end)])
            self._opened += 1
            self._out.append(Delta(self._open.number, id=self._open.id, name=form.tool))
            return True
        self.failed |= any(_match(held, form.opener) >= 0 for form in forms)
        self._release(_skip_blank(held, 0) + 1)
        return True

    def _plain_length(self) -> int:
        """How much of the held text cannot be a marker, or the whitespace before one."""
        held = self._held
        if not self._prose:
            return len(held)
        for start in re.finditer("|".join(re.escape(marker[0]) for marker in self._markers) or "(?!)", held):
            if any(marker.startswith(held[start.start() :][: len(marker)]) for marker in self._markers):
                return len(held[: start.start()].rstrip(_SPACES))
        return len(held.rstrip(_SPACES))

    def _read_body(self, call: _OpenCall) -> bool:
        kind = call.form.body
        if not call.started:
            call.written.append(self._take(_skip_blank(self._held, 0)))
            if not self._held:
                return False
            if not self._held.startswith({"object": "{", "string": '"', "code": ""}[kind]):
                self._give_back(call)
                return True
            call.started = True
            key = "{" + json.dumps(call.form.argument) + ": "
            self._send(call, {"object": "", "string": key, "code": key + '"'}[kind])
        end = None if kind == "code" else call.value_end(self._held)
        text = self._take(end or len(self._held))
        call.written.append(text)
        self._send(call, json.dumps(text, ensure_ascii=False)[1:-1] if kind == "code" else text)
        call.in_tail = end is not None
        return True

    def _read_tail(self, call: _OpenCall) -> bool:
        end = _match(self._held, call.form.tail)
        if end == _NO:
            self._give_back(call)
        elif end >= 0:
            call.written.append(self._take(end))
            self._send(call, "}" if call.form.body == "string" else "")
            self._close(call)
        return end != _NOT_YET

    def _send(self, call: _OpenCall, arguments: str) -> None:
        if arguments:
            call.arguments.append(arguments)
            self._out.append(Delta(call.number, arguments))

    def _close(self, call: _OpenCall) -> None:
        arguments = "".join(call.arguments)
        if not self._accepts(call.form.tool, arguments):
            self._give_back(call)
            return
        self.calls.append(Call(call.id, call.form.tool, arguments))
        self._open, self._after_text = None, False

    def _give_back(self, call: _OpenCall) -> None:
        self._out.append("".join(call.written))
        self._open, self._after_text, self.failed = None, True, True

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _release(self, length: int) -> None:
        if text := self._take(length):
            self._out.append(text)
            self._after_text = True


def _skip_blank(text: str, place: int) -> int:
    blank = _BLANK.match(text, place)
    return blank.end() if blank else place


def _match(text: str, strings: Sequence[str]) -> int:
    """The place after `strings`, or `_NO`, or `_NOT_YET` if more text could complete them."""
    place = 0
    for string in strings:
        place = _skip_blank(text, place)
        if not text.startswith(string, place):
            return _NOT_YET if string.startswith(text[place : place + len(string)]) else _NO
        place += len(string)
    return place
