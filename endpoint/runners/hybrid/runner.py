"""The model's own forward pass, with a recurrent state for each sequence beside the pool.

A state cannot be cut back as keys and values can. So a segment starts from the nearest state that is kept,
and the tokens between that state and the segment are run again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.layers.batch import ForwardBatch, Segment, consecutive_slots
from endpoint.runners.forward import ModelForward
from endpoint.runners.hybrid.cache import HybridCache, all_states_filled, empty_layers, states_of, with_states
from endpoint.runners.hybrid.cpu_decoding import CpuDecoding
from endpoint.runners.hybrid.states import StateKey, StateStore
from endpoint.runners.runner import Runner

# A replay of this many tokens ends in a snapshot, as more sequences are likely to fork at the same place.
_LONG_REPLAY = 16
# While a sequence runs, it needs the state that it starts from and room for the next.
STATES_PER_ROW = 2


class HybridRunner(Runner):
    def __init__(self, own: ModelForward, states: int, chunk: int, triton: Any = None) -> None:
        """It keeps this many `states`, and replays `chunk` tokens at a time."""
        super().__init__(own, triton=triton)
        loaded = own.loaded
        own.make_cache = self._cache
        # A wrong draft leaves a state that has seen too much, and costs a replay.
        self.draft_tokens = 0
        self._chunk = chunk
        self._config = loaded.model.config
        self._cpu_decoding = CpuDecoding(loaded.model)
        self._stepwise = False
        # The states that the segments of the current run have yet to go on from.
        self._needed: Counter[StateKey] = Counter()
        # A first pass gives the state layers their shapes, and allocates the pool.
        self._used_layers = empty_layers(self._config)
        opening = Segment([5, 6, 7, 8], consecutive_slots(4), 0, 2, 1, loaded.adapters.default)
        self._logits_with(self._used_layers, [opening])
        if not all_states_filled(self._used_layers):
            # A state that is missed may move the trial's logits by less than 16-bit rounding does.
            raise UnavailableError("its recurrent layers keep their state outside the cache")
        self._choose_scan(replace(opening, start=2))
        self.states = StateStore(states, states_of(self._used_layers))

    def run(self, segments: Sequence[Segment]) -> Tensor:
        for segment in segments:
            self.states.forget(segment.slots[segment.start : segment.end])
            if 0 < segment.prompt_length <= segment.start:
                # While a request runs, any of its samples may start again from its prompt.
                self.states.refresh(StateKey.after(segment, segment.prompt_length))
        most = self.states.capacity // STATES_PER_ROW
        batches = [segments[first : first + most] for first in range(0, len(segments), most)]
        return torch.cat([logits for batch in batches for logits in self._run_in_pieces(batch)])

    def stats(self) -> dict[str, int]:
        return super().stats() | {
            "states_total": self.states.capacity,
            "states_kept": len(self.states),
            "replayed_tokens": self.counts["replayed"],
        }

    def _run_in_pieces(self, segments: Sequence[Segment]) -> list[Tensor]:
        """Each segment's last piece runs in the last round, so a prompt's last token joins the decoding."""
        plans = [self._pieces(segment) for segment in segments]
        self._needed = Counter(_source(pieces[0]) for pieces in plans if pieces[0].start)
        found: list[list[Tensor]] = [[] for _ in segments]
        for left in range(max(map(len, plans)), 0, -1):
            due = [index for index, pieces in enumerate(plans) if len(pieces) >= left]
            pieces = [plans[index][-left] for index in due]
            parts = super().run(pieces).split([piece.logit_rows for piece in pieces])
            for index, logits in zip(due, parts, strict=True):
                found[index].append(logits)
        return [logits for parts in found for logits in parts]

    def _pieces(self, segment: Segment) -> list[Segment]:
        """From the nearest kept state to the segment's end, cut wherever a state is worth keeping."""
        first = self.states.nearest(segment)
        self.counts["replayed"] += segment.start - first
        cuts = {*range(first, segment.start, self._chunk), *_snapshot_lengths(segment)}
        if segment.start - first >= _LONG_REPLAY:
            cuts.add(segment.start)
        if first == 0 and segment.media:
            # Images go through the model in one piece, which must reach past the last of them.
            cuts = {cut for cut in cuts if cut >= segment.prompt_length}
        bounds = [first, *sorted(cut for cut in cuts if first < cut < segment.end), segment.end]
        first_logit = segment.end - segment.logit_rows
        return [
            replace(segment, start=start, count=end - start, logit_rows=max(0, end - max(start, first_logit)))
            for start, end in pairwise(bounds)
        ]

    def _may_join(self, members: list[Segment], segment: Segment) -> bool:
        """The recurrent layers look along the rows, so the batch must be a rectangle."""
        first = members[0]
        alike = first.count == segment.count and bool(first.start) == bool(segment.start)
        return alike and super()._may_join(members, segment)

    def _run_pass(self, segments: list[Segment]) -> Tensor:
        sources = [_source(segment) for segment in segments if segment.start]
        if sources:
            layers = with_states(self._used_layers, self.states.read(sources))
        else:
            layers = empty_layers(self._config)
        logits = self._logits_with(layers, segments)
        for source in sources:
            self.states.mark_used(source)
        self._needed -= Counter(sources)
        reached = [StateKey.after(segment, segment.end) for segment in segments]
        self.states.write(reached, states_of(layers), self._needed)
        self._needed.update(reached)
        for segment, key in zip(segments, reached, strict=True):
            if segment.end <= segment.prompt_length:
                self.states.mark_snapshot(key)
        return logits

    def _logits_with(self, layers: list[Any], segments: list[Segment]) -> Tensor:
        self._layers = layers
        with self._cpu_decoding.applied():
            return super()._run_pass(segments)

    def _cache(self, batch: ForwardBatch, copies: bool) -> HybridCache:
        return HybridCache(self.pool, batch, copies, self._layers, self._stepwise)

    def _choose_scan(self, continuation: Segment) -> None:
        """Mamba's scan over several tokens ignores the state before them, so it must take one at a time."""
        if not self._reads_state(continuation):
            self._stepwise = True
            if not self._reads_state(continuation):
                raise UnavailableError("its recurrent layers cannot take several tokens after a kept state")

    def _reads_state(self, continuation: Segment) -> bool:
        """A NaN shows in any precision, while a comparison of logits could miss a weak state."""
        layers = with_states(self._used_layers, map(torch.clone, states_of(self._used_layers)))
        recurrent = states_of(layers, ("recurrent_states",))
        for state in recurrent:
            state.fill_(torch.nan)
        return not recurrent or bool(self._logits_with(layers, [continuation]).isnan().any())


def _source(piece: Segment) -> StateKey:
    return StateKey.after(piece, piece.start)


def _snapshot_lengths(segment: Segment) -> tuple[int, int]:
    """Samples fork at the prompt's end. A repeated prompt runs its last token again, for the logits."""
    return segment.prompt_length - 1, segment.prompt_length
