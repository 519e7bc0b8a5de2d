"""The grammar mask and ASAp as logits processors, for `model.generate`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endpoint.decoding.aligned.trie import Cursor, Trie
from endpoint.decoding.logits import IMPOSSIBLE, Mask, only
from endpoint.decoding.reference import LegalOdds, steered
from endpoint.errors import RequestError
from endpoint.grammar.grammar import GrammarCache
from endpoint.grammar.json_schema.source import Source
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import parse_constraint
from endpoint.settings import Settings

_Tokens = tuple[int, ...]


@lru_cache(maxsize=4)
def _grammars(tokenizer: Any, size: int, end_tokens: frozenset[int]) -> GrammarCache:
    return GrammarCache(Vocabulary(tokenizer, size, end_tokens), Settings())


@dataclass
class _FollowedRow:
    prompt: _Tokens
    path: _Tokens
    # None once the row has ended, or beam search has carried it out of the grammar.
    matcher: Matcher | None
    allowed: Mask | None = None


class GrammarLogitsProcessor:
    """Masks the tokens that the grammar forbids. The ids of the first call are the prompt.

    `grammar` is any value that the handler takes. Give `eos_token_id` if the model ends on other tokens
    than the tokenizer's own, and `quote_from` if the grammar is a schema with quotes. A call that does not
    continue the last one starts a new generation.
    """

    def __init__(
        self,
        grammar: object,
        tokenizer: Any,
        eos_token_id: int | Iterable[int] | None = None,
        *,
        quote_from: str | None = None,
    ) -> None:
        ends = tokenizer.eos_token_id if eos_token_id is None else eos_token_id
        if ends is None:
            raise RequestError("eos_token_id", "the tokenizer has no end token; pass the model's")
        self._ends = frozenset([ends] if isinstance(ends, int) else ends)
        self._grammar = None
        if constraint := parse_constraint(grammar):
            grammars = _grammars(tokenizer, len(tokenizer), self._ends)
            self._grammar = grammars.get(constraint)
            if self._grammar.schema and self._grammar.schema.has_quotes:
                if quote_from is None:
                    raise RequestError("quote_from", "is needed for the schema's quotes; pass their source")
                self._grammar = grammars.quoting(constraint, Source(quote_from), self._grammar)
        self._rows: list[_FollowedRow] = []

    def reset(self) -> None:
        """Treats the ids of the next call as a new prompt."""
        self._rows = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._grammar is None:
            return scores
        self._follow(input_ids, scores.shape[-1])
        allowed = np.stack([row.allowed for row in self._rows if row.allowed is not None])
        return scores.masked_fill(~torch.from_numpy(allowed).to(scores.device), -torch.inf)

    def _follow(self, input_ids: Tensor, width: int) -> None:
        assert self._grammar is not None
        everything = [tuple(ids) for ids in input_ids.tolist()]
        last = {row.prompt + row.path: row for row in self._rows}
        rows = [self._continued(ids, last) for ids in everything]
        # Ids that jump ahead to text outside the grammar are a new, longer prompt. Ids that leave the grammar
        # by one token are a wrong draft or a finished row.
        stepped = all(ids[:-1] in last for ids in everything)
        if None in rows or not (stepped or any(row and row.matcher for row in rows)):
            self.reset()
            rows = [_FollowedRow(ids, (), self._grammar.matcher()) for ids in everything]
        self._rows = [row for row in rows if row]
        for row in self._rows:
            row.allowed = np.zeros(width, dtype=np.bool_)
            if row.matcher is None:
                row.allowed[[token for token in self._ends if token < width]] = True
            else:
                known = row.matcher.allowed()[:width]
                row.allowed[: len(known)] = known
            if not row.allowed.any():
                raise RequestError(
                    "grammar", "needs text that this model has no token for; allow other characters"
                )

    def _continued(self, ids: _Tokens, last: dict[_Tokens, _FollowedRow]) -> _FollowedRow | None:
        assert self._grammar is not None
        if parent := last.get(ids[:-1]):
            new = ids[-1:]
            matcher = parent.matcher.copy() if parent.matcher else None
        elif parent := next((row for row in self._rows if ids[: len(row.prompt)] == row.prompt), None):
            # Assisted decoding goes back, or ahead by several tokens.
            new = ids[len(parent.prompt) :]
            matcher = self._grammar.matcher()
        else:
            return None
        try:
            for token in new:
                if matcher is None or token in self._ends:
                    matcher = None
                    break
                matcher.consume(token)
        except RequestError:
            matcher = None
        return _FollowedRow(parent.prompt, ids[len(parent.prompt) :], matcher)


class AlignedLogitsProcessor(GrammarLogitsProcessor):
    """ASAp: masks, and weighs each token by what earlier samples showed about where it leads.

    It learns for each prompt apart, up to `max_bytes`. Sample with `do_sample=True, top_k=0` and no other
    warper: `generate` applies those after this processor, where they would distort its weights.
    """

    def __init__(
        self,
        grammar: object,
        tokenizer: Any,
        eos_token_id: int | Iterable[int] | None = None,
        max_bytes: int = 256 * 2**20,
        *,
        quote_from: str | None = None,
    ) -> None:
        super().__init__(grammar, tokenizer, eos_token_id, quote_from=quote_from)
        self._room = max_bytes
        self._tries: dict[_Tokens, Trie] = {}
        # For each row of the last call, its place in the trie and its legal tokens' log-probabilities.
        self._places: dict[_Tokens, tuple[Cursor, LegalOdds]] = {}

    def reset(self) -> None:
        """Starts a new sample, and keeps what was learned."""
        for cursor, _ in self._places.values():
            cursor.settle()
        self._places = {}
        super().reset()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._grammar is None:
            return scores
        self._follow(input_ids, scores.shape[-1])
        before = self._places
        self._places = {}
        weights = torch.log_softmax(scores.detach().float(), -1).cpu().numpy()
        for row, logprobs in zip(self._rows, weights, strict=True):
            assert row.allowed is not None
            ids = row.prompt + row.path
            legal = LegalOdds(only(logprobs, row.allowed), float)
            logprobs[:] = legal.vector
            if not row.path:
                cursor = Cursor(self._tries.setdefault(row.prompt, Trie(self._claim)))
            elif row.matcher and ids[:-1] in before:
                parent, parents_odds = before[ids[:-1]]
                cursor = parent.fork()
                cursor.take(ids[-1], parents_odds)
            else:
                continue
            cursor.observe(legal)
            self._places[ids] = cursor, legal
            if (aligned := steered(legal.vector, cursor.weighted(None))).max() > IMPOSSIBLE:
                logprobs[:] = aligned
        continued = {ids[:-1] for ids in self._places}
        for ids in before.keys() - continued:
            before[ids][0].settle()
        return torch.from_numpy(weights).to(scores.device, scores.dtype)

    def _claim(self, size: int) -> bool:
        self._room -= size
        return self._room >= 0
