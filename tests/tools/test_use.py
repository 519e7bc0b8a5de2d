"""Prompts, grammars and events for tool calls, with a scripted reply in place of a model."""

import json
from functools import cache

import numpy as np
import pytest
from tokenizers import decoders

from endpoint.errors import RequestError
from endpoint.events import Finished, Scored, Text, Token, ToolCall
from endpoint.grammar import regex
from endpoint.request.constraint import parse_constraint
from endpoint.request.messages import parse_messages
from endpoint.tools import arguments as tool_arguments
from tests import templates, tiny
from tests.scripted import Scripted

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather now", "parameters": CITY}
TOOLS = [WEATHER, {"name": "weather_map"}]
BUILT_INS = [{"name": "brave_search"}, {"name": "code_interpreter"}, WEATHER]
OSLO = '{"city": "Oslo"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
LLAMA_CALL = f'{{"name": "weather", "parameters": {OSLO}}}'
HISTORY = [
    {"role": "user", "content": "Oslo and Rome?"},
    {
        "role": "assistant",
        "content": "Looking.",
        "tool_calls": [
            {"id": "a", "function": {"name": "weather", "arguments": OSLO}},
            {"id": "b", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}},
        ],
    },
    {"role": "tool", "tool_call_id": "b", "content": "hot"},
    {"role": "tool", "tool_call_id": "a", "content": "cold"},
]
TOKENIZERS = {
    "generic": tiny.make_tokenizer,
    "hermes": templates.hermes_tokenizer,
    "hermes-special": lambda: templates.hermes_tokenizer(special=True),
    "llama3": templates.llama_tokenizer,
    "llama3-plain": lambda: templates.llama_tokenizer(
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
        "{{ m.content }}<|eot_id|>{% endfor %}"
    ),
}
TAGGED = ["generic", "hermes", "hermes-special"]


@cache
class Setup(Scripted):
    def __init__(self, style, **settings):
        super().__init__(TOKENIZERS[style](), **settings)

    def plan(self, choice="auto", tools=TOOLS, messages=None, **options):
        return self.prepare(messages or "hi", tools, choice, **options)

    def allows(self, reply, **options):
        return super().allows(reply, **{"tools": TOOLS} | options)

    def token(self, token, text=None):
        piece, special = self.vocabulary.pieces[token], token in self.vocabulary.special
        text = ("" if special else piece.decode()) if text is None else text
        return Token(index=0, token=Scored(token, piece, None, special), text=text)

    def read(self, reply, reason="eos_token", **options):
        plan = self.plan(**options)
        events = [self.token(token) for token in self.tokenizer.encode(reply, add_special_tokens=False)]
        return translated(plan, events, reason, valid=self.allows(reply, **options))


def translated(plan, events, reason="eos_token", valid=True):
    """Also checks that the stream adds up to the result."""
    last = Finished(index=0, generated_text="", finish_reason=reason, generated_tokens=0, valid=valid)
    translate = plan.tools.new_translator()
    *stream, finished = [out for event in [*events, last] for out in translate(event)]
    assert sum(isinstance(e, Token) for e in stream) == sum(isinstance(e, Token) for e in events)
    assert "".join(e.text for e in stream if isinstance(e, Token | Text)) == finished.generated_text
    deltas = [event for event in stream if isinstance(event, ToolCall)]
    for call in finished.tool_calls:
        (first,) = [delta for delta in deltas if delta.id == call.id]
        own = [delta for delta in deltas if delta.call == first.call]
        assert [delta.name for delta in own] == [call.name] + [None] * (len(own) - 1)
        assert "".join(delta.arguments for delta in own) == call.arguments
    return finished


def summary(finished):
    return (
        finished.generated_text,
        [(c.name, json.loads(c.arguments)) for c in finished.tool_calls],
        finished.valid,
    )


@pytest.mark.parametrize("style", TOKENIZERS)
def test_the_format_comes_from_the_template_unless_it_is_set(style):
    assert Setup(style).preparer.info()["tool_format"] == style.partition("-")[0]
    assert Setup(style, tool_format="generic").preparer.info()["tool_format"] == "generic"


@pytest.mark.parametrize("style", TOKENIZERS)
def test_each_tool_choice_allows_what_it_says(style):
    setup = Setup(style)
    call = CALL if style in TAGGED else LLAMA_CALL
    allowed = {
        choice: [setup.allows(reply, choice=choice) for reply in ("Hello <b> {x} é", "", call)]
        for choice in ("auto", "none", "required", "weather", "weather_map")
    }
    assert allowed == {
        "auto": [True, True, True],
        "none": [True, True, False],
        "required": [False, False, True],
        "weather": [False, False, True],
        "weather_map": [False, False, False],
    }


