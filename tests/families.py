"""The model families whose templates we know: a tokenizer for each, and how it thinks and calls."""

import re
from dataclasses import dataclass
from functools import cache

import pytest
from tokenizers import AddedToken

from tests import tiny
from tests.conftest import SHARED, needs_shared
from tests.scripted import Scripted

_MARKER = re.compile(
    r"<[|\uff5c][^<>\s]+>|<[a-z_]+\|>|</?(?:think|tool_\w+|arg_\w+|\w+_of_turn|\w+_function_\w+|escape|sop)>|\[/?[A-Z_]{4,}\]"
)

# These three are made up, with the habits of the real templates that we have to allow for.
MISTRAL_LIST = (
    "{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in (messages[1:] if system else messages) %}"
    "{% if m.role == 'user' %}[INST]{{ system if loop.last }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ \', \' if not loop.last }}'
    "{% endfor %}]{{ eos_token }}"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ raise_exception('only one system message') }}{% endif %}{% endfor %}"
)
MISTRAL = (
    "{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% elif not m.content and not m.tool_calls %}{{ raise_exception('an empty reply') }}"
    "{% else %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}"
    "{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}{{ eos_token }}{% endif %}{% endfor %}"
)
GEMMA4 = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{{ bos_token }}{% for t in tools or [] %}<|tool>{{ value(t.function) }}<tool|>{% endfor %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    "{{ '<|tool_response>' if m.role == 'tool' }}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>{% endfor %}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>model\n"
    "{{ '<|channel>thought\n<channel|>' if not enable_thinking }}{% endif %}"
)

# Every family writes the same two calls. The keys are not in the schema's order.
FIRST = ("tide", {"days": 3, "port": 'Ber "gen"\n<b>', "exact": True, "hours": [6, 18]})
SECOND = ("tide_table", {})
_JSON = '{"days": 3, "port": "Ber \\"gen\\"\\n<b>", "exact": true, "hours": [6, 18]}'
_HERMES = (
    f'<tool_call>\n{{"name": "tide", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "tide_table", "arguments": {}}\n</tool_call>'
)
_XML = (
    "<tool_call>\n<function=tide>\n<parameter=days>\n3\n</parameter>\n"
    '<parameter=port>\nBer "gen"\n<b>\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n'
    "<parameter=hours>\n[6, 18]\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=tide_table>\n</function>\n</tool_call>"
)
_GLM = (
    "<tool_call>tide\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n"
    '<arg_key>port</arg_key>\n<arg_value>Ber "gen"\n<b></arg_value>\n'
    "<arg_key>exact</arg_key>\n<arg_value>true</arg_value>\n"
    "<arg_key>hours</arg_key>\n<arg_value>[6, 18]</arg_value>\n</tool_call>\n"
    "<tool_call>tide_table\n</tool_call>"
)
_DEEPSEEK = (
    f"<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>tide\n```json\n{_JSON}\n```<|tool▁call▁end|>\n"
    "<|tool▁call▁begin|>function<|tool▁sep|>tide_table\n```json\n{}\n```<|tool▁call▁end|><|tool▁calls▁end|>"
).replace("|", "\uff5c")
_LFM2 = (
    "<|tool_call_start|>[tide(days=3, port='Ber \"gen\"\\n<b>', exact=True, hours=[6, 18]), tide_table()]"
    "<|tool_call_end|>"
)
_GEMMA4 = (
    '<|tool_call>call:tide{days:3,port:<|"|>Ber "gen"\n<b><|"|>,exact:true,hours:[6,18]}<tool_call|>'
    "<|tool_call>call:tide_table{}<tool_call|><|tool_response>"
)
_HARMONY = f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{_JSON}<|call|>"
_MISTRAL_LIST = (
    f'[TOOL_CALLS][{{"name": "tide", "arguments": {_JSON}, "id": "a1B2c3D4e"}}, '
    '{"name": "tide_table", "arguments": {}}]'
)
_MISTRAL = f"[TOOL_CALLS]tide[ARGS]{_JSON}[TOOL_CALLS]tide_table[CALL_ID]a1B2c3D4e[ARGS]{{}}"
_ONE_HERMES = _HERMES.partition("</tool_call>")[0] + "</tool_call>"


