"""The odds of a JSON value's fields, against toy models whose every tokenization is enumerated."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endpoint.answer import answer
from endpoint.events import Started, collect
from endpoint.json_text import scalars_of
from endpoint.request import Request
from endpoint.request.constraint import parse_constraint
from tests.toy import END, Toy

# Several of these straddle the start or the end of a value.
PIECES = [
    *'{}[]":,kab12',
    "ab",
    '":',
    '":"',
    ':"a',
    '"}',
    'b"',
    "true",
    "false",
    "null",
    "tr",
    "ue",
    "12",
    "2}",
]


def one_field(schema):
    return {"type": "object", "properties": {"k": schema}, "required": ["k"], "additionalProperties": False}


def samples(toy, schema, alignment="mask", n=12, **options):
    grammar = {"type": "json", "value": schema}
    task = toy.task(grammar, alignment, n, json=True, **{"max_new_tokens": 60} | options)
    request = Request("", constraint=parse_constraint(grammar), probabilities=True)
    events = [Started(prompt_tokens=1, seed=0)]
    toy.drive(answer(request, task, None, events.append))
    return collect(events)[0].samples


def before_the_value(toy, sample, head):
    """The sample's tokens that end before the last character of `head`, and their text."""
    path, text = (), ""
    for token in sample.tokens:
        if len(text + toy.pieces[token.token.id]) >= len(head):
            break
        path, text = (*path, token.token.id), text + toy.pieces[token.token.id]
    return path, text


def enumerated(toy, sample, head, values, tail, normalise=False):
    """Each value's odds. With `normalise`, a step inside a value is drawn among the valid tokens alone."""
    texts = {head + json.dumps(value) + tail + "$": json.dumps(value) for value in values}
    found = Counter()

    def visit(path, text, probability):
        for whole, spelling in texts.items():
            ends_at = len(head + spelling) + spelling[-1].isdigit()
            if whole.startswith(text) and len(text) >= ends_at:
                found[spelling] += probability
                return
        pieces = {token: "$" if token == END else piece for token, piece in enumerate(toy.pieces)}
        valid = [token for token in pieces if any(whole.startswith(text + pieces[token]) for whole in texts)]
        odds = toy.odds(path)
        scale = odds[valid].sum() if normalise and len(text) > len(head) else 1
        for token in valid:
            visit((*path, token), text + pieces[token], probability * odds[token] / scale)

    visit(*before_the_value(toy, sample, head), 1.0)
    return {spelling: probability / found.total() for spelling, probability in found.items()}


@pytest.mark.parametrize("spread", [0.5, 2])
@pytest.mark.parametrize(("wrap", "head", "tail"), [(one_field, '{"k":', "}"), (dict, "", "")])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"enum": ["a", "ab", "aba", "b"]}, ["a", "ab", "aba", "b"]),
        ({"type": "boolean"}, [True, False]),
        ({"enum": [1, 12, 2]}, [1, 12, 2]),
        ({"enum": [1, "a", None, True]}, [1, "a", None, True]),
        ({"anyOf": [{"const": "ab"}, {"type": "null"}]}, ["ab", None]),
        ({"const": "ab"}, ["ab"]),
    ],
)
def test_a_listed_value_has_the_enumerated_distribution(spread, wrap, head, tail, schema, values):
    toy = Toy(PIECES, spread)
    for sample in samples(toy, wrap(schema)):
        [(pointer, field)] = sample.finished.fields.items()
        truth = enumerated(toy, sample, head, values, tail)
        assert pointer == ("/k" if head else "")
        assert sample.finished.generated_text == head + json.dumps(field.value) + tail
        assert field.probability == pytest.approx(truth[json.dumps(field.value)], abs=0.005)
        by_name = {spelling.strip('"'): probability for spelling, probability in truth.items()}
        assert field.probabilities == pytest.approx(by_name, abs=0.005)


@pytest.mark.parametrize("spread", [0.5, 2])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string", "pattern": "^[ab]{1,2}$"}, ["a", "b", "aa", "ab", "ba", "bb"]),
        ({"type": "integer", "minimum": 1, "maximum": 22}, [1, 2, 11, 12, 21, 22]),
    ],
)
def test_a_free_value_has_the_enumerated_probability(spread, schema, values):
    toy = Toy(PIECES, spread)
    for sample in samples(toy, one_field(schema)):
        field = sample.finished.fields["/k"]
        truth = enumerated(toy, sample, '{"k":', values, "}", normalise=True)
        assert field.probability == pytest.approx(truth[json.dumps(field.value)], abs=0.005)
        assert field.probabilities is None


def test_each_field_has_the_values_of_its_own_place():
    cases = [
        {"prefixItems": [{"const": "a"}, {"enum": [1, 2]}, {"type": "string", "pattern": "^[ab1]$"}]},
        {"prefixItems": [{"const": "b"}, {"enum": [12, None]}, {"type": "boolean"}]},
    ]
    schema = {"type": "array", "minItems": 3, "maxItems": 3, "anyOf": cases}
    seen = set()
    for sample in samples(Toy([*PIECES, *"truflsen"], 0.2), schema, n=20):
        fields = sample.finished.fields
        assert [field.value for field in fields.values()] == json.loads(sample.finished.generated_text)
        seen.add(
            (fields["/0"].value, *("".join(sorted(each.probabilities or "-")) for each in fields.values()))
        )
    assert seen == {("a", "ab", "12", "-"), ("b", "ab", "12null", "falsetrue")}


def test_a_sample_that_is_cut_off_has_no_fields():
    [sample] = samples(Toy(PIECES), one_field({"const": "ab"}), n=1, max_new_tokens=2)
    assert (sample.finished.valid, sample.finished.fields) == (False, None)


def leaves(value, pointer=""):
    if not isinstance(value, dict | list):
        yield pointer, value
        return
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(part, pointer + "/" + str(key).replace("~", "~0").replace("/", "~1"))


TEXTS = st.text('a"\\/~,:{]é\n\u00a0', max_size=3)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS


@given(
    st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8),
    st.sampled_from([None, 1]),
    st.booleans(),
)
def test_every_scalar_is_found_at_its_pointer(value, indent, ensure_ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii).encode()
    found = [(each.pointer, json.loads(text[each.start : each.end])) for each in scalars_of(text)]
    assert found == list(leaves(value))
