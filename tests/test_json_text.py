"""The JSON scanner agrees with Python's parser, wherever the text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpoint.json_text import Lexeme, advance, scalars_of, scan

TEXTS = st.text('a"\\\n/~,]}é🦜', max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


def leaves(value, pointer=""):
    if not isinstance(value, dict | list):
        return [(pointer, value)]
    members = value.items() if isinstance(value, dict) else enumerate(value)
    named = ((str(key).replace("~", "~0").replace("/", "~1"), member) for key, member in members)
    return [leaf for name, member in named for leaf in leaves(member, f"{pointer}/{name}")]


@given(VALUES, st.booleans(), st.sampled_from([None, 1]))
def test_every_scalar_is_found_under_its_pointer(value, escaped, indent):
    text = json.dumps(value, ensure_ascii=escaped, indent=indent).encode()
    found = [(each.pointer, json.loads(text[each.start : each.end])) for each in scalars_of(text)]
    assert found == leaves(value)


@given(VALUES, TEXTS, st.booleans())
def test_the_cursor_carries_over_any_cut(before, string, escaped):
    text = json.dumps([before, {"k": string}], ensure_ascii=escaped).encode().removesuffix(b'"}]')
    for cut in range(len(text)):
        cursor = advance(text[cut:], advance(text[:cut]))
        assert (cursor.in_string, cursor.pointer, cursor.text) == (True, "/1/k", string.encode())


@pytest.mark.parametrize(
    ("text", "last"), [(b'{"a": "b', [("/a", 6, 8)]), (b'{"a', []), (b"[1, 2", [("/1", 4, 5)])]
)
def test_a_value_that_is_cut_off_counts_and_a_key_does_not(text, last):
    assert list(scalars_of(text))[-1:] == last


@pytest.mark.parametrize(("good", "bad"), [("[1", "}"), ('"a', "\n"), ("{}", ","), ('["\\', "é"), ("[", "(")])
def test_scanning_stops_at_a_byte_that_cannot_stand_there(good, bad):
    *_, last = scan(f"{good}{bad}1".encode())
    assert (last.lexeme, last.end) == (Lexeme.ERROR, len(good))
