"""The grammar of a reply that may, must or must not call tools."""

from collections.abc import Mapping, Sequence

from endpoint.grammar.lark import literal
from endpoint.tools.arguments import Schemas
from endpoint.tools.call_forms import ANY_ID, ID_LENGTH, Form, Pieces, pieces_of
from endpoint.tools.families import CallFormat

# Whitespace is bounded, or a weak model would write nothing else.
_TERMINALS = rf"""
ANY: /(?s:.*)/
SOME: /(?s:.+)/
BLANK: /[ \t\r\n]*/
INDENT: /[ \t\r\n]{{0,8}}/
GAP: /[ \n]{{1,2}}/
ID: /[0-9A-Za-z]{{{ID_LENGTH}}}/
string: %json {{"type": "string"}}
"""


def text_grammar(forms: Sequence[Form]) -> str:
    """Any text that opens no call."""
    return "\n".join(["start: PROSE?", *_prose(forms), _TERMINALS])


class CallGrammar:
    """`tokens` has the markers that are special tokens. Each may also be spelled with ordinary ones."""

    def __init__(
        self, style: CallFormat, forms: Sequence[Form], schemas: Schemas, tokens: Mapping[str, int]
    ) -> None:
        self._style = style
        self._forms = forms
        self._schemas = schemas
        self._tokens = tokens
        self._numbers = {name: number for number, name in enumerate(schemas.arguments)}
        self._rules: list[str] = []

    def lark(self, *, parallel: bool, prose: bool) -> str:
        """Calls; or `prose`, which calls may follow; or the answer that the request's schema describes."""
        for name, schema in self._schemas.arguments.items():
            self._rules.append(_nested(f"arguments_{self._numbers[name]}", schema.lark))
        after_prose = self._write_calls(parallel)
        more = " (GAP? call)* GAP?" if parallel and not self._style.listing else ""
        # If this marker is one of the model's end tokens, it is not among ours and needs no naming.
        if self._style.end in self._tokens:
            more += f" <[{self._tokens[self._style.end]}]>?"
        replies = [f"call{more}"]
        header = ""
        if self._style.headers:
            answer_header, remark_header, remark_end = map(pieces_of, self._style.headers)
            header = self._in_a_row(answer_header)
            remark = f"({self._prose_up_to(remark_end[0])} | {self._spelled(remark_end[0])})"
            after_prose = [f"{self._in_a_row(remark_header)} {remark} {self._in_a_row(remark_end[1:])} call"]
        if prose:
            replies += [f"{header} PROSE?", f"({' | '.join(after_prose)}){more}"]
        if self._schemas.answer:
            replies.append(f"{header} answer")
            self._rules.append(_nested("answer", self._schemas.answer.lark))
        ends_of_prose = pieces_of(self._style.headers[2])[:1] if self._style.headers else ()
        prose_rules = _prose(self._forms, ends_of_prose)
        return "\n".join([f"start: {' | '.join(replies)}", *self._rules, *prose_rules, _TERMINALS])

    def _write_calls(self, parallel: bool) -> list[str]:
        """Writes the rule `call`, and returns the ways in which a call may follow text."""
        by_opener: dict[Pieces, list[Form]] = {}
        for form in self._forms:
            by_opener.setdefault(form.opener, []).append(form)
        calls = []
        after_prose = []
        for number, (opener, group) in enumerate(by_opener.items()):
            self._rules.append(f"one_{number}: {' | '.join(map(self._after_opener, group))}")
            rest = self._listed(f"one_{number}", parallel)
            if group[0].marked:
                self._rules.append(f"rest_{number}: {self._each_after_gap(opener[1:])} GAP? {rest}")
                calls.append(f"{self._spelled(opener[0])} rest_{number}")
                after_prose.append(f"{self._prose_up_to(opener[0])} rest_{number}")
            else:
                self._rules.append(f"OPEN_{number}: {_joined(opener, 'INDENT')}")
                calls.append(f"OPEN_{number} GAP? {rest}")
        self._rules.append(f"call: {' | '.join(calls)}")
        # Code is whatever follows the tag and is not one of the other forms.
        taken = sorted({"{", *(form.head[0] for form in self._forms if form.body == "string")})
        self._rules.append(rf"CODE: (/[^ \t\r\n]/ ANY) & ~(({' | '.join(map(literal, taken))}) ANY)")
        return after_prose

    def _after_opener(self, form: Form) -> str:
        keyword = f'"({form.argument}=" GAP? string GAP? ")"'
        bodies = {"arguments": f"arguments_{self._numbers[form.tool]}", "string": keyword, "code": "CODE"}
        start = " GAP? ".join([*map(self._spelled, form.head), bodies[form.body]])
        if form.tails == ((),):
            return start
        return f"{start} ({' | '.join(map(self._each_after_gap, form.tails))})"

    def _listed(self, call: str, parallel: bool) -> str:
        if self._style.listing is None:
            return call
        between, after = (self._each_after_gap(pieces_of(text)) for text in self._style.listing[1:])
        return f"{call} ({between} GAP? {call})* {after}" if parallel else f"{call} {after}"

    def _prose_up_to(self, marker: str) -> str:
        # The lexer never backs up, so text and the marker that ends it have to be one lexeme.
        name = f"LEAD_{len(self._rules)}"
        self._rules.append(f"{name}: (SOME {literal(marker)}) & ~(OPENED SOME)")
        return f"({name} | PROSE <[{self._tokens[marker]}]>)" if marker in self._tokens else name

    def _in_a_row(self, pieces: Pieces) -> str:
        return " ".join(map(self._spelled, pieces))

    def _each_after_gap(self, pieces: Pieces) -> str:
        return " ".join(f"GAP? {self._spelled(piece)}" for piece in pieces)

    def _spelled(self, piece: str) -> str:
        if piece == ANY_ID:
            return "ID"
        if piece in self._tokens:
            return f"({literal(piece)} | <[{self._tokens[piece]}]>)"
        return literal(piece)


def _nested(name: str, grammar: str) -> str:
    return f"{name}: %lark {{\n{grammar}\n}}"


def _joined(pieces: Pieces, space: str) -> str:
    return " ".join(f"{space} {literal(piece)}" for piece in pieces)


def _prose(forms: Sequence[Form], other_ends: Pieces = ()) -> list[str]:
    openers = [f"ANY {literal(marker)}" for marker in other_ends]
    for form in forms:
        openers.append(f"ANY {literal(form.opener[0])}" if form.marked else _joined(form.opener, "BLANK"))
    return [f"OPENED: {' | '.join(dict.fromkeys(openers))}", "PROSE: SOME & ~(OPENED ANY)"]
