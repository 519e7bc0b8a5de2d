"""Each family's own way of calling tools passes the masks and is read back."""

import re
from typing import get_args

import pytest

from endpoint.errors import RequestError
from endpoint.settings import ToolFormat
from endpoint.tools.families import FORMATS
from endpoint.tools.transcript import written_calls
from tests.families import ALL, FAMILIES, FIRST, ONE_PER_TOOL_FORMAT, cases, model_of
from tests.scripted import SAMPLED, calls_of, tool

TEXT = {"type": "string"}
NUMBER = {"type": "integer"}
TIDE = tool(
    "tide",
    ["port", "days"],
    port=TEXT,
    hours={"type": "array", "items": NUMBER},
    exact={"type": "boolean"},
    days=NUMBER,
)
TOOLS = [TIDE, tool("tide_table")]
THOUGHT = "Should I call <tool_call>tide? Sjø, yes."


def script(name, answer):
    family = FAMILIES[name]
    return family.thought % THOUGHT + answer if family.thought else answer


def thinking(name):
    return {"enable_thinking": True} if FAMILIES[name].thought else {}


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("markers", ["special", "added"])
def test_calls_in_the_model_s_own_style(name, markers):
    family, model = FAMILIES[name], model_of(name, markers)
    assert model.preparer.info()["tool_format"] == family.tool_format
    calls = family.calls
    if markers == "added":
        calls = re.sub(r"(<\|call\|>|<\S?\w+_response>)$", "", calls)
    choice = "auto" if markers == "special" else "required"
    (sample,) = model.reply(script(name, calls), tools=TOOLS, choice=choice, **thinking(name)).samples
    finished = sample.finished
    assert b"".join(event.token.piece for event in sample.tokens[:-1]).decode() == script(name, calls)
    assert (finished.generated_text, calls_of(finished), finished.valid) == ("", family.made, True)
    if markers == "added":
        assert finished.reasoning_content == (THOUGHT if family.thought else None)


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
def test_text_alone_and_text_before_a_call(name):
    family, model = FAMILIES[name], model_of(name)
    alone = model.one(script(name, f"{family.header}1 < 2 [x]."), tools=TOOLS, **thinking(name))
    assert (alone.generated_text, alone.tool_calls, alone.valid) == ("1 < 2 [x].", (), None)
    remark = {
        "harmony": "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant",
        "llama3": "Wait.<|python_tag|>",
    }.get(family.tool_format, "Wait.\n")
    both = model.one(script(name, remark + family.calls), tools=TOOLS, **thinking(name))
    assert (both.generated_text, calls_of(both)) == ("Wait.", family.made)


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
def test_a_json_answer_beside_tools(name):
    family, model = FAMILIES[name], model_of(name)
    grammar = {"type": "json", "value": TIDE["parameters"]}
    answer = '{"port": "a", "days": 1}'
    finished = model.one(script(name, family.header + answer), tools=TOOLS, grammar=grammar, **thinking(name))
    assert (finished.generated_text, finished.tool_calls, finished.valid) == (answer, (), True)
    options = {"tools": TOOLS, "grammar": grammar, "max_new_tokens": 30, "enable_thinking": False}
    closed_thought = model.tokenizer.decode(list(model.prepare(**options).task.start))
    cut = model.one(closed_thought + family.header + answer.replace('"a"', f'"{"a " * 50}"'), **options)
    assert (cut.generated_text[:12], cut.valid) == ('{"port": "a ', True)


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
def test_the_masks_hold_a_call_to_its_schema(name):
    calls, model = FAMILIES[name].calls, model_of(name)
    assert model.allows(calls, tools=TOOLS)
    for right, wrong in [("days", "dais"), ("18", "1.5"), ("exact", "port"), ("tide", "tame")]:
        assert not model.allows(calls.replace(right, wrong, 1), tools=TOOLS, choice="required")
    more_required = [tool("tide", ["moon"], moon=TEXT, **TIDE["parameters"]["properties"]), TOOLS[1]]
    assert not model.allows(calls, tools=more_required)
    assert model.allows(calls, tools=TOOLS, parallel=False) == (FAMILIES[name].made == [FIRST])


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
def test_unique_items_hold_in_arguments(name):
    hours = {"type": "array", "items": NUMBER, "uniqueItems": True}
    tools = [tool("tide", **TIDE["parameters"]["properties"] | {"hours": hours}), TOOLS[1]]
    calls, model = FAMILIES[name].calls, model_of(name)
    assert model.allows(calls, tools=tools)
    assert not model.allows(calls.replace("18", "6"), tools=tools)


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
def test_a_forced_call_is_closed_in_time(name):
    family, model = FAMILIES[name], model_of(name)
    endless = family.calls.replace("Ber", "Ber" + " na" * 200)
    finished = model.one(endless, tools=TOOLS, choice="tide", max_new_tokens=130, enable_thinking=False)
    ((called, arguments),) = calls_of(finished)
    assert (called, arguments.keys(), finished.valid) == ("tide", {"days", "port"}, True)
    assert ("Ber" + " na" * 200).startswith(arguments["port"])
    assert len(arguments["port"]) > 10
    assert finished.generated_tokens <= 130


