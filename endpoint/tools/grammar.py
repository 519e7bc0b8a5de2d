"""The grammar of a reply that may, must or must not call tools."""

from collections.abc import Mapping, Sequence

from endpoint.grammar.lark import literal
from endpoint.tools.arguments import Schemas
from endpoint.tools.forms import Form

# Whitespace is bounded, or a weak model would write nothing else.
_TERMINALS = r"""
ANY: /(?s:.*)/
SOME: /(?s:.+)/
BLANK: /[ \t\r\n]*/
INDENT: /[ \t\r\n]{0,8}/
GAP: /[ \n]{1,2}/
string: %json {"type": "string"}
"""


def text_grammar(forms: Sequence[Form]) -> str:
    """Any text that opens no call."""
    return "\n".join(["start: PROSE?", *_prose(forms), _TERMINALS])


def call_grammar(
    forms: Sequence[Form],
    schemas: Schemas,
    tokens: Mapping[str, int],
    *,
    parallel: bool,
    prose: bool,
) -> str:
    """Calls; or `prose`, which calls may follow; or the answer. `tokens` has the markers that are special."""
    numbers = {name: number for number, name in enumerate(schemas.arguments)}
    rules = [_nested(f"arguments_{numbers[name]}", schema.lark) for name, schema in schemas.arguments.items()]

    def spelled(text: str) -> str:
        return f"({literal(text)} | <[{tokens[text]}]>)" if text in tokens else literal(text)

    def rest_of(form: Form) -> str:
        body = {"object": f"arguments_{numbers[form.tool]}", "string": "string", "code": "CODE"}[form.body]
        return " GAP? ".join([*map(spelled, form.head), body, *map(spelled, form.tail)])

    by_opener: dict[tuple[str, ...], list[Form]] = {}
    for form in forms:
        by_opener.setdefault(form.opener, []).append(form)
    calls, after_prose = [], []
    for number, (opener, group) in enumerate(by_opener.items()):
        rest = f"rest_{number}"
        rules.append(f"{rest}: GAP? ({' | '.join(map(rest_of, group))})")
        if not group[0].marked:
            rules.append(f"OPEN_{number}: {_joined(opener, 'INDENT')}")
            calls.append(f"OPEN_{number} {rest}")
            continue
        calls.append(f"{spelled(opener[0])} {rest}")
        # The lexer never backs up, so text and the marker that ends it have to be one lexeme.
        rules.append(f"LEAD_{number}: (SOME {literal(opener[0])}) & ~(OPENED SOME)")
        after_prose.append(f"LEAD_{number} {rest}")
        if opener[0] in tokens:
            after_prose.append(f"PROSE <[{tokens[opener[0]]}]> {rest}")
    rules.append(f"call: {' | '.join(calls)}")
    # Code is whatever follows the tag and is not one of the other forms.
    taken = sorted({"{", *(form.head[0] for form in forms if form.body == "string")})
    rules.append(rf"CODE: (/[^ \t\r\n]/ ANY) & ~(({' | '.join(map(literal, taken))}) ANY)")

    more = " (GAP? call)* GAP?" if parallel else ""
    replies = [f"call{more}"]
    if prose:
        replies += ["PROSE?", f"({' | '.join(after_prose)}){more}"]
    if schemas.answer:
        replies.append("answer")
        rules.append(_nested("answer", schemas.answer.lark))
    return "\n".join([f"start: {' | '.join(replies)}", *rules, *_prose(forms), _TERMINALS])


def _nested(name: str, grammar: str) -> str:
    return f"{name}: %lark {{\n{grammar}\n}}"


def _joined(strings: Sequence[str], space: str) -> str:
    return " ".join(f"{space} {literal(text)}" for text in strings)


def _prose(forms: Sequence[Form]) -> list[str]:
    openers = (
        f"ANY {literal(form.opener[0])}" if form.marked else _joined(form.opener, "BLANK") for form in forms
    )
    return [f"OPENED: {' | '.join(dict.fromkeys(openers))}", "PROSE: SOME & ~(OPENED ANY)"]
