"""The check at load: a runner's logits against the model's own forward pass, on the model itself."""

import inspect
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, pairwise, repeat
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from endpoint.errors import UnavailableError
from endpoint.layers.batch import RESERVED_SLOTS, Segment
from endpoint.model.adapters import BASE
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.runners.forward import on_device, unwrapped
from endpoint.runners.positions import fitted_media
from endpoint.runners.runner import Runner

# The longest text has the first number of tokens, which crosses the tiles of attention, or up to the second
# to cross a sliding window. A CPU's start is kept short.
_LENGTHS = {"cpu": (40, 160), "cuda": (1100, 5200)}
# The logits of this many last tokens of each text are compared.
_TAIL = 8
# One pass has few rows, so rounding may move it this many times as far as it does the average pass.
_ONE_PASS = 3


@dataclass
class _Text:
    adapter: str
    tokens: list[int]
    media: dict[str, Tensor]
    # The model's own logits for the tail.
    expected: Tensor
    slots: "array[int]" = field(default_factory=lambda: array("q"))

    def segment(self, start: int, end: int, slots: "array[int] | None" = None) -> Segment:
        prompt_length = max(1, len(self.tokens) - _TAIL)
        logit_rows = max(0, min(3, end - max(start, len(self.tokens) - len(self.expected))))
        own = slots or self.slots
        return Segment(
            self.tokens, own, start, end - start, logit_rows, self.adapter, prompt_length, self.media
        )


