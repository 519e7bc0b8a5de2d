"""The call parser on any text, cut into any pieces."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endpoint.events import Text, ToolCall
from endpoint.request.tools import Tool
from endpoint.tools.call_forms import forms_of
from endpoint.tools.families import FORMATS
from endpoint.tools.parser import CallParser
from endpoint.tools.transcript import written_calls

STYLES = {style.name: style for style in FORMATS}
TOOLS = [Tool(name, "", None) for name in ("f", "fg", "brave_search", "code_interpreter")]
FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<tool_", "<|python_tag|>", "<function=", "f>", "</function>", "<"),
    *(
        '{"name": "f", "arguments": ',
        '{"name": "fg", "parameters": ',
        '{"name": "nope"',
        "brave_search.call(query=",
    ),
    *('<tool_call>{"name": "f", "arguments": {"a": "}"}}</tool_call>', "<function=f>{}</function>"),
    *('{"a": [1, {}]}', '"q"', *'{}[]"\\):, \né', "text"),
]
json_values = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


class AnyObject:
    """Schemas under which arguments named `text` are strings, and any others may be anything."""

    def accepts(self, name, text):
        try:
            return isinstance(json.loads(text), dict)
        except ValueError:
            return False

    def types_of(self, name):
        return self

    def only_text(self, name):
        return name == "text"

    def allows(self, name, value):
        return True


def parse(style, text, step, ended=True):
    parser = CallParser(STYLES[style], forms_of(TOOLS, STYLES[style]), AnyObject())
    pieces = [
        piece for start in range(0, len(text), step) for piece in parser.feed(text[start : start + step])
    ]
    pieces += parser.finish(ended)
    deltas = [piece for piece in pieces if isinstance(piece, ToolCall)]
    for call in parser.calls:
        (number,) = [delta.call for delta in deltas if delta.id == call.id]
        assert "".join(delta.arguments for delta in deltas if delta.call == number) == call.arguments
    assert parser.failed or len(parser.calls) == len({delta.call for delta in deltas})
    shown = "".join(piece.text for piece in pieces if isinstance(piece, Text))
    return shown, [(call.name, json.loads(call.arguments)) for call in parser.calls], parser.failed


@pytest.mark.parametrize("style", ["hermes", "llama3"])
@settings(max_examples=600)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join), st.integers(2, 9), st.booleans())
def test_the_result_does_not_depend_on_the_pieces_and_nothing_is_lost(style, text, step, ended):
    shown, calls, _ = whole = parse(style, text, len(text) + 1, ended)
    assert parse(style, text, 1, ended) == parse(style, text, step, ended) == whole
    remaining = iter(text)
    assert all(character in remaining for character in shown)
    assert calls or shown == text


@pytest.mark.parametrize(
    ("style", "form"),
    [
        ("hermes", '<tool_call>\n{"name": "fg", "arguments": %s}\n</tool_call>'),
        ("llama3", '{"name": "fg", "parameters": %s}'),
        ("llama3", "<function=fg>%s</function>"),
    ],
)
@given(
    st.dictionaries(st.text(), json_values, max_size=3), st.integers(1, 9), st.floats(0, 1, exclude_max=True)
)
def test_any_arguments_survive_and_no_prefix_is_a_call(style, form, arguments, step, share):
    text = form % json.dumps(arguments, ensure_ascii=step > 4)
    assert parse(style, text, step) == ("", [("fg", arguments)], False)
    prefix = text[: int(share * len(text))]
    assert parse(style, prefix, step)[:2] == (prefix, [])


@pytest.mark.parametrize(
    "inside", ['{"name": "nope", "arguments": {}}', '{"name": "f", "arguments": {oops}}', "hi"]
)
def test_a_wrong_call_is_text_and_a_failure(inside):
    text = f"<tool_call>{inside}</tool_call>"
    assert parse("hermes", text, 3) == (text, [], True)


plain_text = st.text(st.sampled_from("ab \n\"'\\{}[](),:=<|é"), max_size=8)
plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | plain_text.map("x".__add__),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["k", "k2"]), inner),
    max_leaves=6,
)


def written(style, *functions):
    return "".join(getattr(part, "text", part) for part in written_calls(STYLES[style], functions))


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=30)
@given(plain_text, plain_values, st.integers(1, 9))
def test_every_format_reads_back_what_it_writes(style, text, value, step):
    arguments = {"text": text, "value": value}
    reply = written(style, {"name": "fg", "arguments": arguments}, {"name": "f", "arguments": {}})
    assert parse(style, reply, step) == ("", [("fg", arguments), ("f", {})], False)


@pytest.mark.parametrize("style", ["xml", "glm", "gemma4", "lfm2", "mistral", "harmony"])
def test_a_call_that_is_cut_off_anywhere_is_given_back_whole(style):
    reply = written(style, {"name": "fg", "arguments": {"text": "a", "value": [1, {"k": "b"}]}})
    # A call in a list is whole before the list is.
    whole = reply.removesuffix("]<|tool_call_end|>")
    for length in range(len(whole)):
        assert parse(style, whole[:length], 2)[:2] == (whole[:length], [])
