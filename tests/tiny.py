"""Tiny random models and a small tokenizer, made without the network."""

from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CORPUS = [
    "system user assistant hello world red green blue car cart bus The United States of America",
    'the quick brown fox jumps over the lazy dog {"name": "Ada", "age": 36, "tags": [true, false, null]}',
    "0 1 00 01 10 11 101 (()) ()() é",
]
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=384, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend.to_str()


def make_tokenizer(chat_template=CHATML):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
        model_input_names=["input_ids", "attention_mask"],
    )


def make_model(model_type="llama", seed=0, shape=SHAPE, **overrides):
    """Weights are large enough that the next token depends on the whole context."""
    options = {"vocab_size": len(make_tokenizer()), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, **options | {"initializer_range": 0.2} | shape | overrides)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def save(folder, model=None, tokenizer=None):
    (make_model() if model is None else model).save_pretrained(folder)
    (make_tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    return str(folder)
