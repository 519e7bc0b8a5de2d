"""Letting a model draft its quotes freely, and writing the stretches of the source that it meant.

A mask alone derails a model. If it starts "the" where the source has "The", the mask leads it on from some
other "the", or from whichever word is next likeliest. So each quote is drafted whole, under a grammar that
takes any string for it. A draft that is in the source is kept, at no cost in passes. Any other is replaced.
The sample itself takes only what its own grammar allows.
"""

import math
import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from endpoint.decoding.closing import Closer
from endpoint.decoding.mask import MaskedWalk
from endpoint.decoding.outbox import Outbox
from endpoint.decoding.protocol import Decoder, ask_all
from endpoint.decoding.questions import Outcome, Pause, Score
from endpoint.decoding.quotes.nearest import Nearest, nearest
from endpoint.decoding.quotes.strings import DELIMITER, Written, before_comma, before_opener
from endpoint.decoding.sample import SampleState
from endpoint.decoding.task import Task
from endpoint.grammar.matcher import Matcher
from endpoint.grammar.spelling import fewest_tokens, takes
from endpoint.values import shown

Found = TypeVar("Found")

# Any string may go on like this, but no quote starts so, and it cannot stand between strings. Asking the
# two grammars about it tells where a quote starts and ends in every notation.
_PROBE = b" ~\xef\xbf\xbf"
_BETWEEN_ITEMS = re.compile(rb"\s*(,\s*(<[^<>]*)?)?")
# A draft is given up once it is unlike the source, which is looked at after each run of this many tokens.
_PATIENCE = 48
# A draft that agrees with the source for this long does not do so by chance.
_TELLING_BYTES = 8
_MOST_INVENTED_ITEMS = 3
_MOST_ENDS_TRIED = 32
# With more tokens left than this, a quote is taken to leave room for the end of the reply.
_AMPLE_ROOM = 256


