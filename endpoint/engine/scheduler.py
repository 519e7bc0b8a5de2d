"""Which tokens run in a step. No tensors here."""

import itertools
import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from endpoint.decoding.questions import Question, Score, ScorePrompt
from endpoint.decoding.tokens import TokenPath
from endpoint.engine.job import Job
from endpoint.engine.prefixes import PrefixTree, Sequence

# Rows that would compute this many of the same tokens wait for the first of them instead.
_WORTH_SHARING = 16
# A newcomer leaves each running row this many slots to grow into, or they would push each other out in turn.
_ROOM_TO_GROW = 8
# Scoring a prompt takes a row of logits for each token, so fewer of them fit a step.
_SCORED_PER_STEP = 256
# A path is looked for this far back among a job's sequences. Forced and drafted tokens come several at once.
_LONGEST_JUMP = 64


# The paths to run, each with how many of the paths just before it are served along with it.
Chains = dict[TokenPath, int]


@dataclass(slots=True)
class Row:
    """The next `count` tokens of a sequence, on the way to the logits that `question` needs."""

    job: Job
    question: Question[Any]
    sequence: Sequence
    count: int
    # How many of the last tokens get logits. A chunk of a prompt has one too, which shows a NaN.
    logit_rows: int = 1
    # The drafted tokens, which are the last of `count`.
    draft: tuple[int, ...] = ()
    # How many of the paths just before the question's get their logits from this row too.
    chain: int = 0
    # The question is answered, and this is its token, which the decoder has yet to take.
    is_ahead: bool = False

    @property
    def end(self) -> int:
        return self.sequence.cached + self.count

    @property
    def is_last_chunk(self) -> bool:
        return self.sequence.cached + self.count == len(self.sequence.tokens)

    @property
    def has_images(self) -> bool:
        return self.sequence.cached < self.job.prompt.media_end


