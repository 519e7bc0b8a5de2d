"""The true odds of a small language, from plain transformers and nothing of ours."""

from collections import Counter

import torch

# What `binary_len_5_0.ebnf` allows: five zeros, or five bits that start with a one.
BINARY_LANGUAGE = {"00000"} | {f"1{number:04b}" for number in range(16)}


def true_odds(model, tokenizer, prompt, language):
    """P(text | valid) for a chat prompt, over every tokenization and with the end token."""
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    start = tokenizer.encode(chat, add_special_tokens=False)
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    useful = [
        (token, piece)
        for token, piece in enumerate(pieces)
        if piece and any(piece in text for text in language)
    ]
    odds, level = Counter(), [((), "", 1.0)]
    while level:
        with torch.no_grad():
            logits = model(torch.tensor([[*start, *path] for path, _, _ in level]), logits_to_keep=1).logits
        parents, level = level, []
        for (path, text, reach), following in zip(parents, logits[:, -1].double().softmax(-1), strict=True):
            if text in language:
                odds[text] += reach * float(following[tokenizer.eos_token_id])
            level += [
                ((*path, token), text + piece, reach * float(following[token]))
                for token, piece in useful
                if any(whole.startswith(text + piece) for whole in language)
            ]
    return {text: probability / odds.total() for text, probability in odds.items()}


def frequencies(outcomes):
    return {outcome: count / len(outcomes) for outcome, count in Counter(outcomes).items()}


def total_variation(first, second):
    return sum(abs(first.get(key, 0) - second.get(key, 0)) for key in {*first, *second}) / 2
