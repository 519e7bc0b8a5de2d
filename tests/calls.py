"""Calls that many tests make."""

import time

from tests import tiny


def token_ids(item):
    return [token["id"] for token in item["details"]["tokens"]]


def greedy_ids(handler, prompts, max_new_tokens=12):
    options = {"template": "raw", "temperature": 0, "max_new_tokens": max_new_tokens, "details": True}
    return [token_ids(reply[0]) for reply in handler({"inputs": prompts, "parameters": options})]


def plain_greedy(model, prompt, max_new_tokens=12, tokenizer=None, **options):
    inputs = (tokenizer or tiny.make_tokenizer())(prompt, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, **options)
    return output[0, inputs.input_ids.shape[1] :].tolist()


def settled(handler):
    """The statistics once the engine has nothing left to do."""
    deadline = time.monotonic() + 30
    while (stats := handler.info()["stats"])["running"] or stats["slots_used"]:
        assert time.monotonic() < deadline, f"the engine did not let go: {stats}"
        time.sleep(0.01)
    return stats
