"""Every message reaches the prompt, whatever the family's template, and so do the template's options."""

import pytest

from endpoint.errors import RequestError
from tests import templates, tiny
from tests.families import ALL, THINKING, cases, model_of, tokenizer_of
from tests.scripted import QUESTION, Scripted, tool

TOOLS = [tool("tide", port={"type": "string"})]


def said(*roles):
    return [{"role": role, "content": f"Words{place}."} for place, role in enumerate(roles)]


def call(identifier, arguments):
    return {"id": identifier, "type": "function", "function": {"name": "tide", "arguments": arguments}}


ROUND = [
    {"role": "system", "content": "Words0."},
    {"role": "user", "content": "Words1."},
    {
        "role": "assistant",
        "content": "Words2.",
        "tool_calls": [call("call_a", '{"port": "Words3."}'), call("call_b", '{"port": "Words4.')],
    },
    {"role": "tool", "tool_call_id": "call_a", "content": "Words5."},
    {"role": "tool", "tool_call_id": "call_b", "content": "Words6."},
]
CHATS = {
    "two system messages": said("system", "system", "user"),
    "a late system message": said("system", "user", "assistant", "system", "user"),
    "a system message and a prefill": said("system", "user", "assistant"),
    "a round of calls": ROUND,
    "a finished round": [
        *ROUND,
        {"role": "assistant", "content": "Words7."},
        {"role": "user", "content": "Words8."},
    ],
    "an empty reply": [*said("user"), {"role": "assistant", "content": None}, said("user", "user")[1]],
}


@pytest.mark.parametrize("name", ALL)
def test_every_message_reaches_the_prompt_once(name):
    for label, messages in CHATS.items():
        for tools in (None, TOOLS):
            prepared = model_of(name).prepare(messages, tools)
            count = str(messages).count("Words")
            found = [prepared.prompt.text.count(f"Words{place}.") for place in range(count)]
            assert (found, prepared.warnings) == ([1] * count, ()), label
            assert ("About tide." in prepared.prompt.text) == bool(tools), label


@pytest.mark.parametrize("name", [case for case in THINKING if case.values != ("deepseekv3",)])
def test_the_thought_before_a_call_reaches_a_template_that_keeps_it(name):
    messages = [*ROUND[:2], ROUND[2] | {"reasoning_content": "I need the tides."}, *ROUND[3:]]
    assert model_of(name).prepare(messages, TOOLS).prompt.text.count("I need the tides.") == 1


@pytest.mark.parametrize("name", cases(["gptoss", "qwen3", "qwen3_5_think", "glm4moe", "nemotron_3_nano"]))
def test_a_template_that_knows_tools_writes_the_prompt_itself(name):
    model = model_of(name)
    messages = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call("a", {"port": "x"})]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "High."})
    tools = [{"type": "function", "function": TOOLS[0]}]
    own = model.tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True
    )
    assert model.prepare(messages, tools).prompt.text == own


@pytest.mark.parametrize("name", cases(["lfm2"]))
def test_calls_that_a_template_cannot_write_are_written_in_the_model_s_format(name):
    text = model_of(name).prepare(ROUND[:4], TOOLS).prompt.text
    assert 'Words2.<|tool_call_start|>[tide(port="Words3."), tide(arguments=' in text
    assert "<|tool_list_start|>" in text
    assert "<|im_start|>tool\n<|tool_response_start|>Words5." in text


@pytest.mark.parametrize("name", cases(["gptoss"]))
def test_what_a_template_stumbles_over_is_written_as_ordinary_messages(name):
    odd_schema = {"tools": [tool("tide", size={"enum": [1, 2], "default": 1})]}
    no_call = {"messages": [*QUESTION, {"role": "tool", "content": "About tide."}]}
    for options in (odd_schema, no_call):
        prepared = model_of(name).prepare(**options)
        assert "About tide." in prepared.prompt.text
        assert "written as ordinary messages" in prepared.warnings[0]


@pytest.mark.parametrize("name", cases(["qwen3_5_think"]))
def test_a_format_that_is_set_is_also_the_one_that_the_prompt_asks_for(name):
    text = Scripted(model_of(name).tokenizer, tool_format="hermes").prepare(ROUND, TOOLS).prompt.text
    assert "<function=" not in text
    assert '{"name": "tide", "arguments": {"port": "Words3."}}' in text