class LoadCheck:
    """Made before the pool, while there is memory for the model's own pass over a long text."""

    def __init__(self, loaded: LoadedModel, most_tokens: int, image_prompt: Prompt | None) -> None:
        """`image_prompt` is for a model that takes images."""
        self._loaded = loaded
        self._rng = random.Random(0)
        least, most = _LENGTHS.get(loaded.device.type, _LENGTHS["cpu"])
        window = getattr(loaded.model.config.get_text_config(), "sliding_window", None) or 0
        past_window = window + window // 4 + _TAIL
        length = min(max(least, past_window if past_window <= min(most, most_tokens) else 0), most_tokens)
        adapters, ordinary = loaded.adapters, ordinary_tokens(loaded)
        keys = [
            key for key in dict.fromkeys([adapters.default, BASE, *adapters.keys]) if key in adapters.keys
        ]
        self._texts = [
            self._text(key, self._rng.choices(ordinary, k=max(own, min(length, _TAIL + 3))), {})
            for key, own in zip((*keys, keys[0]), (length, length // 3, length // 4), strict=False)
        ]
        if image_prompt:
            tokens = [*image_prompt.ids, *self._rng.choices(ordinary, k=_TAIL)]
            self._texts.append(self._text(adapters.default, tokens, dict(image_prompt.media)))
        # What the pool must hold.
        self.slots = sum(len(text.tokens) for text in self._texts)

    def distance(self, runner: Runner, pass_sizes: Sequence[int] = ()) -> float:
        """How far the logits are, or `UnavailableError`. It writes to the pool, so no request may run.

        Rows of unequal length go through prefill in chunks, a draft and decoding. Then comes a pass of each
        of `pass_sizes`, for a runner that has a graph for each.
        """
        needed = min(self.slots + max(pass_sizes, default=0), runner.pool.capacity)
        # A GPU's far slots need offsets of 64 bits. On a CPU, touching them would take memory.
        reach = runner.pool.capacity if self._loaded.device.type == "cuda" else needed
        spare = array("q", self._rng.sample(range(RESERVED_SLOTS, RESERVED_SLOTS + reach), needed))
        for text in self._texts:
            text.slots, spare = spare[: len(text.tokens)], spare[len(text.tokens) :]
        found = []
        for step in zip(*map(_steps, self._texts), strict=True):
            members = [(text, each) for text, each in zip(self._texts, step, strict=True) if each.count]
            found += self._run(runner, members) if members else []
        allowed = rounding(self._loaded)
        distances = [_within(found, _ONE_PASS * allowed, "")]
        plain = [text for text in self._texts if not text.media]
        for size in pass_sizes:
            # Each adapter alone, as it may have graphs of its own, and then all together.
            for texts in (*([text] for text in plain), plain):
                # In bfloat16 a single row can move five times as far as the average one.
                tries = [
                    self._mixed(texts, min(size, len(spare)), spare) for _ in range(6 if size < 8 else 1)
                ]
                found = [pair for members in tries if members for pair in self._run(runner, members)]
                if found:
                    distances.append(_within(found, _ONE_PASS * allowed, f" in a pass of {size} tokens"))
        if not fmean(distances) <= allowed:
            raise _differ(fmean(distances), "")
        return fmean(distances)

    def _text(self, adapter: str, tokens: list[int], media: dict[str, Tensor]) -> _Text:
        expected = plain_logits(self._loaded, tokens, adapter, media, last=min(_TAIL, len(tokens)))
        return _Text(adapter, tokens, media, expected.float().cpu())

    def _mixed(self, texts: list[_Text], size: int, spare: "array[int]") -> list[tuple[_Text, Segment]]:
        """Decoding, a draft, chunks of prompts and some padding, all after prefixes that are in the pool."""
        members: list[tuple[_Text, Segment]] = []
        room, used = size - size // 8, 0
        for text, wanted in zip(cycle(texts), chain((1, 3, 1), repeat(room, 29)), strict=False):
            end = len(text.tokens) - self._rng.randrange(len(text.expected))
            if count := min(wanted, room - used, end):
                slots = text.slots[: end - count] + spare[used : used + count]
                members.append((text, text.segment(end - count, end, slots)))
                used += count
        return members

    def _run(self, runner: Runner, members: list[tuple[_Text, Segment]]) -> list[tuple[Tensor, Tensor]]:
        """Each row of logits, with the expected one."""
        expected = [
            text.expected[at - len(text.tokens)]
            for text, segment in members
            for at in range(segment.end - segment.logit_rows, segment.end)
        ]
        return list(zip(runner.run([segment for _, segment in members]).cpu(), expected, strict=True))


def _steps(text: _Text) -> list[Segment]:
    length = len(text.tokens)
    # Images go through the model in one piece.
    cuts = (0, length - _TAIL if text.media else length // 4, length - 5, length - 2, length - 1, length)
    return [text.segment(*pair) for pair in pairwise(sorted(max(0, cut) for cut in cuts))]


def _within(pairs: list[tuple[Tensor, Tensor]], allowed: float, where: str) -> float:
    """The distance, as a share of the expected logits' spread, over those that are finite."""
    logits, expected = (torch.stack(side) for side in zip(*pairs, strict=True))
    known = expected.isfinite()
    logits, expected = logits[known], expected[known]
    distance = float((logits - expected).norm() / (expected - expected.mean()).norm().clamp(min=1e-9))
    if not distance <= allowed:
        raise _differ(distance, where)
    return distance


def _differ(distance: float, where: str) -> UnavailableError:
    return UnavailableError(f"its logits{where} differ from the model's own by {distance:.2%}")


def rounding(loaded: LoadedModel) -> float:
    """How far rounding alone may move the logits."""
    kinds = {type(module).__name__ for module in loaded.model.modules()}
    is_exact = "Linear4bit" not in kinds and loaded.facts["quantization"] in ("none", "4bit", "8bit")
    if loaded.dtype != torch.float32 or not is_exact:
        return 0.1
    # The C kernels may round what they multiply with 4-bit weights to 16-bit integers.
    return 5e-3 if loaded.facts["quantization"] == "4bit" else 5e-4


def ordinary_tokens(loaded: LoadedModel) -> list[int]:
    """Tokens of plain text. A model would expect an image for each of its image tokens."""
    config = unwrapped(loaded.model).config
    marks = [value for name, value in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
    special = {mark for mark in marks if isinstance(mark, int)}
    special.update(loaded.tokenizer.all_special_ids, loaded.tokenizer.get_added_vocab().values())
    known = min(loaded.vocab_size, len(loaded.tokenizer), 2000)
    return [token for token in range(known) if token not in special]


def plain_logits(
    loaded: LoadedModel, tokens: list[int], adapter: str, media: dict[str, Tensor], last: int | None = None
) -> Tensor:
    """The logits after each token, or after each of the `last` ones, from one forward pass with no cache."""
    ids = torch.tensor([tokens], device=loaded.device)
    inputs: dict[str, Any] = on_device(loaded, fitted_media(media, len(tokens)))
    # The logits of a few thousand tokens would take gigabytes.
    if last and "logits_to_keep" in inspect.signature(unwrapped(loaded.model).forward).parameters:
        inputs["logits_to_keep"] = last
    with loaded.adapters.applied([adapter]):
        output = loaded.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs)
    return output.logits[0, -(last or len(tokens)) :]