@pytest.mark.parametrize("name", cases(["qwen2_5", "lfm2", "mistral"]))
def test_closing_never_calls_a_tool_that_the_model_did_not_name(name):
    """The other tool's call is shorter, and would fit where the model's does not."""
    tools = [TIDE, tool("t")]
    made = set()
    for budget in range(4, 60, 4):
        finished = model_of(name).one(
            FAMILIES[name].calls, tools=tools, choice="required", max_new_tokens=budget
        )
        made.add(tuple(call.name for call in finished.tool_calls))
    assert made == {(), ("tide",)}


@pytest.mark.parametrize("name", cases(["qwen2_5", "qwen3_5_nothink", "glm4moe", "lfm2", "gemma4"]))
def test_closing_makes_up_nothing_that_is_not_required(name):
    """Wherever the call is cut, also right after the bracket or tag that a key follows."""
    options = {"type": "object", "properties": {"force": {"type": "boolean"}}, "additionalProperties": False}
    tools = [tool("f", ["port", "options", "z"], all=NUMBER, port=TEXT, options=options, z=TEXT)]
    script = as_written(name, {"options": {}, "port": "Bergen and Oslo", "z": "na " * 50})
    asked = {"tools": tools, "choice": "f", "enable_thinking": False}
    model = model_of(name)
    least = len(model.tokenizer.encode(as_written(name, {"options": {}, "port": "", "z": ""})))
    replies = [
        model.one(script, max_new_tokens=budget, **asked) for budget in range(least - 8, least + 16, 2)
    ]
    found = [arguments for finished in replies for _, arguments in calls_of(finished)]
    assert len({arguments["port"] for arguments in found}) > 2
    for arguments in found:
        assert ("all" in arguments, arguments["options"]) == (False, {})
        assert "Bergen and Oslo".startswith(arguments["port"]) and ("na " * 50).startswith(arguments["z"])


@pytest.mark.parametrize("name", ONE_PER_TOOL_FORMAT)
def test_whatever_the_masks_allow_is_a_good_call(name):
    """A model with no opinion wanders through every kind of value, and has to be closed in time."""
    everything = tool(
        "f",
        ["short", "mail", "either", "inner"],
        short={"type": "string", "minLength": 2, "maxLength": 4},
        mail={"type": "string", "format": "email"},
        word={"enum": ["a b", "1", 1, None]},
        either={"anyOf": [{"type": "string", "pattern": "^[0-9]x$"}, NUMBER, {"type": "null"}]},
        inner={"properties": {"k": {"const": "v"}}, "required": ["k"], "additionalProperties": False},
    )
    everything["parameters"]["properties"]["inner"]["type"] = "object"
    options = {"sampling": SAMPLED, "n": 2, "max_new_tokens": 220, "enable_thinking": False}
    for sample in model_of(name, "added").reply("", tools=[everything], choice="f", **options).samples:
        assert (len(sample.finished.tool_calls), sample.finished.valid) == (1, True)


def xml(**values):
    members = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{members}</function>\n</tool_call>"


@pytest.mark.parametrize("name", cases(["qwen3_5_nothink"]))
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (TEXT, "123", "123"),
        (TEXT, "true", "true"),
        (TEXT, "", ""),
        (TEXT, "\n  indented\n", "\n  indented\n"),
        (TEXT, 'a\\n "b" </param>', 'a\\n "b" </param>'),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "42", "42"),
        ({"anyOf": [{"type": "string", "format": "date"}, NUMBER]}, "12", 12),
        ({"enum": ["1", 2]}, "1", "1"),
        ({}, '{"a": [null]}', {"a": [None]}),
        ({}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, '5" nails', '5" nails'),
        ({"type": "array"}, '["a\\"</parameter>", "b"]', ['a"</parameter>', "b"]),
        ({"type": "number"}, "-1.5", -1.5),
    ],
)
def test_the_schema_decides_what_unquoted_text_is(name, schema, written, value):
    finished = model_of(name).one(xml(x=written), tools=[tool("f", x=schema)])
    assert calls_of(finished) == [("f", {"x": value})]


AWKWARD = ["}", 'if (a) { b("}"); }}', '{"a": 1}', "]}\n</function>", "{"]


def as_written(name, *calls):
    style = next(style for style in FORMATS if style.name == FAMILIES[name].tool_format)
    parts = written_calls(style, [{"name": "f", "arguments": arguments} for arguments in calls])
    return "".join(getattr(part, "text", part) for part in parts)


