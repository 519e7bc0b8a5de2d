"""The load check: every kind of pass, as traffic will replay it, against the model's own forward pass."""

import random
from array import array
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, cycle, repeat
from statistics import fmean

import torch
from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.model.adapters import BASE
from endpoint.model.loaded import LoadedModel
from endpoint.runners import probe
from endpoint.runners.cuda.forward import FlatForward
from endpoint.runners.cuda.own_forward import attention_named, logits_only_at, model_configs
from endpoint.runners.cuda.runner import CudaRunner, PassKind
from endpoint.runners.interface import Segment
from endpoint.runners.slots import RESERVED_SLOTS

# Segments end at this many places in a text, and the logits of their last few tokens are compared.
_PLACES = 8
_COMPARED = 3
# One pass has few rows, so rounding may move it this many times as far as it does the average pass.
_ONE_PASS = 3
# In bfloat16 a single row can move five times as far as the average one.
_TRIES_OF_SMALL_PASS = 6


@dataclass
class _TrialText:
    adapter: str
    tokens: list[int]
    ends: list[int]
    # The model's own logits, by position.
    expected: dict[int, Tensor]
    slots: "array[int]" = field(default_factory=lambda: array("q"))


class LoadCheck:
    """Made before the pool, while there is memory for the model's own pass over a long text."""

    def __init__(self, loaded: LoadedModel, forward: FlatForward, least: int, most: int) -> None:
        """Texts have `least` tokens, or more to cross a sliding window, and never more than `most`."""
        self._loaded = loaded
        self._rng = random.Random(0)
        # torch's fused attention, which transformers chooses, leaves the soft cap out.
        self._eager = any(scoring.cap for scoring in forward.scorings.values())
        past_windows = [each.window + each.window // 4 for each in forward.scorings.values() if each.window]
        longest = max([least, *(length for length in past_windows if length <= most)])
        adapters = loaded.adapters
        keys = (
            [adapters.default, BASE, *adapters.keys] if forward.fixed_adapter == BASE else [adapters.default]
        )
        lengths = (min(longest, most), min(least, most) // 2, min(least, most) // 4)
        self._texts = [
            self._text(key, length) for key, length in zip(dict.fromkeys(keys), lengths, strict=False)
        ]

    def verify(self, runner: CudaRunner) -> float:
        """Gives the distance, or raises `UnavailableError`. It writes to the pool, so no request may run."""
        texts = [text for text in self._texts if runner.serves(text.adapter)]
        needed = sum(len(text.tokens) for text in texts) + max(kind.size for kind in runner.kinds)
        # From all over the pool, whose far end needs offsets of 64 bits.
        pool = range(RESERVED_SLOTS, RESERVED_SLOTS + runner.capacity)
        spare = array("q", self._rng.sample(pool, min(needed, len(pool))))
        prompts = []
        for text in texts:
            text.slots = spare[: len(text.tokens)]
            del spare[: len(text.tokens)]
            prompts.append((text, self._segment(text, text.slots, 0, len(text.tokens))))

        allowed = probe.rounding(self._loaded)
        distances = [_distance(runner.run([segment for _, segment in prompts]), prompts)]
        _require_within(distances[0], _ONE_PASS * allowed, " in prefill")
        for kind in runner.kinds:
            own = [text for text in texts if kind.with_lora or not runner.has_lora(text.adapter)]
            if own:
                tries = _TRIES_OF_SMALL_PASS if kind.size < 16 else 1
                distances.append(fmean(self._try(runner, kind, own, spare) for _ in range(tries)))
                _require_within(distances[-1], _ONE_PASS * allowed, f" in a pass of {kind.size} tokens")
        _require_within(fmean(distances), allowed, "")
        return fmean(distances)

    def _text(self, adapter: str, length: int) -> _TrialText:
        loaded = self._loaded
        length = max(length, 1)
        tokens = self._rng.choices(probe.ordinary_tokens(loaded), k=length)
        ends = sorted({max(1, length * place // _PLACES) for place in range(1, _PLACES + 1)})
        positions = sorted({at for end in ends for at in range(max(0, end - _COMPARED), end)})
        ids = torch.tensor([tokens], device=loaded.device)
        with ExitStack() as stack:
            stack.enter_context(loaded.adapters.applied([adapter]))
            stack.enter_context(logits_only_at(loaded.model, torch.tensor(positions, device=loaded.device)))
            if self._eager:
                stack.enter_context(attention_named(model_configs(loaded.model), "eager"))
            output = loaded.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        expected = dict(zip(positions, output.logits[0].float().cpu(), strict=True))
        return _TrialText(adapter, tokens, ends, expected)

    def _try(self, runner: CudaRunner, kind: PassKind, texts: list[_TrialText], spare: "array[int]") -> float:
        """Decoding, a draft, chunks of prompts and some padding, all after prefixes that are in the pool."""
        members: list[tuple[_TrialText, Segment]] = []
        room = min(kind.size - kind.size // 8, len(spare))
        used = 0
        for text, wanted in zip(cycle(texts), chain((1, 3, 1), repeat(room)), strict=False):
            count = min(wanted, room - used, len(text.tokens))
            if not count or len(members) == 32:
                break
            end = self._rng.choice([end for end in text.ends if end >= count])
            slots = text.slots[: end - count] + spare[used : used + count]
            members.append((text, self._segment(text, slots, end - count, count)))
            used += count
        return _distance(runner.run_as(kind, [segment for _, segment in members]), members)

    def _segment(self, text: _TrialText, slots: "array[int]", start: int, count: int) -> Segment:
        return Segment(text.tokens, slots, start, count, min(count, _COMPARED), text.adapter)


def _distance(logits: Tensor, members: list[tuple[_TrialText, Segment]]) -> float:
    expected = []
    for text, segment in members:
        expected += [text.expected[at] for at in range(segment.end - segment.logit_rows, segment.end)]
    return float(probe.distance(logits, torch.stack(expected).to(logits.device)))


def _require_within(distance: float, allowed: float, where: str) -> None:
    if not distance <= allowed:
        raise UnavailableError(f"its logits{where} differ from the model's own by {distance:.2%}")
