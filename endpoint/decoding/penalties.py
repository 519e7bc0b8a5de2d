"""What changes a token's score before any mask or temperature, as transformers' logits processors do."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from endpoint.decoding.logits import IMPOSSIBLE, Floats, Ids
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request import Sampling

# What a checkpoint asks of its free text. A grammar has to repeat its keys, and may need a banned word.
FOR_FREE_TEXT = (
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    *("min_new_tokens", "min_length", "forced_bos_token_id"),
)
# Far above any logit, and far enough below float32's limit to be divided by a penalty.
_CERTAIN = 1e30


class Biases(NamedTuple):
    """What to add to some tokens' logits. A token may be named more than once."""

    tokens: Ids
    values: NDArray[np.float32]


class Penalties:
    def __init__(
        self,
        vocabulary: Vocabulary,
        given: Sampling,
        checkpoint: Sampling,
        *,
        prompt: tuple[int, ...],
        decoder_start: int | None,
        start: int,
        end_ids: Ids,
    ) -> None:
        """`checkpoint` fills in what `given` leaves open. `start` tokens came before `given` took effect."""
        stated = {name: getattr(checkpoint, name) for name in FOR_FREE_TEXT if getattr(given, name) is None}
        self.options = options = replace(given, **stated)
        self._vocabulary = vocabulary
        self._prompt = prompt
        # An encoder-decoder's output does not go on from its prompt.
        self._context = prompt if decoder_start is None else (decoder_start,)
        self._end_ids = end_ids
        if given.min_new_tokens is not None:
            self._shortest = start + given.min_new_tokens
        elif options.min_new_tokens is not None:
            self._shortest = options.min_new_tokens
        else:
            self._shortest = (options.min_length or 0) - len(self._context)
        self._forced_first = options.forced_bos_token_id if len(self._context) == 1 else None
        self._by_prefix = _by_prefix(
            vocabulary.size, vocabulary.end_tokens, options.sequence_bias or (), options.bad_words_ids or ()
        )
        self._prefix_lengths = sorted(set(map(len, self._by_prefix)) - {0})
        self.repetition = options.repetition_penalty or 1
        # Whether a token is penalized for having occurred.
        self.counts = bool(self.repetition != 1 or options.frequency_penalty or options.presence_penalty)
        self._looks_back = bool(
            self._prefix_lengths or options.no_repeat_ngram_size or options.encoder_no_repeat_ngram_size
        )
        self.needs_output = self.counts or self._looks_back

    @cached_property
    def seen_before(self) -> Ids:
        """The distinct tokens before the output that the repetition penalty applies to."""
        ids = np.unique(self._context_ids) if self.repetition != 1 else np.zeros(0, np.intp)
        return ids[ids < self._vocabulary.size]

    def biases(self, length: int, output: Ids | None) -> list[Biases]:
        """After `length` generated tokens, which `output` holds if `needs_output`."""
        found = list(self._always)
        if length < self._shortest:
            found.append(self._each(self._end_ids, IMPOSSIBLE))
        if self._forced_first is not None and not length:
            found.append(self._each([self._forced_first], _CERTAIN))
        if self.options.begin_suppress_tokens and length == int(self._forced_first is not None):
            found.append(self._each(self.options.begin_suppress_tokens, IMPOSSIBLE))
        if self._looks_back:
            assert output is not None
            found += self._after(np.concatenate([self._context_ids, output]))
        return found

    def apply(self, logits: Floats, length: int, output: Ids | None) -> Floats:
        """A copy of `logits`, after the biases and then the penalties."""
        scores = logits.copy()
        for tokens, values in self.biases(length, output):
            np.add.at(scores, tokens, values)
        if output is None:
            return scores
        if self.repetition != 1:
            seen = np.concatenate([self.seen_before, output])
            before, penalty = scores[seen], np.float32(self.repetition)
            scores[seen] = np.where(before < 0, before * penalty, before / penalty)
        frequency, presence = self.options.frequency_penalty or 0, self.options.presence_penalty or 0
        if frequency or presence:
            seen, counts = np.unique(output, return_counts=True)
            scores[seen] -= counts * frequency + presence
        return scores

    @cached_property
    def _context_ids(self) -> Ids:
        return np.array(self._context, np.intp)

    @cached_property
    def _prompt_ids(self) -> Ids:
        return np.array(self._prompt, np.intp)

    @cached_property
    def _always(self) -> list[Biases]:
        found = [
            _biases(self.options.logit_bias),
            self._each(np.flatnonzero(~self._vocabulary.drawable), IMPOSSIBLE),
            self._each(self.options.suppress_tokens or (), IMPOSSIBLE),
            self._by_prefix.get((), _biases(())),
        ]
        return [each for each in found if len(each.tokens)]

    def _after(self, ids: Ids) -> list[Biases]:
        endings = (tuple(ids[-length:].tolist()) for length in self._prefix_lengths if length <= len(ids))
        found = [self._by_prefix[ending] for ending in endings if ending in self._by_prefix]
        if size := self.options.no_repeat_ngram_size:
            found.append(self._each(_completing(ids, ids, size), IMPOSSIBLE))
        if size := self.options.encoder_no_repeat_ngram_size:
            found.append(self._each(_completing(ids, self._prompt_ids, size), IMPOSSIBLE))
        return found

    def _each(self, tokens: Ids | Iterable[int], value: float) -> Biases:
        """A prompt may hold tokens, such as an image's, that have no logit."""
        ids = np.asarray(tokens, np.intp)
        ids = ids[ids < self._vocabulary.size]
        return Biases(ids, np.full(len(ids), value, np.float32))


def _biases(pairs: Iterable[tuple[int, float]]) -> Biases:
    table = np.array(list(pairs)).reshape(-1, 2)
    return Biases(table[:, 0].astype(np.intp), table[:, 1].astype(np.float32))


@lru_cache(maxsize=16)
def _by_prefix(
    size: int,
    end_tokens: frozenset[int],
    biased: tuple[tuple[tuple[int, ...], float], ...],
    bad_words: tuple[tuple[int, ...], ...],
) -> dict[tuple[int, ...], Biases]:
    """The last token of each sequence, under the tokens before it. An end token alone is no bad word."""
    banned = {word: IMPOSSIBLE for word in bad_words if len(word) > 1 or word[0] not in end_tokens}
    groups = defaultdict(list)
    for sequence, bias in (dict(biased) | banned).items():
        if sequence[-1] < size:
            groups[sequence[:-1]].append((sequence[-1], bias))
    return {prefix: _biases(pairs) for prefix, pairs in groups.items()}


def _completing(ids: Ids, source: Ids, size: int) -> Ids:
    """The tokens that would make `ids` end in an n-gram of `source`."""
    if size > min(len(ids) + 1, len(source)):
        return source[:0]
    places = np.arange(size - 1, len(source))
    for back in range(1, size):
        places = places[source[places - back] == ids[-back]]
        if not len(places):
            break
    return source[places]
