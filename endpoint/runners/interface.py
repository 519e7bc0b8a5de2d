"""What the engine asks of a runner: the logits of a flat batch of segments."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from endpoint.runners.slots import RESERVED_SLOTS


@dataclass(frozen=True, slots=True)
class Segment:
    """Consecutive tokens of one sequence, to be computed in one run.

    `tokens` and `slots` belong to the whole sequence and are not copied. A runner reads them only during
    `run`, and only up to `end`.
    """

    tokens: Sequence[int]
    # The pool's slot for each token. Those before `start` are computed, and the run writes the others.
    slots: "array[int]"
    start: int
    count: int
    # How many of the last tokens need logits: none within a prompt, one to draw the next token, and more to
    # check a draft or to score a prompt.
    logit_rows: int
    # The key that `Adapters.applied` takes.
    adapter: str
    # Samples fork at the end of their prompt, so a recurrent model keeps its state there.
    prompt_length: int = 0
    # The image inputs of the sequence's prompt, on each of its segments. They shift some models' positions,
    # and a recurrent model may have to read them again.
    media: Mapping[str, Tensor] | None = None

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def has_images(self) -> bool:
        """Images go through the model at once, so only a sequence's first segment holds them."""
        return self.start == 0 and bool(self.media)

    @property
    def identity(self) -> int:
        """The same from step to step of a sequence, so that a copy of its slots can be updated in place.

        It is only a hint. Any slot may change between runs, and a later sequence may get the same number.
        """
        return id(self.slots)


class Runner(Protocol):
    """Owns the key/value pool and runs the model over it. For the model thread only."""

    # The slots that sequences may use. They are numbered from `RESERVED_SLOTS`.
    capacity: int
    # What suits this runner, where no setting says otherwise: the drafted tokens that a small step may add,
    # and the prompt tokens in one step. `run` serves a batch of any size.
    draft_tokens: int
    prefill_chunk: int

    def run(self, segments: Sequence[Segment]) -> Tensor:
        """Float32 logits as [row, vocabulary], with each segment's `logit_rows` in the order given.

        They are left on the device, which may still be working, and are the caller's to keep or change.
        Segments may differ in length, adapter and images, but none reads a slot that another writes. After
        an error, any of them may be run again.
        """

    def adapters_changed(self) -> None:
        """Called between runs, after an adapter was loaded, replaced or unloaded."""

    def info(self) -> dict[str, str]:
        """Those of `compile`, `native` and `triton` that this runner answers for."""

    def stats(self) -> dict[str, int]:
        """`forward_passes` since the start of serving, and any counts of graphs."""


def consecutive_slots(count: int, first: int = RESERVED_SLOTS) -> "array[int]":
    """Slots for a sequence that is run while loading, when no request owns any."""
    return array("q", range(first, first + count))