class Scheduler:
    """Slots are taken as tokens come. A sequence that finds none gives up its own and waits its turn."""

    def __init__(self, tree: PrefixTree, *, max_rows: int, chunk: int, draft_tokens: int) -> None:
        self._tree = tree
        self._max_rows = max_rows
        self._chunk = chunk
        self._draft_tokens = draft_tokens
        self._sequences: dict[Job, dict[TokenPath, Sequence]] = {}
        self.reused_tokens = 0
        self.drafted_tokens = 0
        self.accepted_draft_tokens = 0

    def release(self, job: Job) -> None:
        for sequence in self._sequences.pop(job, {}).values():
            self._tree.release(sequence)

    def plan(self, jobs: list[Job], ahead: list[Job]) -> list[Row]:
        """The rows of one step. Earlier jobs come first. Those in `ahead` run the tokens that they drew."""
        rows: list[Row] = []
        for job in ahead:
            self._run_ahead(job, rows)
        skipped = set(ahead)
        chains = {job: _chains(job) for job in jobs if job not in skipped}
        for job, paths in chains.items():
            self._follow(job, paths)
        rows = self._choose_rows(chains, rows)
        # Extra tokens are nearly free only while the whole pass is small.
        room = self._draft_tokens + 1 - sum(row.count for row in rows)
        if ahead or not rows or room < len(rows):
            return rows
        for row in rows:
            self._add_draft(row, room // len(rows))
        return [row for row in rows if not row.job.done]

    def may_run_ahead(self, jobs: list[Job]) -> bool:
        """Not if rows or slots are short, nor in a pass small enough for drafts: they need the decoder."""
        rows = sum([len(job.wanted) for job in jobs])
        has_room = rows <= self._max_rows and self._tree.available >= _ROOM_TO_GROW * rows
        return has_room and 2 * rows > self._draft_tokens + 1

    def catch_up(self, row: Row) -> TokenPath | None:
        """The path of a row that ran ahead, if its job has now asked for it. If not, it was a wrong draft."""
        job, before = row.job, row.question.path
        token = row.sequence.tokens[-1]
        sequences = self._sequences[job]
        for path in job.missing:
            if path.last == token and path.parent == before and path not in sequences:
                sequences[path] = sequences.pop(before)
                return path
        self.drafted_tokens += 1
        return None

    def _run_ahead(self, job: Job, rows: list[Row]) -> None:
        sequences = self._sequences.get(job, {})
        for question in job.questions:
            sequence, length = sequences.get(question.path), len(job.prompt.ids) + len(question.path)
            # It may have made way for others, or still hold a draft.
            if sequence and sequence.cached == len(sequence.tokens) == length:
                assert question.answer is not None
                sequence.tokens.append(question.answer.token)
                self._tree.allocate(sequence)
                rows.append(Row(job, question, sequence, 1, is_ahead=True))

    def _choose_rows(self, chains: dict[Job, Chains], rows: list[Row]) -> list[Row]:
        prefill_left = self._chunk
        scoring_left = _SCORED_PER_STEP
        admitting = True
        starts: set[Hashable] = set()
        for job, path in _in_turn(chains):
            if len(rows) >= self._max_rows:
                break
            sequence, question = self._sequences[job][path], job.wanted[path]
            scores_prompt = isinstance(question, ScorePrompt)
            is_new = not sequence.slots
            if (is_new and not admitting) or (scores_prompt and scoring_left <= 0):
                continue
            # A cached token has no logits, so reuse ends at the first token whose logits are needed.
            first_needed = len(sequence.tokens) - 1 - chains[job][path]
            if isinstance(question, ScorePrompt):
                first_needed = len(question.so_far) - 1
            reused = self._reuse(job, sequence, first_needed)
            count = len(sequence.tokens) - sequence.cached
            is_long = first_needed - sequence.cached >= _WORTH_SHARING
            if is_long:
                start = sequence.link(), *sequence.tokens[sequence.cached : sequence.cached + _WORTH_SHARING]
                if prefill_left <= 0 or start in starts:
                    self.reused_tokens += reused
                    continue
                starts.add(start)
            if not self._tree.allocate(sequence, _ROOM_TO_GROW * len(rows) if reused or is_new else 0):
                if rows:
                    self._tree.release(sequence)
                    admitting = False
                    continue
                self._make_room(sequence)
            self.reused_tokens += reused
            if job.cached_tokens is None:
                job.cached_tokens = min(sequence.cached, len(job.prompt.ids))
            row = Row(job, question, sequence, count)
            if row.has_images:
                row.count = len(job.prompt.ids)  # Images go through the model with their whole prompt.
            elif is_long and prefill_left <= first_needed - sequence.cached:
                row.count = prefill_left
            elif scores_prompt:
                row.count = min(count, first_needed - sequence.cached + min(scoring_left, self._chunk))
            row.logit_rows = max(1, row.end - first_needed)
            if scores_prompt:
                scoring_left -= row.logit_rows
            else:
                row.chain = row.logit_rows - 1
            prefill_left -= row.count - 1
            rows.append(row)
        return rows

    def _reuse(self, job: Job, sequence: Sequence, up_to: int) -> int:
        if sequence.cached > up_to:
            self._tree.release(sequence, keep=up_to)
        reused = self._tree.reuse(sequence, up_to)
        if sequence.cached >= job.prompt.media_end:
            return reused
        self._tree.release(sequence)
        return 0

    def _add_draft(self, row: Row, room: int) -> None:
        speculator = row.question.speculator
        if speculator is None or len(row.job.wanted) != 1 or not row.is_last_chunk or row.has_images:
            return
        limit = min(room, self._tree.available)
        row.draft = row.job.find_masks(partial(speculator.draft, row.question, limit)) or ()
        row.count += len(row.draft)
        row.logit_rows += len(row.draft)
        row.sequence.tokens += row.draft
        self._tree.allocate(row.sequence)
        self.drafted_tokens += len(row.draft)

    def _follow(self, job: Job, chains: Chains) -> None:
        """Matches the job's sequences to the paths it now wants."""
        old = self._sequences.get(job, {})
        new = {path: old.pop(path) for path in job.wanted if path in old}
        for path in [*chains, *job.wanted]:
            if old and path not in new and (sequence := self._continue(job, path, old)):
                new[path] = sequence
        for path in chains:
            end = len(job.prompt.ids) + len(path)
            if (sequence := new.get(path)) is None:
                namespace = job.adapter, job.prompt.media_digest, job.cache_salt
                new[path] = Sequence(namespace, [*job.prompt.ids, *path])
            elif len(sequence.tokens) > end:
                # A later sample wants a path whose sequence has been run on into a draft.
                del sequence.tokens[end:]
                self._tree.release(sequence, keep=end - 1)
        for sequence in old.values():
            self._tree.release(sequence)
        self._sequences[job] = new

    def _continue(self, job: Job, path: TokenPath, old: dict[TokenPath, Sequence]) -> Sequence | None:
        """Takes the sequence in `old` that `path` goes on from, and drops its wrongly drafted tokens."""
        earlier = path
        for _ in range(min(len(path), _LONGEST_JUMP + self._draft_tokens) if old else 0):
            earlier = earlier.parent
            if sequence := old.pop(earlier, None):
                break
        else:
            return None
        known = len(job.prompt.ids) + len(earlier)
        added = path.after(len(earlier))
        if draft := sequence.tokens[known:]:
            accepted = len(list(itertools.takewhile(bool, map(operator.eq, draft, added))))
            self.accepted_draft_tokens += accepted
            # The last token has to run again, because its logits are wanted.
            self._tree.release(sequence, keep=known + min(accepted, len(added) - 1))
        sequence.tokens[known:] = added
        return sequence

    def _make_room(self, first: Sequence) -> None:
        """The oldest sequence always runs: the pool holds any one sequence, so the others can make way."""
        for sequences in reversed(self._sequences.values()):
            for sequence in reversed(sequences.values()):
                if sequence is not first:
                    self._tree.release(sequence)
                    if self._tree.allocate(first):
                        return
        raise AssertionError("a sequence is longer than the pool")


def _chains(job: Job) -> Chains:
    """Scores of paths that go on from one another token by token need only the longest to run."""
    chains = dict.fromkeys(job.missing, 0)
    if len(chains) > 1:
        scored = {path: None for path in chains if path and isinstance(job.wanted[path], Score)}
        for path in sorted(scored, key=len):
            if path.parent in scored and path.parent in chains:
                chains[path] = chains.pop(path.parent) + 1
    return chains


def _in_turn(chains: dict[Job, Chains]) -> Iterator[tuple[Job, TokenPath]]:
    """One path from each job, then a second from each, so that a large `n` cannot crowd others out."""
    queues = [(job, list(paths)) for job, paths in chains.items()]
    for turn in itertools.count():
        queues = [(job, paths) for job, paths in queues if len(paths) > turn]
        if not queues:
            return
        for job, paths in queues:
            yield job, paths[turn]
