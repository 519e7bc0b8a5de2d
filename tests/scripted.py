"""A stand-in for a model that wants to write a given text, behind the real prompts, grammars and decoders."""

import json
import math
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
from transformers import LlamaConfig

from endpoint.decoding import reference
from endpoint.decoding.aligned.trie import Trie
from endpoint.decoding.decode import decode
from endpoint.decoding.protocol import TimeUp
from endpoint.events import Ended, Started, Text, Token, ToolCall, collect
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.prepare import Capacity, Preparer
from endpoint.probabilities.fields import score_fields
from endpoint.prompt.prompt import Prompter
from endpoint.request import Request, Sampling
from endpoint.request.constraint import parse_constraint
from endpoint.request.messages import parse_messages
from endpoint.request.tools import parse_tools
from endpoint.settings import Settings

QUESTION = [{"role": "user", "content": "Go ahead."}]
SAMPLED = Sampling(do_sample=True)


class Scripted:
    def __init__(self, tokenizer, **settings):
        self.tokenizer = tokenizer
        settings = Settings(**settings)
        config = LlamaConfig(vocab_size=len(tokenizer))
        self.vocabulary = Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
        loaded = SimpleNamespace(model=SimpleNamespace(config=config), default_sampling=Sampling())
        prompter = Prompter(tokenizer, None, config, settings)
        grammars = GrammarCache(self.vocabulary, settings)
        capacity = Capacity(context_length=20_000, width=8, slots=100_000, overlaps=False)
        self.preparer = Preparer(loaded, settings, self.vocabulary, grammars, prompter, capacity)

    def prepare(self, messages=QUESTION, tools=None, choice=None, parallel=True, grammar=None, **options):
        request = Request(
            messages if isinstance(messages, str) else parse_messages(messages),
            tools=parse_tools(tools, choice, parallel),
            constraint=parse_constraint(grammar),
            **{"max_new_tokens": 1000, "seed": 0} | options,
        )
        return self.preparer.prepare(request)

    def allows(self, text, **options):
        """Whether the masks let the whole text through, as the tokenizer spells it."""
        matcher = self.prepare(**options).task.grammar.matcher()
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            if not matcher.allowed()[token]:
                return False
            matcher.consume(token)
        return matcher.complete

    def one(self, script, **options):
        (sample,) = self.reply(script, **options).samples
        return sample.finished

    def reply(self, script, steps=math.inf, **options):
        """`script` is a text, or several that are equally likely. Time is up after `steps` steps."""
        scripts = [text.encode() for text in ([script] if isinstance(script, str) else script)]
        prepared = self.prepare(**options)
        events = [Started(prompt_tokens=len(prepared.task.prompt), seed=0)]

        def answer(task, emit):
            review = partial(score_fields, task) if task.json and prepared.request.probabilities else None
            return decode(task, None if task.alignment == "mask" else Trie(), emit, review)

        decoder = prepared.decode(prepared.task, answer, events.append)
        for step, questions in enumerate(decoder):
            if step >= steps:
                with suppress(StopIteration):
                    decoder.throw(TimeUp())
                break
            for question in questions:
                if question.answer is None:
                    reference.answer(question, self._logits(scripts, question.path))
        assert [type(event) for event in events].count(Ended) == 1
        (reply,) = collect(events)
        for sample in reply.samples:
            _check_stream(events, sample)
        return reply

    def _logits(self, scripts, path):
        """It goes on from the longest end of its text that a script holds, so it recovers from a detour."""
        written = b"".join(self.vocabulary.pieces[token] for token in path)
        logits = np.zeros(self.vocabulary.size, np.float32)
        rests = [script[len(written) :] for script in scripts if script.startswith(written)]
        ends = (written[start:] for start in range(len(written)))
        if not rests and (end := next((end for end in ends if end in scripts[0]), None)):
            rests = [scripts[0].partition(end)[2]]
        for rest in rests or [b""]:
            logits[self._first_token(rest)] = 30
        return logits

    def _first_token(self, text):
        if not text:
            return self.tokenizer.eos_token_id
        if text[0] & 0xC0 == 0x80:  # The middle of a character.
            return self.vocabulary.pieces.index(text[:1])
        return self.tokenizer.encode(text[:60].decode(errors="ignore"), add_special_tokens=False)[0]


def _check_stream(events, sample):
    """The events of a sample add up to its result."""
    finished = sample.finished
    own = [event for event in events if getattr(event, "index", None) == finished.index]
    pieces = [event for event in own if isinstance(event, Token | Text)]
    assert own[-1] is finished
    assert len(sample.tokens) == finished.generated_tokens
    assert "".join(event.text for event in pieces) == finished.generated_text
    assert "".join(event.reasoning for event in pieces) == (finished.reasoning_content or "")
    deltas = [event for event in own if isinstance(event, ToolCall)]
    for call in finished.tool_calls:
        (first,) = [delta for delta in deltas if delta.id == call.id]
        assert first.name == call.name
        assert "".join(delta.arguments for delta in deltas if delta.call == first.call) == call.arguments


def calls_of(finished):
    return [(call.name, json.loads(call.arguments)) for call in finished.tool_calls]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": f"About {name}.", "parameters": parameters}
