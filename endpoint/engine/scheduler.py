"""Which tokens run in a step. No tensors here."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial

from endpoint.decoding.protocol import Guessable, Path
from endpoint.engine.job import Job
from endpoint.engine.prefixes import PrefixTree, Sequence

# Rows that would compute this many of the same tokens wait for the first of them instead.
_WORTH_SHARING = 16


@dataclass(frozen=True)
class Row:
    job: Job
    path: Path
    sequence: Sequence
    count: int
    # Guessed tokens, which are the last of `count`.
    guess: Path = ()

    @property
    def length(self) -> int:
        return self.sequence.cached + self.count

    @property
    def has_images(self) -> bool:
        return self.sequence.cached < self.job.prompt.media_end


class Scheduler:
    """Slots are taken as tokens come. A sequence that finds none gives up its own and waits its turn."""

    def __init__(self, tree: PrefixTree, *, max_rows: int, chunk: int, guesses: int) -> None:
        self._tree, self._max_rows, self._chunk = tree, max_rows, chunk
        self._guesses = guesses
        self._sequences: dict[Job, dict[Path, Sequence]] = {}
        self.reused_tokens = 0

    def release(self, job: Job) -> None:
        for sequence in self._sequences.pop(job, {}).values():
            self._tree.release(sequence)

    def plan(self, jobs: list[Job]) -> list[Row]:
        """The rows of one step, for jobs in order of arrival."""
        for job in jobs:
            self._follow(job)
        rows: list[Row] = []
        budget, admitting = self._chunk, True
        starts: set[Hashable] = set()
        for job, path in _in_turn(jobs):
            if len(rows) == self._max_rows:
                break
            sequence = self._sequences[job][path]
            if not sequence.slots and not admitting:
                continue
            reused = self._tree.reuse(sequence)
            if sequence.cached < job.prompt.media_end:
                self._tree.release(sequence)
                reused = 0
            todo = len(sequence.tokens) - sequence.cached
            if todo > _WORTH_SHARING:
                start = sequence.link(), *sequence.tokens[sequence.cached : sequence.cached + _WORTH_SHARING]
                if budget <= 0 or start in starts:
                    self.reused_tokens += reused
                    continue
                starts.add(start)
            # A newcomer leaves the running rows room to grow, or they would push each other out in turn.
            spare = 8 * len(rows) if reused or not sequence.slots else 0
            if not self._tree.allocate(sequence, spare):
                if rows:
                    self._tree.release(sequence)
                    admitting = False
                    continue
                self._make_room(sequence)
            self.reused_tokens += reused
            if sequence.cached < job.prompt.media_end:
                todo = len(job.prompt.ids)  # Images go through the model with their whole prompt.
            elif todo > _WORTH_SHARING:
                todo = min(todo, budget)
            budget -= todo - 1
            rows.append(Row(job, path, sequence, todo))
        # Extra tokens are nearly free only while the whole pass is small.
        if rows and (room := (self._guesses + 1 - sum(row.count for row in rows)) // len(rows)) > 0:
            rows = [self._with_guess(row, room) for row in rows]
        return [row for row in rows if not row.job.done]

    def _with_guess(self, row: Row, room: int) -> Row:
        sequence, alone = row.sequence, len(row.job.wanted) == 1
        if (
            not (alone and isinstance(row.path, Guessable) and row.length == len(sequence.tokens))
            or row.has_images
        ):
            return row
        guess = row.job.work(partial(row.path.guess, min(room, self._tree.available))) or ()
        sequence.tokens += guess
        self._tree.allocate(sequence)
        return Row(row.job, row.path, sequence, row.count + len(guess), guess)

    def _follow(self, job: Job) -> None:
        """Matches the job's sequences to the paths it now wants."""
        old = self._sequences.get(job, {})
        new = {path: old.pop(path) for path in job.wanted if path in old}
        for path in job.pending:
            if path not in new:
                new[path] = self._continue(job, path, old)
            elif len(new[path].tokens) > (end := len(job.prompt.ids) + len(path)) or new[path].cached == end:
                # A later sample wants a path whose sequence has been run, perhaps on into guesses.
                del new[path].tokens[end:]
                self._tree.release(new[path], keep=end - 1)
        for sequence in old.values():
            self._tree.release(sequence)
        self._sequences[job] = new

    def _continue(self, job: Job, path: Path, old: dict[Path, Sequence]) -> Sequence:
        """A sequence for `path`: one of `old` if `path` goes on from it, less its wrong guesses."""
        for known in range(len(path) - 1, max(-1, len(path) - self._guesses - 3), -1):
            if sequence := old.pop(path[:known], None):
                start, kept = len(job.prompt.ids), known
                while kept < len(path) - 1 and sequence.tokens[start + kept : start + kept + 1] == [
                    path[kept]
                ]:
                    kept += 1
                self._tree.release(sequence, keep=start + kept)
                sequence.tokens[start + kept :] = path[kept:]
                return sequence
        return Sequence((job.adapter, job.prompt.media_digest), [*job.prompt.ids, *path])

    def _make_room(self, first: Sequence) -> None:
        """The oldest sequence always runs: the pool holds any one sequence, so the others can make way."""
        for sequences in reversed(self._sequences.values()):
            for sequence in reversed(sequences.values()):
                if sequence is not first:
                    self._tree.release(sequence)
                    if self._tree.allocate(first):
                        return
        raise AssertionError("a sequence is longer than the pool")


def _in_turn(jobs: list[Job]) -> Iterator[tuple[Job, Path]]:
    """One path from each job, then a second from each, so that a large `n` cannot crowd others out."""
    turns = itertools.zip_longest(*([(job, path) for path in job.pending] for job in jobs))
    return (entry for turn in turns for entry in turn if entry is not None)