@pytest.mark.parametrize("name", cases(["qwen3_5_nothink", "glm4moe", "gemma4", "lfm2", "qwen2_5"]))
@pytest.mark.parametrize("schema", [TEXT, {"type": ["string", "null"]}])
def test_brackets_in_a_string_are_text_streamed_or_not(name, schema):
    """`one` also checks that the streamed pieces add up to each call."""
    arguments = {f"x{number}": text for number, text in enumerate(AWKWARD)}
    tools = [tool("f", **dict.fromkeys(arguments, schema))]
    finished = model_of(name).one(as_written(name, arguments), tools=tools, enable_thinking=False)
    assert calls_of(finished) == [("f", arguments)]


@pytest.mark.parametrize(
    "name", cases(["qwen3_5_nothink", "glm4moe", "gemma4", "lfm2", "qwen2_5", "mistral", "mistral_list"])
)
def test_each_call_of_one_tool_keeps_its_own_values(name):
    """A set holds within one call, and a key that one call has is not owed by the next."""
    calls = [{"x": "Oslo", "y": ["a", "b"]}, {"y": ["a"]}, {"x": "Oslo }"}, {"x": "Oslo }"}]
    tools = [tool("f", x=TEXT, y={"type": "array", "items": TEXT, "uniqueItems": True})]
    finished = model_of(name).one(as_written(name, *calls), tools=tools, enable_thinking=False)
    assert calls_of(finished) == [("f", arguments) for arguments in calls]
    assert len({call.id for call in finished.tool_calls}) == len(calls)


@pytest.mark.parametrize("name", cases(["qwen3_5_nothink", "gemma4", "lfm2", "qwen2_5"]))
@pytest.mark.parametrize(("choice", "budget"), [("f", 90), ("auto", 250)])
def test_a_call_ends_though_the_model_repeats_a_digit(name, choice, budget):
    endless = as_written(name, {"x": 10**300})
    options = {"choice": choice, "max_new_tokens": budget, "enable_thinking": False}
    ((_, arguments),) = calls_of(model_of(name).one(endless, tools=[tool("f", x=NUMBER)], **options))
    assert re.fullmatch("10+[0-9]?", str(arguments["x"]))


@pytest.mark.parametrize("name", cases(["qwen3_5_nothink"]))
def test_keywords_about_the_whole_object_hold_in_xml(name):
    schema = {"properties": {"a": NUMBER, "b": NUMBER}, "dependentRequired": {"a": ["b"]}}
    tools = [{"name": "f", "parameters": schema | {"additionalProperties": {"type": "boolean"}}}]
    model = model_of(name)
    assert calls_of(model.one(xml(b=1, new="true", a=2), tools=tools)) == [
        ("f", {"b": 1, "new": True, "a": 2})
    ]
    assert not model.allows(xml(a=1), tools=tools)
    assert not model.allows(xml(new=1), tools=tools)


@pytest.mark.parametrize("name", cases(["gptoss"]))
def test_harmony_may_name_the_recipient_first(name):
    call = " to=functions.tide_table<|channel|>commentary json<|message|>{}<|call|>"
    assert calls_of(model_of(name).one(script(name, call), tools=TOOLS)) == [("tide_table", {})]


@pytest.mark.parametrize("name", cases(["qwen2_5"]))
def test_allowed_tools_limits_the_calls_and_not_the_prompt(name):
    choice = {
        "type": "allowed_tools",
        "allowed_tools": {"mode": "required", "tools": [{"name": "tide_table"}]},
    }
    model, call = model_of(name), '<tool_call>{"name": "%s", "arguments": %s}</tool_call>'
    assert model.prepare(tools=TOOLS, choice=choice).prompt == model.prepare(tools=TOOLS).prompt
    assert model.allows(call % ("tide_table", "{}"), tools=TOOLS, choice=choice)
    assert not model.allows(call % ("tide", '{"port": "a", "days": 1}'), tools=TOOLS, choice=choice)
    assert not model.allows("Hello", tools=TOOLS, choice=choice)


@pytest.mark.parametrize("null", ["null", "None"])
def test_gemma_writes_null_in_either_way(null):
    tools = [tool("f", x={"type": ["string", "null"]})]
    finished = model_of("gemma4").one(f"<|tool_call>call:f{{x:{null}}}<tool_call|>", tools=tools)
    assert calls_of(finished) == [("f", {"x": None})]


def test_a_name_that_the_format_cannot_write_is_refused():
    with pytest.raises(RequestError, match=r"tools\[0\].parameters: the name 'a:b' cannot be written"):
        model_of("gemma4").prepare(tools=[tool("f", **{"a:b": TEXT})])


def test_the_setting_can_name_every_format():
    assert set(get_args(ToolFormat)) == {"auto", *(style.name for style in FORMATS)}