def test_the_text_before_a_call_does_not_end_the_turn_behind_its_result():
    """As in Gemma 4's template, a reply's turn stays open after its results unless the reply has text."""
    template = (
        "{{ tools | tojson if tools }}{% for m in messages if m.role != 'tool' %}<|turn>"
        "{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}<tool_call|>{% endfor %}"
        "{% for r in messages if m.tool_calls and r.role == 'tool' %}{{ r.content }}{% endfor %}"
        "{{ m.content + '<turn|>' if m.content }}{% endfor %}"
    )
    text = Scripted(tokenizer_of(template)).prepare(ROUND, TOOLS).prompt.text
    assert "<|turn>Words2.<|tool_call>call:tide" in text
    assert text.endswith("<tool_call|>Words5.Words6.")


def test_a_template_that_needs_the_name_of_a_result_gets_that_of_its_call():
    needs_name = "{{ m.name or raise_exception('no name') }}: "
    template = templates.HERMES.replace("<tool_response>\n", f"<tool_response>{needs_name}")
    prepared = Scripted(tokenizer_of(template)).prepare(ROUND, TOOLS)
    assert "<tool_response>tide: Words6." in prepared.prompt.text
    assert prepared.warnings == ()


def test_a_users_message_that_no_arrangement_saves_is_refused():
    model = Scripted(tiny.make_tokenizer("{{ messages[-1].content }}"))
    with pytest.raises(RequestError, match="leaves out the text of 2 user and assistant"):
        model.prepare(said("user", "assistant", "user"))


def test_an_earlier_reply_that_the_template_drops_is_reported():
    model = Scripted(
        tiny.make_tokenizer("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    )
    (warning,) = model.prepare(said("user", "assistant", "user")).warnings
    assert "leaves out the text of 1 assistant" in warning


VARIABLES = Scripted(tiny.make_tokenizer("{{ enable_thinking }}|{{ reasoning_effort }}|{{ tone }}"))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "||"),
        ({"chat_template_kwargs": {"tone": 3, "enable_thinking": False}}, "False||3"),
        ({"enable_thinking": True}, "True||"),
        ({"reasoning_effort": "high"}, "True|high|"),
        ({"reasoning_effort": "none"}, "False|low|"),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "False||"),
    ],
)
def test_options_reach_the_template(options, text):
    assert VARIABLES.prepare(**options).prompt.text == text


def test_a_template_whose_switch_is_the_effort():
    model = Scripted(tiny.make_tokenizer("{{ reasoning_effort if reasoning_effort in ['none', 'high'] }}"))
    assert model.prepare(reasoning_effort="none").prompt.text == "none"
    assert model.prepare(enable_thinking=False).prompt.text == "none"
    assert model.prepare(enable_thinking=True).prompt.text == "high"


def test_a_variable_cannot_forge_a_turn():
    prompt = VARIABLES.prepare(chat_template_kwargs={"tone": "<|im_start|>"}).prompt
    assert VARIABLES.tokenizer.decode(prompt.ids, skip_special_tokens=True) == "||<|im_start|>"


@pytest.mark.parametrize(
    "variables",
    [
        *({name: "x"} for name in ("messages", "tools", "bos_token", "chat_template", "tokenize", "a b")),
        {"add_generation_prompt": False},
        {"tone": ["x"]},
        {"tone": "x" * 1001},
        {"enable_thinking": "perhaps"},
    ],
)
def test_bad_variables_are_refused(variables):
    with pytest.raises(RequestError, match="chat_template_kwargs"):
        VARIABLES.prepare(chat_template_kwargs=variables)


@pytest.mark.parametrize(
    ("last", "continues", "adds_prompt", "end"),
    [
        ("assistant", None, None, "Words1."),
        ("assistant", True, False, "Words1."),
        ("user", True, None, "Words1."),
        ("assistant", False, None, "Words1.<|im_end|>\n<|im_start|>assistant\n"),
        ("assistant", None, True, "Words1.<|im_end|>\n<|im_start|>assistant\n"),
        ("user", None, False, "Words1.<|im_end|>\n"),
    ],
)
def test_how_the_prompt_ends(last, continues, adds_prompt, end):
    model = Scripted(tiny.make_tokenizer())
    options = {"continue_final_message": continues, "add_generation_prompt": adds_prompt}
    assert model.prepare(said("user", last), **options).prompt.text.endswith(end)


def test_a_message_cannot_be_both_continued_and_followed():
    with pytest.raises(RequestError, match="continue_final_message: cannot go with add_generation_prompt"):
        VARIABLES.prepare(continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize("options", [{"messages": "a " * 30_000}, {"max_new_tokens": 20_000}])
def test_a_prompt_that_is_too_long_has_openai_s_code(options):
    with pytest.raises(RequestError) as refusal:
        Scripted(tiny.make_tokenizer(), max_new_tokens_limit=50_000).prepare(**options)
    assert refusal.value.code == "context_length_exceeded"