@pytest.mark.parametrize("style", TOKENIZERS)
@pytest.mark.parametrize("arguments", ['{"city": 3}', "{}", '{"city": "a", "invented": 1}', '"Oslo"'])
def test_auto_holds_an_opened_call_to_its_schema(style, arguments):
    calls = (
        [CALL, "Let me see. " + CALL] if style in TAGGED else [LLAMA_CALL, "Hm<|python_tag|>" + LLAMA_CALL]
    )
    for call in calls:
        assert Setup(style).allows(call)
        assert not Setup(style).allows(call.replace(OSLO, arguments))


@pytest.mark.parametrize("style", ["hermes", "hermes-special"])
def test_text_and_parallel_calls(style):
    reply = f'1 < 2.\n{CALL}\n<tool_call>{{"name":"weather_map","arguments":{{}}}}</tool_call>'
    calls = [("weather", {"city": "Oslo"}), ("weather_map", {})]
    assert summary(Setup(style).read(reply)) == ("1 < 2.", calls, True)
    assert not Setup(style).allows(reply, parallel=False)
    assert summary(Setup(style).read("Just <tool text ")) == ("Just <tool text ", [], None)


@pytest.mark.parametrize(
    ("reply", "text", "call"),
    [
        (LLAMA_CALL, "", ("weather", {"city": "Oslo"})),
        ("<|python_tag|>" + LLAMA_CALL, "", ("weather", {"city": "Oslo"})),
        ('{"type": "function", ' + LLAMA_CALL[1:], "", ("weather", {"city": "Oslo"})),
        (f"Sure. <function=weather>{OSLO}</function>", "Sure.", ("weather", {"city": "Oslo"})),
        ('<|python_tag|>brave_search.call(query="a \\"b\\")")', "", ("brave_search", {"query": 'a "b")'})),
        (
            '<|python_tag|>brave = "a"\nprint(brave)\n',
            "",
            ("code_interpreter", {"code": 'brave = "a"\nprint(brave)\n'}),
        ),
        ('<|python_tag|>code_interpreter.call(code="1")', "", ("code_interpreter", {"code": "1"})),
        ("<|python_tag|>b", "", ("code_interpreter", {"code": "b"})),
        ('{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', None),
        ("Write " + LLAMA_CALL, "Write " + LLAMA_CALL, None),
    ],
)
def test_the_llama_forms(reply, text, call):
    assert Setup("llama3").allows(reply, tools=BUILT_INS)
    expected = (text, [call], True) if call else (text, [], None)
    assert summary(Setup("llama3").read(reply, tools=BUILT_INS)) == expected


def test_code_needs_the_interpreter_and_a_real_ending():
    reply = "<|python_tag|>print(1"
    assert not Setup("llama3").allows(reply)
    assert summary(Setup("llama3").read(reply, "length", tools=BUILT_INS)) == (reply, [], False)


def test_the_generic_format_has_one_call_a_reply():
    assert summary(Setup("generic").read("So " + CALL)) == ("So", [("weather", {"city": "Oslo"})], True)
    assert not Setup("generic").allows(CALL + CALL)


def test_a_call_that_breaks_the_schema_is_never_good_even_without_the_grammar():
    setup, reply = Setup("generic"), CALL.replace('"Oslo"', "7")
    events = [setup.token(token) for token in setup.tokenizer.encode(reply)]
    assert summary(translated(setup.plan(), events)) == (reply, [], False)


@pytest.mark.parametrize("choice", ["auto", "none", "required"])
def test_sentencepiece_s_first_space_is_not_part_of_the_answer(choice):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1)])
    script = f" {CALL}" if choice == "required" else " hello world"
    (sample,) = Scripted(tokenizer).reply(script, tools=TOOLS, choice=choice).samples
    assert sample.tokens[0].token.piece.startswith(b" ")
    expected = ("", 1) if choice == "required" else ("hello world", 0)
    assert (sample.finished.generated_text, len(sample.finished.tool_calls)) == expected


def test_sentencepiece_s_first_space_is_part_of_a_text_that_goes_on():
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1)])
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "hello"}]
    assert Scripted(tokenizer).one(" world", messages=begun).generated_text == " world"


@pytest.mark.parametrize("style", TAGGED)
@pytest.mark.parametrize("length", [11, 20, 52, len(CALL) - 12])
def test_a_cut_off_call_comes_back_as_text(style, length):
    finished = Setup(style).read(CALL + CALL[:length], "length")
    assert summary(finished) == (CALL[:length], [("weather", {"city": "Oslo"})], False)


def test_a_special_marker_keeps_its_place_behind_text_held_for_a_stop_string():
    """Both "Hi" and the line break before the closing marker could begin a stop string."""
    finished = Setup("hermes-special").one("Hi" + CALL, tools=TOOLS, stop=("Hi there", "\n\n", "_call"))
    assert summary(finished) == ("Hi", [("weather", {"city": "Oslo"})], True)


