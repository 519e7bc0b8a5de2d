"""Holding the handler's greedy replies against plain transformers, one forward pass for each."""

import gc
import json
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GREEDY = {"temperature": 0, "details": True, "max_time": 1800}
TEXT = {"type": "string"}
WHOLE = {"type": "integer"}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def tool(name, description, parameters):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def user(text):
    return {"role": "user", "content": text}


def calls_of(item):
    functions = [call["function"] for call in item.get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@dataclass(frozen=True)
class Choice:
    """One token of ours, beside the one that plain transformers would write there."""

    text: str
    favourite: str
    # How far its log-probability is below the favourite's, and how far from the one that we reported.
    behind: float
    error: float


class Plain:
    """Load it once the handler is closed, so that only one copy of the weights is in memory."""

    def __init__(self, name, dtype):
        gc.collect()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def choices(self, item, chat, **variables):
        """The prompt is the template's own for `chat`, so a difference in ours shows too."""
        goes_on = chat[-1]["role"] == "assistant"
        variables |= {"continue_final_message": goes_on, "add_generation_prompt": not goes_on}
        prompt = self.tokenizer.apply_chat_template(chat, **variables)["input_ids"]
        assert item["details"]["prompt_tokens"] == len(prompt)
        tokens = item["details"]["tokens"]
        ids = [token["id"] for token in tokens]
        with torch.inference_mode():
            logits = self._model(torch.tensor([prompt + ids[:-1]]), logits_to_keep=len(ids)).logits[0]
        return [
            Choice(
                text=self.tokenizer.decode([token["id"]]),
                favourite=self.tokenizer.decode([int(row.argmax())]),
                behind=float(row.max() - row[token["id"]]),
                error=abs(float(row[token["id"]]) - token["logprob"]),
            )
            for token, row in zip(tokens, logits.float().log_softmax(-1), strict=True)
        ]
