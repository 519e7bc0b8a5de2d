"""The true odds of a small language, from plain transformers and nothing of ours."""

import re
from collections import Counter

import torch

# What `binary_len_5_0.ebnf` allows: five zeros, or five bits that start with a one.
BINARY_LANGUAGE = {"00000"} | {f"1{number:04b}" for number in range(16)}


def _next_odds(model, tokenizer, prompt):
    """A function from paths of one length to the odds of the token after each."""
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
    )
    start = tokenizer.encode(chat, add_special_tokens=False)

    @torch.no_grad()
    def after(paths):
        logits = model(torch.tensor([[*start, *path] for path in paths]), logits_to_keep=1).logits
        return logits[:, -1].double().softmax(-1)

    return after


def true_odds(model, tokenizer, prompt, language):
    """P(text | valid) for a chat prompt, over every tokenization and with the end token."""
    after = _next_odds(model, tokenizer, prompt)
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    useful = [
        (token, piece)
        for token, piece in enumerate(pieces)
        if piece and any(piece in text for text in language)
    ]
    odds, level = Counter(), [((), "", 1.0)]
    while level:
        parents, level = level, []
        for (path, text, reach), following in zip(parents, after([each[0] for each in parents]), strict=True):
            if text in language:
                odds[text] += reach * float(following[tokenizer.eos_token_id])
            level += [
                ((*path, token), text + piece, reach * float(following[token]))
                for token, piece in useful
                if any(whole.startswith(text + piece) for whole in language)
            ]
    return {text: probability / odds.total() for text, probability in odds.items()}


def opening_odds(after, pieces, labels, least=0.0):
    """P(a reply starts with the label), for labels in ASCII. Paths less likely than `least` are left out.

    `after` gives the odds of the token after each of some paths. A piece that ends the reply is None.
    """
    whole_word = r"(?:(?<!\w)|(?!\w)(?!(?<=\d)[.,]\d)(?!(?<=[^\W\d])'[^\W\d]))"
    named = "|".join(map(re.escape, sorted(filter(None, labels), key=len, reverse=True)))
    opening = re.compile(f" ?({named}){whole_word}" + r"|()\0" * ("" in labels))
    spelled = [space + label + joiner for label in labels for space in ("", " ") for joiner in ".,'"]
    undecided = {text[:end] for text in spelled for end in range(len(text) + 1)}
    odds, level = Counter(dict.fromkeys(labels, 0.0)), [((), "", 1.0)]
    while level:
        parents, level = level, []
        for (path, text, reach), following in zip(parents, after([each[0] for each in parents]), strict=True):
            for token, (piece, step) in enumerate(zip(pieces, following.tolist(), strict=False)):
                longer = text + ("\0" if piece is None else piece)
                if piece and longer in undecided:
                    level += [((*path, token), longer, reach * step)] * (reach * step > least)
                elif found := opening.match(longer):
                    odds[found[1] or ""] += reach * step
    return odds


def true_choice_odds(model, tokenizer, prompt, labels, least=0.0):
    """P(the reply starts with this label | it starts with one), over every tokenization."""
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    for token, name in enumerate(tokenizer.convert_ids_to_tokens(range(len(pieces)))):
        # A byte-level vocabulary names these bytes as Latin-1 does. They begin other alphabets' letters.
        if name[0] in "\xe0\xe1" or "\xc3" <= name[0] <= "\xdf":
            pieces[token] = pieces[token].replace("\ufffd", "x", 1)
    for token in tokenizer.all_special_ids:
        pieces[token] = None
    odds = opening_odds(_next_odds(model, tokenizer, prompt), pieces, labels, least)
    return {label: probability / odds.total() for label, probability in odds.items()}


def frequencies(outcomes):
    return {outcome: count / len(outcomes) for outcome, count in Counter(outcomes).items()}


def total_variation(first, second):
    return sum(abs(first.get(key, 0) - second.get(key, 0)) for key in {*first, *second}) / 2
