"""The model thinks freely, and a grammar holds only the answer."""

from collections import Counter

import pytest

from endpoint.errors import RequestError
from endpoint.request import Sampling
from tests import tiny
from tests.families import FAMILIES, THINKING, cases, model_of, tokenizer_of
from tests.scripted import QUESTION, SAMPLED, Scripted, calls_of, tool

TOTAL = {"properties": {"total": {"type": "integer"}}, "required": ["total"], "type": "object"}
SCHEMA = {"type": "json", "value": TOTAL | {"additionalProperties": False}}
CHOICE = {"type": "choice", "value": ["yes", "no"]}
ANSWER = '{"total": 42}'
THOUGHT = 'Six sevens, so {"total": 41}?\n\nNo, é.'
ENDLESS = " ".join(str(number) for number in range(400))
TAGS = "<think></think><tool_call></tool_call>"

# One template opens the thought and has no switch. The other leaves that to the model, and has one.
OPENS = Scripted(
    tokenizer_of(tiny.CHATML.replace("assistant\n", "assistant\n<think>\n"), also=TAGS, markers="added")
)
SWITCH = tiny.CHATML + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
MAY_OPEN = Scripted(tokenizer_of(SWITCH, markers="added"))
CLOSED = f"{THOUGHT}\n</think>\n\n"


def result(finished):
    return finished.reasoning_content, finished.generated_text, finished.valid


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("markers", ["special", "added", "spelled"])
def test_a_thought_and_then_the_answer(name, markers):
    family, model = FAMILIES[name], model_of(name, markers)
    script = family.thought % THOUGHT + family.header + ANSWER
    (sample,) = model.reply(script, grammar=SCHEMA, enable_thinking=True).samples
    assert result(sample.finished) == (THOUGHT, ANSWER, True)
    assert b"".join(event.token.piece for event in sample.tokens[:-1]).decode() == script
    answer_tokens = len(model.tokenizer.encode(ANSWER)) + 1
    assert sample.finished.reasoning_tokens == sample.finished.generated_tokens - answer_tokens
    assert result(model.one(script, answer_only=True, enable_thinking=True)) == (THOUGHT, ANSWER, None)


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("off", [{"enable_thinking": False}, {"reasoning_effort": "none"}])
def test_thinking_can_be_turned_off_in_every_family(name, off):
    family = FAMILIES[name]
    script = family.thought % THOUGHT + family.header + ANSWER
    assert result(model_of(name).one(script, grammar=SCHEMA, **off))[::2] == (None, True)


@pytest.mark.parametrize("name", THINKING)
def test_an_endless_thought_is_closed_in_time(name):
    family = FAMILIES[name]
    script = family.thought % ENDLESS + family.header + ANSWER
    finished = model_of(name).one(script, grammar=SCHEMA, max_new_tokens=60, enable_thinking=True)
    assert (finished.generated_text, finished.finish_reason) == (ANSWER, "eos_token")
    assert ENDLESS.startswith(finished.reasoning_content)
    assert 20 < finished.reasoning_tokens <= 30


def test_the_room_grows_with_what_the_grammar_needs():
    long = {"type": "regex", "value": "z{50}"}
    finished = OPENS.one(ENDLESS, grammar=long, max_new_tokens=90)
    assert result(finished)[1:] == ("z" * 50, True)
    assert finished.reasoning_content


@pytest.mark.parametrize("model", [OPENS, MAY_OPEN])
def test_a_budget_too_small_for_a_thought_goes_to_the_answer(model):
    finished = model.one("<think>\nHm\n</think>\n\nno", grammar=CHOICE, max_new_tokens=3)
    assert result(finished) == (None, "no", True)


@pytest.mark.parametrize("options", [{"grammar": SCHEMA}, {"answer_only": True}, {}])
def test_max_reasoning_tokens(options):
    script = f"{ENDLESS}\n</think>\n\n{ANSWER}"
    (sample,) = OPENS.reply(script, max_reasoning_tokens=5, logprobs=2, **options).samples
    thought = OPENS.tokenizer.decode(OPENS.tokenizer.encode(ENDLESS)[:5])
    whole = f"{thought}\n</think>\n\n{ANSWER}"
    assert result(sample.finished)[:2] == (thought.strip(), ANSWER if options else whole)
    # The model did not want the closing tokens, and their log-probabilities say so.
    assert sample.tokens[5].token.logprob < -20
    assert all(len(event.top) == 2 for event in sample.tokens)


