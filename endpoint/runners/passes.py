"""Splitting a flat batch into forward passes, for a runner that cannot serve every mix in one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from endpoint.runners.interface import Segment


def run_in_passes(
    segments: Sequence[Segment],
    may_join: Callable[[list[Segment], Segment], bool],
    run_pass: Callable[[list[Segment]], Tensor],
) -> Tensor:
    """The logits of `segments`, in their order. `may_join` says whether a pass can take one more of them.

    Segments are offered longest first, so the first of a pass has the most tokens.
    """
    passes: list[list[Segment]] = []
    for segment in sorted(segments, key=lambda segment: (-segment.count, -segment.end)):
        for members in reversed(passes):
            if may_join(members, segment):
                members.append(segment)
                break
        else:
            passes.append([segment])
    if len(passes) == 1:
        return run_pass(list(segments))
    logits_by_id: dict[int, Tensor] = {}
    for members in passes:
        parts = run_pass(members).split([segment.logit_rows for segment in members])
        logits_by_id.update(zip(map(id, members), parts, strict=True))
    return torch.cat([logits_by_id[id(segment)] for segment in segments])


def flat_logits(padded: Tensor, segments: Sequence[Segment]) -> Tensor:
    """What `Runner.run` returns, from each segment's last logits as [row, token, vocabulary]."""
    kept = padded.shape[1]
    if all(segment.logit_rows == kept for segment in segments):
        return padded.flatten(0, 1)
    pairs = zip(padded, segments, strict=True)
    return torch.cat([row[kept - segment.logit_rows :] for row, segment in pairs])
