"""The tiny models that the servers under test load."""

from itertools import pairwise

import torch
from peft import LoraConfig, get_peft_model

from tests import tiny

LLAMA = "meta-llama/Meta-Llama-3.1-8B-Instruct"
_TEMPLATE = (
    "{{ bos_token }}{% if tools %}Environment: ipython\n{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}"
    "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
    "{% for call in m.tool_calls or [] %}<|python_tag|>{{ call.function | tojson }}{% endfor %}"
    "{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_SPECIAL = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"]
_SPECIAL += ["<|python_tag|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
_WORDS = [
    "\n\n",
    "Good",
    " day",
    "brave_search.call(",
    'query="gold")',
    "<function=sum>",
    '{"a": 1}</function>',
]
_WORDS += ["middle", "\t"]
# What follows each token. Anything else is followed by "x", for ever.
_SCRIPTS = [
    ["\n\n", "Good", " day", "<|eot_id|>"],
    ["<|python_tag|>", "brave_search.call(", 'query="gold")', "<|eom_id|>"],
    ["<function=sum>", '{"a": 1}</function>', "<|eom_id|>"],
    ["<|fim_middle|>", "middle", "\t", "<|file_sep|>"],
]


def save_adapter(folder, model, seed):
    torch.manual_seed(seed)
    config = LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(folder)
    return str(folder)


def with_adapters(folder):
    adapters = {}
    for seed, name in enumerate(("sql", "poems"), 1):
        adapters[name] = save_adapter(folder / name, tiny.make_model(), seed)
    return tiny.save(folder / "model"), adapters


def thinking_tokenizer():
    """Its template opens a thought when asked to. With `thinks_by_default`, unless it is told not to."""
    opening = "{{ '<think>\n' if enable_thinking | default(thinks_by_default) }}"
    tokenizer = tiny.make_tokenizer(tiny.CHATML + opening)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def thinker(folder):
    tokenizer = thinking_tokenizer()
    return tiny.save(folder, tiny.make_model(vocab_size=len(tokenizer)), tokenizer)


def scripted_tokenizer():
    tokenizer = tiny.make_tokenizer(_TEMPLATE)
    tokenizer.add_special_tokens({"bos_token": _SPECIAL[0], "eos_token": "<|eot_id|>"})
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    tokenizer.add_tokens(_WORDS)
    return tokenizer


def starting_with(token):
    """The `logit_bias` that makes the scripted model open its answer with `token`."""
    return {str(scripted_tokenizer().convert_tokens_to_ids(token)): 50}


def scripted(folder):
    """Its layers add nothing, so the head alone maps each token to the next."""
    tokenizer = scripted_tokenizer()
    of = tokenizer.convert_tokens_to_ids
    shape = tiny.SHAPE | {"hidden_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 16384}
    ends = [of("<|eot_id|>"), of("<|eom_id|>")]
    model = tiny.make_model(
        shape=shape, vocab_size=len(tokenizer), eos_token_id=ends, tie_word_embeddings=False
    )
    steps = [pair for script in _SCRIPTS for pair in pairwise(script)]
    with torch.no_grad():
        embedding, head, layer = model.model.embed_tokens.weight, model.lm_head.weight, model.model.layers[0]
        for weight in (embedding, head, layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight):
            weight.zero_()
        unit = 1 / 128**0.5
        embedding[:, 0], head[of("x"), 0] = 1, 80 * unit
        for axis, (token, following) in enumerate(steps, 1):
            embedding[of(token), 0], embedding[of(token), axis] = 0, 1
            head[of(following), axis] = 80 * unit
        for opening in ("<|python_tag|>", "<function=sum>"):
            head[of(opening), 1] = 55 * unit
    return tiny.save(folder, model, tokenizer)