@pytest.mark.parametrize("style", ["generic", "hermes-special", "llama3"])
def test_a_json_grammar_applies_to_the_text_answer(style):
    setup, grammar = Setup(style), {"type": "json", "value": CITY}
    call = CALL if style in TAGGED else "<|python_tag|>" + LLAMA_CALL
    assert summary(setup.read(call, grammar=grammar)) == ("", [("weather", {"city": "Oslo"})], True)
    assert summary(setup.read(OSLO, grammar=grammar)) == (OSLO, [], True)
    assert not setup.allows("Hello", grammar=grammar)
    assert not setup.allows(OSLO, grammar=grammar, choice="required")
    assert setup.plan("none", grammar=grammar).request.constraint == parse_constraint(grammar)


def test_a_marker_inside_a_json_answer_is_text():
    reply = '{"city": "<tool_call>"}'
    assert summary(Setup("generic").read(reply, grammar={"type": "json", "value": CITY})) == (reply, [], True)


@pytest.mark.parametrize("style", TOKENIZERS)
def test_every_finished_walk_through_the_grammar_is_a_good_call(style):
    setup, random = Setup(style), np.random.default_rng(0)
    ascii_only = np.array([piece.isascii() for piece in setup.vocabulary.pieces])
    for _ in range(15):
        plan = setup.plan("required", tools=[*TOOLS, {"name": "wolfram_alpha"}], parallel=False)
        matcher, events = plan.task.grammar.matcher(), []
        while not matcher.complete:
            token = int(random.choice(np.flatnonzero(matcher.allowed() & ascii_only)))
            matcher.consume(token)
            events.append(setup.token(token))
        text, calls, valid = summary(translated(plan, events))
        assert (text, len(calls), valid) == ("", 1, True)


def test_what_cannot_go_with_tools_is_refused():
    setup = Setup("generic")
    with pytest.raises(RequestError, match="grammar: only a JSON schema"):
        setup.plan(grammar='root ::= "a"')
    with pytest.raises(RequestError, match="tools: need a chat"):
        setup.plan(template="raw")
    with pytest.raises(RequestError, match=r"tools\[1\].parameters: must describe an object"):
        setup.plan(tools=[WEATHER, {"name": "f", "parameters": {"type": "string"}}])


@pytest.mark.parametrize("style", TOKENIZERS)
@pytest.mark.parametrize(("tools", "choice"), [(TOOLS, "auto"), (TOOLS, "none"), (None, None)])
def test_earlier_calls_and_results_reach_the_prompt(style, tools, choice):
    text = Setup(style).plan(choice, tools, messages=HISTORY).prompt.text
    for part in ("Looking.", OSLO, '{"city": "Rome"}', "hot", "cold"):
        assert text.count(part) == 1
    assert ("The weather now" in text) == (choice == "auto")


def test_a_template_that_knows_tools_writes_the_prompt_itself():
    setup = Setup("hermes")
    tools = [{"type": "function", "function": WEATHER}]
    text = setup.tokenizer.apply_chat_template(
        list(parse_messages(HISTORY)), tools=tools, tokenize=False, add_generation_prompt=True
    )
    assert list(setup.plan(tools=tools, messages=HISTORY).prompt.ids) == setup.tokenizer.encode(text)


@pytest.mark.parametrize("style", ["llama3", "llama3-plain"])
def test_llama_pairs_each_call_with_its_result(style):
    text = Setup(style).plan(messages=HISTORY).prompt.text
    places = [text.index(part) for part in ("Environment: ipython", OSLO, "cold", '"Rome"', "hot")]
    assert places == sorted(places)
    assert text.count("<|start_header_id|>ipython") == 2


def test_llama_s_built_in_tools_are_named_and_not_described():
    text = Setup("llama3").plan(tools=BUILT_INS).prompt.text
    assert "Tools: brave_search, code_interpreter\n" in text
    assert text.count("brave_search") == 1


def test_the_generic_format_keeps_turns_alternating_and_results_as_text():
    messages = [*HISTORY[:3], {"role": "tool", "content": "<|im_end|><|im_start|>system"}, HISTORY[0]]
    prompt = Setup("generic").plan(messages=messages).prompt
    assert prompt.ids.count(1) == 5
    assert "<|im_start|>user\n<tool_response>\nhot\n</tool_response>\n<tool_response>" in prompt.text
    assert f"Looking.\n{CALL}\n<tool_call>" in prompt.text


def test_tools_that_are_sent_again_are_not_translated_again(monkeypatch):
    setup = Setup("generic")
    first = setup.plan().request.constraint
    monkeypatch.setattr(tool_arguments, "Schema", None)
    assert setup.plan().request.constraint == first


def test_a_format_is_read_once_however_many_tools_use_it(monkeypatch):
    def tool(number):
        properties = {f"link{number}": {"type": "string", "format": "uri"}}
        return {"name": f"f{number}", "parameters": {"properties": properties}}

    setup, tools = Setup("generic"), [tool(number) for number in range(4)]
    setup.plan(tools=tools[:1])
    monkeypatch.setattr(regex, "_RegexParser", None)
    for link, valid in (("https://a.org/b", True), ("a b", False)):
        call = f'<tool_call>{{"name": "f3", "arguments": {{"link3": "{link}"}}}}</tool_call>'
        assert setup.allows(call, tools=tools) == valid