class QuotingWalk(MaskedWalk):
    """Offsets count bytes from the end of the sample's text."""

    def __init__(self, task: Task, outbox: Outbox, rng: np.random.Generator) -> None:
        # A walk reads ahead in its generator as far as the engine speculates, so no two may share one.
        self._seeds = rng
        super().__init__(task, outbox, self._new_rng())
        assert task.grammar is not None and task.grammar.quoting is not None
        self._source, draft_grammar = task.grammar.quoting
        self._draft_task = replace(task, grammar=draft_grammar, stop=())
        # The sample's tokens under the draft's grammar. The draft starts again from here after a change.
        self._settled = SampleState(self._draft_task)
        # The rest of the reply, once the budget has decided it.
        self._ending: tuple[int, ...] | None = None
        self._redraft([])

    def _new_rng(self) -> np.random.Generator:
        return np.random.default_rng(self._seeds.integers(2**63))

    def _redraft(self, outcomes: list[Outcome], follow: bool = True) -> None:
        """Makes these the tokens after the sample's. With `follow`, a quote that they open is drafted on."""
        self._draft = MaskedWalk(self._draft_task, self._outbox, self._new_rng(), self._settled.fork())
        # The tokens that the sample has not taken yet, each with its text, and all of that text.
        self._drafted: list[tuple[Outcome, bytes]] = []
        self._text = b""
        # Where the content of the quote that is being drafted starts.
        self._opened: int | None = None
        # The latest items of a list, if the source has nothing like them. Taken out at once, they would be
        # drafted again, so they stay until the model has written what follows.
        self._invented: list[tuple[int, int]] = []
        for outcome in outcomes:
            if self._draft.sample.reason is None:
                self._extend(outcome)
        if not follow:
            self._opened = None

    def advance(self) -> Decoder[bool]:
        has_advanced = yield from super().advance()
        if self._ending is not None:
            yield from self._end_early(self._ending)
        return has_advanced or self._ending is not None

    def draw(self) -> Decoder[Outcome | None]:
        draft = self._draft.sample
        while draft.reason is None and self._ending is None and not self._has_final_token():
            if (outcome := (yield from self._draft.draw())) is None:
                break
            if quote := self._extend(outcome):
                yield from self._mend(*quote)
            elif self._opened is not None:
                yield from self._check_progress(self._opened)
            elif self._invented:
                self._end_list()
            draft = self._draft.sample
        if draft.reason is not None and self._ending is None and (self._opened is not None or self._invented):
            yield from self._end_cut_draft()
        if self._ending is not None:
            return None
        if self._drafted and self._takes([self._drafted[0][0]]):
            outcome, piece = self._drafted.pop(0)
            self._text = self._text[len(piece) :]
            self._opened = None if self._opened is None else self._opened - len(piece)
            self._invented = [(start - len(piece), end - len(piece)) for start, end in self._invented]
            self._settled.push(outcome.token)
            return (yield from self.with_logprob(outcome))
        # Only the mask can say how the reply goes on.
        if masked := (yield from super().draw()):
            self._settled.push(masked.token)
            self._redraft([])
        return masked

    def _has_final_token(self) -> bool:
        """A quote may yet change, and an item may be left out together with its comma."""
        if self._opened is None and not self._invented:
            final = before_comma(self._text)
        else:
            start = self._invented[0][0] if self._invented else before_opener(self._text[: self._opened])
            final = before_comma(self._text[: max(start, 0)])
        return bool(self._drafted) and len(self._drafted[0][1]) <= final

    def _extend(self, outcome: Outcome) -> tuple[int, int] | None:
        """Adds a token. If it closes a quote: where the content starts, and where the closer ends."""
        draft, token = self._draft.sample, outcome.token
        assert draft.matcher is not None
        vocabulary = self._task.vocabulary
        is_marker = token in vocabulary.special and token not in self._task.ending_tokens
        piece = vocabulary.pieces[token] if is_marker else draft.matcher.text_of(token)
        cuts = [len(piece)] if is_marker else [found.end() for found in DELIMITER.finditer(piece)]
        before = draft.matcher.copy() if cuts else draft.matcher
        draft.push(token)
        offset = len(self._text)
        self._drafted.append((outcome, piece))
        self._text += piece
        closed = None
        for cut in cuts:
            if is_marker:
                was_free, is_free = before.allows_text(_PROBE), draft.matcher.allows_text(_PROBE)
            else:
                was_free, is_free = (before.allows_text(piece[:end] + _PROBE) for end in (cut - 1, cut))
            text = self._text[: offset + cut]
            if self._opened is not None:
                if not is_free:
                    closed, self._opened = (self._opened, len(text)), None
            elif is_free and not was_free and not (self.sample.data[-1:] + text).endswith(b'\\"'):
                matcher = self._after(self._spelled(text))
                self._opened = None if matcher and matcher.allows_text(_PROBE) else len(text)
        return closed

    def _check_progress(self, start: int) -> Decoder[None]:
        """Ends a draft that rambles."""
        if self._draft.sample.reason is None and len(self._drafted) % _PATIENCE == 0:
            found = yield from self._nearest(Written.at(self._text, start, None).value)
            if not found.is_meant:
                yield from self._mend(start, None)

    def _mend(self, start: int, end: int | None) -> Decoder[None]:
        """Settles the quote whose content begins at `start`. `end` is past its closer, if it has one."""
        text = self._text
        string = Written.at(text, start, end)
        opener = start - len(string.opener)
        lead = text[: self._invented[0][0] if self._invented else opener]
        tail = b"" if end is None else text[end:]
        nulls = [lead + null for null in string.nulls()]
        if string.value == "null" and self._replace(nulls, tail):
            return
        if end is not None and not self._invented and self._takes(self._spelled(text[:end])):
            yield from self._leave_room(lead, string)
            return
        found = yield from self._nearest(string.value)
        if found.is_meant:
            spellings = [string.holding(quote) for quote in self._quotes_like(found)]
            if spellings[0] in self.sample.data:
                # In a set, a part of an earlier item is not what the model meant by repeating it.
                del spellings[1:]
            texts = [lead + spelling for spelling in spellings]
            if found.wider:
                wider = [lead + string.holding(quote) for quote in found.wider]
                texts.insert(0, (yield from self._likeliest([texts[0], *wider])))
            if self._replace(texts, tail):
                yield from self._leave_room(lead, string)
                return
        elif (
            end is None
            and len(string.content) > _TELLING_BYTES
            and self._takes(self._spelled(text[: start + _TELLING_BYTES]))
        ):
            # The model did not know where to stop. The mask stops it where the source does.
            self._redraft(self._spelled(text), follow=False)
            return
        elif self._replace(nulls, tail):
            return
        if not self._takes(self._spelled(_closed(lead))):
            self._warn(
                f"the model wrote {shown(string.value)}, and the source has nothing like it that the schema "
                "allows, so it had to quote something else; let the field be null"
            )
            self._redraft(self._spelled(lead + text[opener:]), follow=False)
        elif end is None:
            self._redraft(self._spelled(_closed(lead)))
        else:
            self._invented.append((opener, end))
            self._end_list()

    def _leave_room(self, lead: bytes, string: Written) -> Decoder[None]:
        """The closer would end the reply inside this quote, with any stretch that begins like it."""
        outcomes = [outcome for outcome, _ in self._drafted]
        is_tight = self._room(outcomes) <= _AMPLE_ROOM and self._takes(outcomes)
        if is_tight and (yield from self._completed(outcomes)) is None:
            yield from self._cut_short(lead, string)

    def _end_cut_draft(self) -> Decoder[None]:
        """If no ending fits, the sample takes what it can of the draft as it is."""
        string = Written.at(self._text, len(self._text) if self._opened is None else self._opened, None)
        opener = self._invented[0][0] if self._invented else before_opener(self._text[: self._opened])
        yield from self._cut_short(self._text[:opener], string)
        self._opened, self._invented = None, []

    def _cut_short(self, lead: bytes, string: Written) -> Decoder[None]:
        """Ends the reply with the first words of the quote, or else without it."""
        value, ends = string.value, self._source.ends
        # The last word of an open draft may not be whole, so "1," is the start of 1,200 before it is a 1.
        if string.closer or (start := self._source.text.find(value)) < 0:
            start, last, is_meant, _ = yield from self._nearest(value)
            ends = ends[(ends <= last) & is_meant]
        ends = ends[(ends > start) & (bool(string.closer) | (ends < start + len(value)))]
        # Ever more words are left out, so that a long quote takes few tries.
        tried = [*(ends[-(1 << step)] for step in range(len(ends).bit_length())), *ends[:1]]
        string = replace(string, closer=b"")
        parts = [*(string.holding(self._source.text[start:end]) for end in tried), *string.nulls()]
        for text in [*(lead + part for part in parts), lead[: before_comma(lead)]]:
            if self._ending is None:
                self._ending = yield from self._completed(self._spelled(text))

    def _completed(self, outcomes: list[Outcome]) -> Decoder[tuple[int, ...] | None]:
        """Their tokens and an ending, if the budget has room for one."""
        room, matcher = self._room(outcomes), self._after(outcomes)
        if self._closer is None or matcher is None or room < 0:
            return None
        tokens = tuple(outcome.token for outcome in outcomes)
        data = self.sample.data + b"".join(self._task.vocabulary.pieces[token] for token in tokens)
        ending = yield from self._pausing(Closer(self._task).ending(matcher, data, b"", room))
        return None if ending is None else tokens + ending

    def _room(self, outcomes: list[Outcome]) -> int:
        return self._task.max_new_tokens - len(self.sample.steps) - len(outcomes)

    def _end_early(self, ending: tuple[int, ...]) -> Decoder[None]:
        self._warn(
            "max_new_tokens cut the reply, so its last quotes may be incomplete, missing or not the model's; "
            "raise it"
        )
        return super()._end_early(ending)

    def _likeliest(self, texts: list[bytes]) -> Decoder[bytes]:
        """Of those that the sample can take. If it can take none, the first."""
        task, sample = self._task, self.sample
        logprobs = {texts[0]: -math.inf}
        for text in texts:
            outcomes = self._spelled(text)
            if self._room(outcomes) >= 0 and self._takes(outcomes):
                tokens = [outcome.token for outcome in outcomes]
                steps = [
                    Score(path=sample.path.then(*tokens[:place]), tokens=[token], mask=task.drawable)
                    for place, token in enumerate(tokens)
                ]
                logprobs[text] = sum(scores.logprobs[0] for scores in (yield from ask_all(steps)))
        return max(logprobs, key=logprobs.__getitem__)

    def _end_list(self) -> None:
        """Takes the invented items out, if no further quote is going to follow them."""
        lead, tail = self._text[: self._invented[0][0]], self._text[self._invented[-1][1] :]
        if tail.lstrip().startswith(b"]"):
            text = lead[: before_comma(lead)] + tail
        elif len(self._invented) >= _MOST_INVENTED_ITEMS:
            text = _closed(lead)
        elif self._opened is not None or _BETWEEN_ITEMS.fullmatch(tail):
            return
        else:
            text = lead + tail.lstrip(b", \t\r\n")
        self._redraft(self._spelled(text))

    def _replace(self, texts: list[bytes], tail: bytes) -> bool:
        """Goes on from the first of the texts that the sample's grammar takes, if there is one."""
        for text in texts:
            if self._takes(self._spelled(text)):
                self._redraft(self._spelled(text + tail))
                return True
        return False

    def _quotes_like(self, found: Nearest) -> Iterator[str]:
        """The quote, and then those that end a little earlier or later, for the sake of a length."""
        ends = self._source.ends[self._source.ends > found.start]
        place = int(np.searchsorted(ends, found.end))
        for end in (*ends[place::-1], *ends[place + 1 : place + _MOST_ENDS_TRIED]):
            yield self._source.text[found.start : end]

    def _nearest(self, content: str) -> Decoder[Nearest]:
        return self._pausing(nearest(self._source, content))

    def _pausing(self, search: Generator[object, None, Found]) -> Decoder[Found]:
        try:
            while True:
                next(search)
                yield (Pause(path=self._draft.sample.path),)
        except StopIteration as result:
            found: Found = result.value
            return found

    def _spelled(self, text: bytes) -> list[Outcome]:
        """Tokens for `text`: the draft's own, as far as it agrees."""
        vocabulary = self._task.vocabulary
        outcomes = []
        for outcome, piece in self._drafted:
            if not text or not text.startswith(piece):
                break
            outcomes.append(outcome)
            text = text[len(piece) :]
        markers = {piece: each.token for each, piece in self._drafted if each.token in vocabulary.special}
        names = b"|".join(map(re.escape, filter(None, markers)))
        for part in filter(None, re.split(b"(%s)" % names, text) if names else [text]):
            tokens = [markers[part]] if part in markers else fewest_tokens(vocabulary, part)
            # No grammar takes -1, which stands for text that the model has no tokens for.
            outcomes += map(Outcome, tokens or [-1])
        return outcomes

    def _after(self, outcomes: list[Outcome]) -> Matcher | None:
        assert self.sample.matcher is not None
        matcher = self.sample.matcher.copy()
        ends = self._task.ending_tokens
        fits = (matcher.complete if token in ends else takes(matcher, token) for token, *_ in outcomes)
        return matcher if all(fits) else None

    def _takes(self, outcomes: list[Outcome]) -> bool:
        return self._after(outcomes) is not None

    def _warn(self, reason: str) -> None:
        if not any(warning.startswith("quotes:") for warning in self._outbox.warnings):
            self._outbox.warnings.append(f"quotes: {reason}")


def _closed(lead: bytes) -> bytes:
    """A list, ended before the item that follows `lead`."""
    return lead[: before_comma(lead)] + b"]"