def test_a_thought_is_closed_as_the_template_closes_an_empty_one():
    """SmolLM3 has one line break after the marker, and its template writes no earlier thought."""
    template = (
        "{% set empty = '<think>\n\n</think>\n' if enable_thinking is false else '' %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ empty if m.role == 'assistant' }}"
        "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ empty }}"
    )
    model = Scripted(tokenizer_of(template, markers="added"))
    (sample,) = model.reply(
        f"<think>{ENDLESS}\n</think>\n{ANSWER}", grammar=SCHEMA, max_reasoning_tokens=5
    ).samples
    assert b"".join(event.token.piece for event in sample.tokens).count(b"\n</think>\n{") == 1


def test_free_text_stays_whole_and_is_drawn_as_without_reasoning():
    assert result(OPENS.one(CLOSED + "Hi")) == (THOUGHT, CLOSED + "Hi", None)
    assert result(OPENS.one(CLOSED + "Hi", stop=("</think>",)))[:2] == (THOUGHT, f"{THOUGHT}\n")
    texts = ["a", "b"]
    reply = OPENS.reply(texts, distinct=True, n=2, sampling=SAMPLED)
    assert sorted(sample.finished.generated_text for sample in reply.samples) == texts


@pytest.mark.parametrize("options", [{}, {"grammar": SCHEMA}, {"answer_only": True, "stop": ("q",)}])
def test_a_model_that_does_not_think_draws_the_same_samples(options):
    plain = Scripted(tokenizer_of(tiny.CHATML, also="<tool_call><tool_calm>", markers="added"))
    tagged = Scripted(tokenizer_of(tiny.CHATML, also="<think></think>", markers="added"))
    assert plain.vocabulary.size == tagged.vocabulary.size
    assert (plain.preparer.info()["reasoning_format"], tagged.preparer.info()["reasoning_format"]) == (
        None,
        "think",
    )
    options |= {"sampling": SAMPLED, "n": 12, "seed": 5}
    scripts = [f'{{"total": {number}}}' for number in range(10, 40)]
    results = [
        [each.finished for each in model.reply(scripts, **options).samples] for model in (plain, tagged)
    ]
    assert results[0] == results[1]
    assert len({finished.generated_text for finished in results[0]}) > 5


@pytest.mark.parametrize("options", [{"answer_only": True}, {"grammar": {"type": "regex", "value": "[^!]*"}}])
def test_stops_belong_to_the_answer(options):
    finished = OPENS.one(CLOSED + "one, two", stop=(",",), **options)
    assert (*result(finished)[:2], finished.finish_reason) == (THOUGHT, "one", "stop_sequence")


def test_a_call_that_was_only_considered_is_not_made():
    call = '<tool_call>\n{"name": "f", "arguments": {"x": %d}}\n</tool_call>'
    tools = [tool("f", x={"type": "integer"})]
    considered = OPENS.one(f"Maybe {call % 1}\n</think>\n\nNo need.", tools=tools)
    assert (*result(considered), considered.tool_calls) == (f"Maybe {call % 1}", "No need.", None, ())
    made = OPENS.one(f"Maybe {call % 1}\n</think>\n\n{call % 2}", tools=tools, choice="required")
    assert calls_of(made) == [("f", {"x": 2})]


def test_a_reply_that_ends_inside_its_thought():
    assert result(OPENS.one("Hm </thin", answer_only=True)) == ("Hm </thin", "", None)
    assert result(OPENS.one("Hm", grammar=CHOICE))[::2] == ("Hm", True)


def test_a_token_that_holds_the_end_of_the_thought_and_the_start_of_the_answer():
    tokenizer = tokenizer_of(SWITCH, markers="spelled")
    tokenizer.add_tokens([">n"])
    model = Scripted(tokenizer)
    assert result(model.one("<think>Hm</think>no", answer_only=True)) == ("Hm", "no", None)
    assert result(model.one("<think>Hm</think>no", grammar={"type": "regex", "value": "yes"})) == (
        "Hm",
        "yes",
        True,
    )


def test_each_sample_decides_for_itself_and_no_thought_leaks_into_an_answer():
    scripts = ["<think>a</think>one", "<think>b</think>two", "none"]
    anything = {"type": "regex", "value": ".*"}
    reply = MAY_OPEN.reply(scripts, grammar=anything, sampling=SAMPLED, n=60)
    seen = Counter(result(sample.finished)[:2] for sample in reply.samples)
    assert seen.keys() == {("a", "one"), ("b", "two"), (None, "none")}
    assert 18 < seen[None, "none"] < 42


