"""Small chat templates and tokenizers in the styles of well-known model families."""

from tokenizers import AddedToken, processors

from tests import tiny

HERMES = (
    "{% if tools %}<|im_start|>system\n<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA = (
    "{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>\n\n{% endmacro %}"
    "{{ bos_token + header('system') }}"
    "{% if tools or builtin_tools is defined %}Environment: ipython\n{% endif %}"
    "{% if builtin_tools is defined %}Tools: {{ builtin_tools | join(', ') }}{{ '\n' }}{% endif %}"
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}<|eot_id|>"
    "{% for m in messages %}"
    "{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    "{% set call = m.tool_calls[0].function %}{{ header('assistant') }}"
    "{% if builtin_tools is defined and call.name in builtin_tools %}"
    "<|python_tag|>{{ call.name }}.call(query={{ call.arguments.query | tojson }})<|eom_id|>"
    "{% else %}{{ {'name': call.name, 'parameters': call.arguments} | tojson }}<|eot_id|>{% endif %}"
    "{% else %}{{ header('ipython' if m.role == 'tool' else m.role) + m.content | trim }}<|eot_id|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}"
)
LLAMA_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>", "<|python_tag|>"]


def with_bos(tokenizer, bos="<|begin_of_text|>", after=""):
    """Makes the tokenizer add `bos` to every text, and `after` behind it."""
    tokenizer.add_special_tokens({"bos_token": bos})
    added = [(name, tokenizer.convert_tokens_to_ids(name)) for name in (bos, after) if name]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A {after}".strip(), special_tokens=added
    )
    return tokenizer


def hermes_tokenizer(special=False):
    """Qwen's call markers are ordinary added tokens, and some other models' are special."""
    tokenizer = tiny.make_tokenizer(HERMES)
    names = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
    tokenizer.add_tokens([AddedToken(name, special=special, normalized=False) for name in names])
    return tokenizer


def llama_tokenizer(template=LLAMA):
    tokenizer = with_bos(tiny.make_tokenizer(template))
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in LLAMA_TOKENS])
    tokenizer.eos_token = "<|eot_id|>"
    return tokenizer
