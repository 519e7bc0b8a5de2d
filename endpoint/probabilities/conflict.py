"""Warning that the grammar rules out what the model was about to write.

Masking always gives valid text, even where the model has no opinion on it, as when a fine-tune that answers
in JSON is given bare labels. Such an answer looks like any other, and is little better than a guess.
"""

import json
import math

from endpoint.decoding.protocol import Decoder, ask, ask_all
from endpoint.decoding.questions import Score
from endpoint.decoding.sample import SampledToken, SampleState
from endpoint.decoding.task import Task
from endpoint.decoding.tokens import TokenPath
from endpoint.json_text import scalars_of
from endpoint.probabilities.offsets import token_offsets

# In a conflict, all the allowed tokens together have less probability than this.
LITTLE = 0.01
_LOG_LITTLE = math.log(LITTLE)
# And one forbidden token has more than this. A model that is merely unsure loses little to a mask.
_SURE = 0.5
# This is what a token gets by chance in a large vocabulary. Below it, even an unsure model is overruled.
_CHANCE = 1e-5
_MOST_EXAMINED = 3
_WANTED_TOKENS = 8
_SHOWN_CHARACTERS = 30


class ConflictReview:
    """Looks at the first sample of a request that is suspect. One warning says all there is to say."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._is_done = False

    def __call__(self, sample: SampleState) -> Decoder[None]:
        if self._is_done:
            return
        suspects = [place for place, step in enumerate(sample.steps) if _least_legal_mass(step) < _LOG_LITTLE]
        if not suspects:
            return
        # The earliest comes first, because after it the model goes on from text that is not its own.
        for place in self._that_matter(sample, suspects)[:_MOST_EXAMINED]:
            self._is_done = True
            if (yield from self.examine(sample, place)):
                return

    def examine(self, sample: SampleState, place: int) -> Decoder[bool]:
        """Warns, and returns True, if there is a conflict at the sample's token number `place`."""
        task = self._task
        before = SampleState(task)
        for step in sample.steps[:place]:
            before.push(step.token)
        legal, free = yield from ask_all(
            [
                Score(path=before.path, mask=before.allowed(), is_start=not place),
                Score(path=before.path, mask=task.drawable, top=1, is_start=not place),
            ]
        )
        [(favourite, logprob)] = free.top
        is_sure = logprob >= math.log(_SURE)
        if legal.mass >= math.log(LITTLE if is_sure else _CHANCE):
            return False
        if task.json and _ends_the_same_string(task.vocabulary.pieces[favourite], sample, before):
            return False
        wanted = yield from self._continuation(before.path, favourite)
        where = f"after {_quoted(before.text[-_SHOWN_CHARACTERS:])}" if before.text else "at the start"
        wish = f"to write {_quoted(wanted)}" if wanted else "to end its reply"
        sample.warnings.append(
            f"grammar: the model hardly writes this language: {where} it wanted {wish}, and gave all that "
            f"the grammar allows a probability of {math.exp(legal.mass):.1g}. The answer may be a guess; "
            "use a grammar like the model's own replies, or describe the format in the prompt"
        )
        return True

    def _that_matter(self, sample: SampleState, places: list[int]) -> list[int]:
        """The steps where being overruled changes what the answer says, and not just how it is laid out."""
        offsets = token_offsets(self._task, sample)
        text = sample.text.encode()
        # A model that would go on after a whole answer has given that answer.
        places = [place for place in places if offsets[place] < len(text)]
        if self._task.json:
            # Code fences, other names for keys and quotes around numbers are what a schema is there to mend.
            strings = [each for each in scalars_of(text) if text.startswith(b'"', each.start)]
            return [
                place for place in places if any(each.start < offsets[place] < each.end for each in strings)
            ]
        if text.lstrip().startswith((b"{", b"[")):
            return []
        # Further on, a grammar often dictates words of its own, which no model would have guessed.
        return [place for place in places if offsets[place] == 0]

    def _continuation(self, path: TokenPath, token: int) -> Decoder[str]:
        """What greedy decoding without the grammar would write, from `token` on."""
        task = self._task
        # The path and the prompt must stay within the context, which the budget is known to fit.
        room = task.max_new_tokens - (len(path) - len(task.start))
        tokens = [token]
        while tokens[-1] not in task.ending_tokens and len(tokens) < min(room, _WANTED_TOKENS):
            scores = yield from ask(Score(path=path.then(*tokens), mask=task.drawable, top=1))
            tokens.append(scores.top[0][0])
        pieces = [task.vocabulary.pieces[each] for each in tokens if each not in task.ending_tokens]
        return b"".join(pieces).decode(errors="replace")


def _least_legal_mass(step: SampledToken) -> float:
    """The log-probability of a step's allowed tokens, or a lower bound on it. Zero if it is not known."""
    if step.record is not None:
        return step.record.legal_mass
    return step.logprob or 0.0


def _ends_the_same_string(piece: bytes, sample: SampleState, before: SampleState) -> bool:
    """A model that would close a string as the sample does, and then add a key, has had its say."""
    text, quote, _ = piece.partition(b'"')
    return bool(quote) and sample.data.startswith(before.data + text + quote)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if "'" in text or not text.isprintable() else f"'{text}'"
