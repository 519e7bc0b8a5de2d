"""Judging a grammar by what its masks allow, which is all that a model ever sees of it."""

import gc
import json
import time
from contextlib import contextmanager
from functools import cache

import numpy as np

from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.json_schema.compile import Schema
from endpoint.grammar.limits import Budget
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import parse_constraint
from endpoint.settings import Settings
from tests import tiny

END = 2
TOKENIZER = tiny.make_tokenizer()
VOCABULARY = Vocabulary(TOKENIZER, len(TOKENIZER), [END])
_SHORT = np.array([len(piece) == 1 and piece.isascii() for piece in VOCABULARY.pieces])
_CLOSING = np.array([piece in (b'"', b"}", b"]", b",") for piece in VOCABULARY.pieces])


@cache
def _grammars(**settings):
    return GrammarCache(VOCABULARY, Settings(**settings))


def compiled(value, kind="ebnf", **settings):
    return _grammars(**settings).get(parse_constraint({"type": kind, "value": value}))


def schema_of(value):
    return Schema(json.dumps(value), Settings(), Budget(Settings()))


@contextmanager
def cpu_time_under(seconds):
    """Without collections, whose cost depends on what earlier tests left and not on the code under test."""
    gc.disable()
    try:
        started = time.thread_time()
        yield
        assert time.thread_time() - started < seconds
    finally:
        gc.enable()


def passes(grammar, text, tokenizer=TOKENIZER, end=END):
    matcher = grammar.matcher()
    for token in tokenizer.encode(text, add_special_tokens=False):
        if not matcher.allowed()[token]:
            return False
        matcher.consume(token)
    return bool(matcher.allowed()[end])


def wander(grammar, chance, limit=150):
    """A random whole text that the masks allow, or None if it grew too long. A dead end raises."""
    matcher, text = grammar.matcher(), b""
    for _ in range(limit):
        mask = matcher.allowed()
        for narrower, odds in ((_SHORT, 0.9), (_CLOSING, 0.4)):
            if (mask & narrower).any() and chance.random() < odds:
                mask &= narrower
        token = int(chance.choice(np.flatnonzero(mask)))
        if token == END or (matcher.complete and chance.random() < 0.3):
            return text.decode()
        matcher.consume(token)
        text += VOCABULARY.pieces[token]
    return None
