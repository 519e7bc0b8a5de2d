"""Questions, and their odds from plain forward passes."""

import numpy as np
import torch

TEXT = "the quick brown fox jumps over the lazy dog, " * 6
PREDICATE = {"type": "predicate", "name": "fox", "instructions": "Is there a fox?"}


def choice(*values, instructions="Which?"):
    return {"type": "choice", "instructions": instructions, "choices": [{"value": each} for each in values]}


def score(*labels):
    return {"type": "score", "instructions": "How quick?", "levels": [{"label": each} for each in labels]}


QUESTIONS = [PREDICATE, choice("red", "green", "The United States"), score("slow", "quick", "lazy")]


def ask(handler, questions=QUESTIONS, inputs=TEXT, **options):
    [item] = handler({"inputs": inputs, "parameters": {"questions": questions, **options}})
    return item


def shares(answer):
    if answer["type"] == "predicate":
        return [answer["probability"], 1 - answer["probability"]]
    return [each["probability"] for each in answer["probabilities"]]


def logs(item):
    """Logarithms, so that a comparison also holds the unlikely labels to account."""
    return np.log(np.concatenate([shares(answer) for answer in item["answers"]]))


@torch.no_grad()
def plain_logprobs(model, tokenizer, prompt, ways, **media):
    """For each label, the log-probability that one of its ways follows the prompt's tokens."""

    def logprob(way):
        tokens = tokenizer.encode(f" {way}", add_special_tokens=False)
        rows = model(input_ids=torch.tensor([prompt + tokens]), **media).logits[0, len(prompt) - 1 :]
        return sum(float(row.log_softmax(-1)[token]) for row, token in zip(rows, tokens, strict=False))

    found = np.array([np.logaddexp.reduce([logprob(way) for way in each]) for each in ways])
    return found - np.logaddexp.reduce(found)
