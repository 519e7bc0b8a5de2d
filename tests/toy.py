"""A toy language model whose whole distribution can be enumerated, and a driver that needs no engine."""

import math
import zlib
from collections import Counter
from functools import cache

import numpy as np
import torch
from scipy import stats
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.decode import decode
from endpoint.decoding.task import Task
from endpoint.engine.device.torch_sampler import TorchSampler
from endpoint.engine.sampler import HostSampler
from endpoint.events import Started, collect
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request import Sampling
from endpoint.request.constraint import parse_constraint
from endpoint.settings import Settings

END = 0
SAMPLERS = {"numpy": HostSampler(), "torch": TorchSampler()}


class Toy:
    def __init__(self, pieces, spread=1.0, sampler="numpy"):
        self._sampler = SAMPLERS[sampler]
        self.pieces, self.spread, self.calls = ["<end>", *pieces], spread, 0
        backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(self.pieces)}, []))
        backend.decoder = decoders.ByteLevel()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
        self.vocabulary = Vocabulary(self.tokenizer, len(self.pieces), [END])
        self.grammars = GrammarCache(self.vocabulary, Settings())
        self.logits = cache(self._logits)
        self._row = cache(lambda path: self._sampler.rows(torch.from_numpy(self.logits(path))[None])[0])

    def _logits(self, path):
        rng = np.random.default_rng(zlib.crc32(bytes(path)))
        return (self.spread * rng.normal(size=len(self.pieces))).astype(np.float32)

    def odds(self, path, temperature=1.0, top_k=None):
        weights = np.exp(self.logits(path).astype(np.float64) / temperature)
        if top_k:
            weights[np.argsort(-weights)[top_k:]] = 0
        return weights / weights.sum()

    def truth(self, language, max_tokens, **warpers):
        """P(text) for each text of `language`, over every tokenization and with the end token."""
        found, prefixes = Counter(), {text[:end] for text in language for end in range(len(text) + 1)}

        def visit(path, text, probability):
            odds = self.odds(path, **warpers)
            if text in language and probability * odds[END]:
                found[text] += probability * odds[END]
            for token, piece in enumerate(self.pieces):
                if token != END and text + piece in prefixes and len(path) + 1 < max_tokens:
                    visit((*path, token), text + piece, probability * odds[token])

        visit((), "", 1.0)
        return found

    def task(self, grammar, alignment, n, **options):
        defaults = {"sampling": Sampling(do_sample=True), "max_new_tokens": 8, "seed": 0, "width": 16}
        defaults |= {"max_attempts": 1000 + 100 * n, "particles": max(16, n)}
        compiled = self.grammars.get(parse_constraint(grammar))
        return Task(self.vocabulary, (1,), grammar=compiled, alignment=alignment, n=n, **defaults | options)

    def sample(self, grammar, alignment, n, trie=None, **options):
        events = [Started(prompt_tokens=1, seed=0)]
        trie = None if alignment == "mask" else trie or Trie()
        self.drive(decode(self.task(grammar, alignment, n, **options), trie, events.append))
        return collect(events)[0]

    def answer(self, questions):
        asked = [(each, self._row(tuple(each.path))) for each in questions if each.answer is None]
        self.calls += len({question.path for question, _ in asked})
        self._sampler.answer(asked)

    def drive(self, decoder, steps=math.inf):
        """Returns the decoder's result, if it ends within `steps`."""
        try:
            questions = next(decoder)
            while steps > 0:
                steps -= 1
                self.answer(questions)
                questions = next(decoder)
        except StopIteration as stop:
            return stop.value


def texts(reply):
    return [sample.finished.generated_text for sample in reply.samples]


def distance(samples, truth):
    """Total variation between the samples and the normalised truth."""
    counts, total = Counter(samples), sum(truth.values())
    return (
        sum(abs(counts[text] / len(samples) - truth.get(text, 0) / total) for text in {*counts, *truth}) / 2
    )


def fit(samples, truth):
    """The p-value of a chi-squared test. Texts expected fewer than five times share a bin."""
    counts, scale = Counter(samples), len(samples) / sum(truth.values())
    if counts.keys() - truth.keys():
        return 0.0
    bins = [[text] for text in truth if truth[text] * scale >= 5]
    bins += filter(None, [[text for text in truth if truth[text] * scale < 5]])
    seen = [sum(counts[text] for text in group) for group in bins]
    return stats.chisquare(seen, [sum(truth[text] for text in group) * scale for group in bins]).pvalue