def _as_function_gemma(text):
    text = text.replace('<|"|>', "<escape>").replace("<|tool_response>", "<start_function_response>")
    return text.replace("<|tool_call>", "<start_function_call>").replace(
        "<tool_call|>", "<end_function_call>"
    )


@dataclass(frozen=True)
class Family:
    tool_format: str
    calls: str
    # What the model writes around a thought when thinking is on. Empty if it does not think.
    thought: str = ""
    # What it writes before text that answers.
    header: str = ""
    eos: str = "<|im_end|>"
    # None if it is among the public files.
    template: str | None = None

    @property
    def made(self):
        return [FIRST, SECOND] if "tide_table" in self.calls else [FIRST]


FAMILIES = {
    "deepseekv3": Family("deepseek_v3", _DEEPSEEK, "%s\n</think>\n\n", eos="<\uff5cend▁of▁sentence\uff5c>"),
    "gemma3": Family("generic", _ONE_HERMES, eos="<end_of_turn>"),
    "glm4moe": Family("glm", _GLM, "\n<think>%s</think>\n", eos="<|user|>"),
    "gptoss": Family(
        "harmony",
        _HARMONY,
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        header="<|channel|>final<|message|>",
        eos="<|return|>",
    ),
    "lfm2": Family("lfm2", _LFM2),
    "llama3_1": Family("llama3", f'{{"name": "tide", "parameters": {_JSON}}}', eos="<|eot_id|>"),
    "nemotron_3_nano": Family("xml", _XML + "\n", "%s\n</think>\n"),
    "phi3_5": Family("generic", _ONE_HERMES, eos="<|end|>"),
    "qwen2_5": Family("hermes", _HERMES),
    "qwen3": Family("hermes", _HERMES, "<think>\n%s\n</think>\n\n"),
    "qwen3_5_nothink": Family("xml", _XML, "%s\n</think>\n\n"),
    "qwen3_5_think": Family("xml", _XML, "%s\n</think>\n\n"),
    "qwen3_instruct_2507": Family("hermes", _HERMES),
    "mistral_list": Family("mistral_list", _MISTRAL_LIST, eos="</s>", template=MISTRAL_LIST),
    "mistral": Family("mistral", _MISTRAL, "[THINK]%s[/THINK]", eos="</s>", template=MISTRAL),
    "gemma4": Family("gemma4", _GEMMA4, "<|channel>thought\n%s\n<channel|>", eos="<turn|>", template=GEMMA4),
    "functiongemma": Family(
        "functiongemma", _as_function_gemma(_GEMMA4), eos="<turn|>", template=_as_function_gemma(GEMMA4)
    ),
}


def cases(names):
    return [pytest.param(name, marks=() if FAMILIES[name].template else needs_shared) for name in names]


ALL = cases(FAMILIES)
THINKING = cases(name for name, family in FAMILIES.items() if family.thought)
ONE_PER_TOOL_FORMAT = cases({family.tool_format: name for name, family in FAMILIES.items()}.values())


def tokenizer_of(template, eos="<|im_end|>", also="", markers="special"):
    """The markers are `special` tokens, ordinary `added` ones, or for `spelled` no tokens at all."""
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": eos})
    names = sorted(set(_MARKER.findall(template + also)) - {eos, *tiny.SPECIAL_TOKENS})
    if markers != "spelled":
        tokenizer.add_tokens(
            [AddedToken(name, special=markers == "special", normalized=False) for name in names]
        )
    return tokenizer


@cache
def model_of(name, markers="special"):
    family = FAMILIES[name]
    template = family.template or (SHARED / "templates" / f"{name}.jinja").read_text()
    return Scripted(tokenizer_of(template, family.eos, family.calls + family.thought, markers))
