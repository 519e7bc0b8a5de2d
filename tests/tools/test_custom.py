"""A custom tool's grammar holds inside each family's way of writing a string."""

import json
import re

import pytest

from endpoint import RequestError
from endpoint.events import ToolCall
from endpoint.grammar.cache import SizedCache
from endpoint.grammar.limits import byte_tokenizer, new_engine
from endpoint.grammar.token_table import Mark
from endpoint.request.tools import parse_tools
from endpoint.settings import Settings
from endpoint.tools.arguments import Schemas
from endpoint.tools.custom import unwrapping_inputs
from endpoint.tools.families import choose_format
from endpoint.tools.writer_variants import writer_for

SPELLINGS = {
    "hermes": lambda text: json.dumps({"input": text}, ensure_ascii=False),
    "xml": lambda text: f"<parameter=input>\n{text}\n</parameter>",
    "glm": lambda text: f"<arg_key>input</arg_key><arg_value>{text}</arg_value>",
    "gemma4": lambda text: f'{{input:<|"|>{text}<|"|>}}',
    "lfm2": lambda text: f"(input={json.dumps(text, ensure_ascii=False)})",
}
SUMS = """
// Left recursion, an alias, and an alternative on its own line
?start: sum
sum: sum ("+" | "<") atom -> add
   | atom
atom: INT | ESCAPED_STRING | "(" sum ")"
%import common (INT, ESCAPED_STRING)
%import common.WS_INLINE -> SPACE
%ignore SPACE
"""
PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?
hunk: "*** Add: " /(.+)/ LF ("+" /(.*)/ LF)+
%import common.LF
"""
COUNTS = r"""
start: "select"i " " CODE ["!"] ("\u00e9" | /\/x/)~0..2
CODE.2: ("a".."c")~2 /\d/{1,2}
"""
CASES = [
    (SUMS, ["1", '(1 + (23<"a\\"b")) +4'], ["", "(1", "1 2", "1+", "a"]),
    (
        PATCH,
        ['*** Begin\n*** Add: a"b\n+x\\y\n+\n*** End'],
        ["*** Begin\n*** End", "*** Begin\n*** Add: a\nx\n*** End"],
    ),
    (COUNTS, ["SeLect ab1", "select cc12!é/x"], ["select a1", "select ad1", "select ab123", "select ab1ééé"]),
]


def custom(definition):
    form = {"type": "grammar", "syntax": "lark", "definition": definition}
    return parse_tools([{"type": "custom", "name": "run", "format": form}])


def compiled(definition, family="hermes"):
    writer = writer_for(choose_format(family, "", False).notation, {})
    return Schemas(custom(definition), None, False, writer, Settings(), SizedCache(1)).arguments["run"]


@pytest.mark.parametrize("family", SPELLINGS)
@pytest.mark.parametrize(("definition", "good", "bad"), CASES, ids=["sums", "patch", "counts"])
def test_the_input_is_the_grammars_language(family, definition, good, bad):
    lark = compiled(definition, family).lark
    # The tokenizer of bytes has none of the matcher's marks, which are optional.
    start = new_engine(re.sub("|".join(Mark), "<[256]>", lark), byte_tokenizer())

    def takes(text):
        engine, data = start.deep_copy(), list(SPELLINGS[family](text).encode())
        return engine.try_consume_tokens(data) == len(data) and engine.is_accepting()

    assert [text for text in good + bad if takes(text)] == good


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ('a: "a"', "no rule named start"),
        ('start: "a"\nstart: "b"', "line 2: 'start' is defined twice"),
        ('start: ("a"', "expected \\)"),
        ('start: "a" start', "matches no text"),
        ("start: /(?=a)b/", "lookahead"),
        ('start: "a"~3..1', "below its first"),
        ("start: <[1]>", "expected a rule"),
        ("start: " + "(" * 60, "nest"),
    ],
)
def test_a_faulty_grammar_names_its_fault(definition, cause):
    with pytest.raises(RequestError, match=cause):
        compiled(definition)


def test_the_input_streams_whole_characters_however_it_is_cut():
    text = 'a"\\u\n😀é:"}'
    events = []
    emit = unwrapping_inputs(custom(SUMS), events.append)
    emit(ToolCall(index=0, call=0, id="1", name="run"))
    for character in json.dumps({"input": text}):
        emit(ToolCall(index=0, call=0, arguments=character))
    assert [event.arguments for event in events if event.arguments] == list(text)