@pytest.mark.parametrize("alignment", ["asap", "exact", "smc"])
def test_the_aligned_methods_close_the_thought_unless_one_is_asked_for(alignment):
    scripts = ["a\n</think>\n\nyes", "b\n</think>\n\nno"]
    options = {"grammar": CHOICE, "alignment": alignment, "n": 6}
    unasked = OPENS.reply(["\n</think>\n\nyes"], **options)
    assert {result(sample.finished) for sample in unasked.samples} == {(None, "yes", True)}
    assert MAY_OPEN.prepare(**options).prompt.text.endswith("</think>\n\n")
    seen = set()
    for seed in range(6):
        reply = OPENS.reply(scripts, enable_thinking=True, seed=seed, **options)
        (shared,) = {result(sample.finished) for sample in reply.samples}
        assert len(reply.samples) == 6
        seen.add(shared)
    assert seen == {("a", "yes", True), ("b", "no", True)}


def test_distinct_answers_share_one_thought():
    reply = OPENS.reply(CLOSED + "yes", grammar=CHOICE, distinct=True, n=3, sampling=SAMPLED)
    assert sorted(result(sample.finished) for sample in reply.samples) == [
        (THOUGHT, "no", True),
        (THOUGHT, "yes", True),
    ]
    assert reply.ended.exhausted


def test_what_is_learned_given_a_thought_cannot_be_saved():
    assert OPENS.prepare(grammar=CHOICE, alignment="asap").for_saved_trie().thought is None
    with pytest.raises(RequestError, match=r"enable_thinking: .*cannot be saved"):
        OPENS.prepare(grammar=CHOICE, alignment="asap", enable_thinking=True).for_saved_trie()


@pytest.mark.parametrize("steps", [0, 3, 6, 8, 12])
@pytest.mark.parametrize(
    "options", [{"answer_only": True}, {"grammar": SCHEMA}, {"grammar": SCHEMA, "alignment": "asap"}]
)
def test_every_sample_finishes_when_time_is_up(steps, options):
    script = f'{ENDLESS}\n</think>\n\n{{"total": 1234567890123}}'
    reply = OPENS.reply(script, steps, n=10, sampling=SAMPLED, max_reasoning_tokens=5, logprobs=0, **options)
    assert [sample.finished.index for sample in reply.samples] == list(range(10))
    assert {sample.finished.finish_reason for sample in reply.samples} == {"time"}


def test_only_the_assistant_s_own_turn_opens_a_thought():
    asked = [{"role": "user", "content": "What is <think>"}]
    assert result(MAY_OPEN.one("no", messages=asked, grammar=CHOICE)) == (None, "no", True)
    begun = [*QUESTION, {"role": "assistant", "content": "<think>\nFirst"}]
    assert result(MAY_OPEN.one("ly</think>no", messages=begun, grammar=CHOICE)) == ("ly", "no", True)
    answering = [*QUESTION, {"role": "assistant", "content": "I say"}]
    assert result(MAY_OPEN.one(" <think>", messages=answering, answer_only=True)) == (None, " <think>", None)
    raw = MAY_OPEN.one("Hm</think>no", messages="Q: <think>\n", template="raw", grammar=CHOICE)
    assert result(raw) == ("Hm", "no", True)


def test_a_grammar_that_describes_the_thought_holds_the_whole_reply():
    grammar = 'root ::= [a-z]+ "</think>" ("yes" | "no")'
    finished = OPENS.one("hm</think>no", grammar=grammar, sampling=Sampling(do_sample=False))
    assert result(finished) == (None, "hm</think>no", True)


def test_a_regex_may_escape_the_marker_that_ends_its_thought():
    finished = OPENS.one("hm</think>no", grammar={"type": "regex", "value": r"[a-z]+<\/think>(yes|no)"})
    assert result(finished) == (None, "hm</think>no", True)


@pytest.mark.parametrize("name", cases(["gptoss"]))
@pytest.mark.parametrize("thought", ["Hm", None])
def test_in_a_whole_text_the_model_chooses_its_channels(name, thought):
    family = FAMILIES[name]
    script = family.thought % thought + family.calls if thought else family.calls
    raw = {"messages": "<|start|>assistant", "template": "raw", "skip_special_tokens": False}
    assert result(model_of(name).one(script, **raw)) == (thought, script, None)
