"""Whether the pool can serve a model. It is tried on the model itself, not looked up by name."""

import inspect
import random
from array import array
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from endpoint.model import compat
from endpoint.model.loaded import LoadedModel
from endpoint.model.memory import RECURRENT_LAYERS, layer_kinds
from endpoint.prompt.prompt import Prompt
from endpoint.runners.hybrid.cache import is_hybrid
from endpoint.runners.interface import Runner, Segment, consecutive_slots
from endpoint.runners.stock.positions import fitted_media
from endpoint.runners.stock.runner import on_device, unwrapped

# The trial's long row, by default. It crosses the tiles of the CPU's kernels, and keeps a CPU's start short.
SHORT_TRIAL = 40
# Tokens that the trial's other row has after its prompt, and that the long one has past a sliding window.
_TAIL = 8
TRIAL_ROWS = 2


def independent_length(loaded: LoadedModel) -> int:
    """The longest context in which the rows of a batch cannot affect one another."""
    config = unwrapped(loaded.model).config.get_text_config()
    rope = compat.rope_options(config)
    limits: list[int | None] = [loaded.context_length]
    kind = rope.get("rope_type") or rope.get("type")
    # These choose their frequencies by the largest position in the batch.
    if kind in ("longrope", "su"):
        limits += [rope.get("original_max_position_embeddings")]
        limits += [getattr(config, "original_max_position_embeddings", None)]
    if kind == "dynamic":
        limits.append(config.max_position_embeddings)
    # Chunks are counted from the start of the padded batch.
    limits.append(getattr(config, "attention_chunk_size", None))
    return min(limit for limit in limits if limit)


def unpoolable(loaded: LoadedModel) -> str | None:
    """Why no runner can serve this model, as far as that is known without a trial."""
    config = unwrapped(loaded.model).config
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if loaded.adapters.adds_tokens:
        return "its adapter adds virtual tokens"
    if compat.trims_sliding_masks(config.get_text_config()):
        return "its sliding layers need their own cache under transformers 4"
    # A state that the pool misses may move the trial's logits by less than 16-bit rounding does.
    if RECURRENT_LAYERS.intersection(layer_kinds(config)) and not is_hybrid(config):
        return "its recurrent layers keep their state in a way of their own"
    return None


def trial_length(loaded: LoadedModel, least: int = SHORT_TRIAL, most: int = 160) -> int:
    """`least` tokens, or enough to cross the model's sliding window if that takes no more than `most`."""
    config = unwrapped(loaded.model).config.get_text_config()
    past_window = (getattr(config, "sliding_window", None) or 0) + _TAIL
    length = max(least, past_window) if past_window <= most else least
    return min(length, independent_length(loaded))


def trial_slots(length: int, image_prompt: Prompt | None = None) -> int:
    """The capacity that a runner needs for `obstacle`."""
    return length + _TAIL + (len(image_prompt.ids) if image_prompt else 3)


def obstacle(
    loaded: LoadedModel,
    runner: Runner,
    length: int,
    image_prompt: Prompt | None = None,
    adapter: str | None = None,
) -> str | None:
    """Why `runner` cannot serve this model, or None. It overwrites slots, so no request may own any.

    The trial's longest row has `length` tokens. `image_prompt` is for a model that takes images.
    """
    prompts = [None, image_prompt] if image_prompt else [None]
    adapter = adapter or loaded.adapters.default
    try:
        error = max(_trial(loaded, runner, length, prompt, adapter) for prompt in prompts)
    except Exception as failure:
        return raised_on_pool(failure)
    if not error <= rounding(loaded):
        return f"its logits on the pool differ from a plain forward pass by {error:.2%}"
    return None


def raised_on_pool(failure: Exception) -> str:
    return f"it raised {type(failure).__name__} on the pool: {first_line(failure)}"


def ordinary_tokens(loaded: LoadedModel) -> list[int]:
    """Tokens of plain text for a trial. A model would expect an image for each of its image tokens."""
    config = unwrapped(loaded.model).config
    marks = [value for name, value in vars(config).items() if name.endswith(("_token_id", "_token_index"))]
    special = {mark for mark in marks if isinstance(mark, int)}
    special.update(loaded.tokenizer.all_special_ids, loaded.tokenizer.get_added_vocab().values())
    known = min(loaded.vocab_size, len(loaded.tokenizer), 2000)
    return [token for token in range(known) if token not in special]


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]


def distance(logits: Tensor, expected: Tensor) -> Tensor:
    """As a share of the expected logits' spread, over those that are finite."""
    known = expected.isfinite()
    logits, expected = logits[known], expected[known]
    return (logits - expected).norm() / (expected - expected.mean()).norm().clamp(min=1e-9)


def rounding(loaded: LoadedModel) -> float:
    """How far rounding alone may move the trial's logits."""
    kinds = {type(module).__name__ for module in loaded.model.modules()}
    if "Linear8bitLt" in kinds:
        # It rounds activations to 8 bits. SmolLM2 moves by 0.2, and by over 0.5 if given wrong positions.
        return 0.35
    # Packed layers do float32 arithmetic, however their weights were stored.
    all_packed = (
        "PackedLinear" in kinds
        and "Linear4bit" not in kinds
        and loaded.facts["quantization"] in ("4bit", "8bit")
    )
    quantized = getattr(unwrapped(loaded.model), "is_quantized", False) and not all_packed
    return 5e-4 if loaded.dtype == torch.float32 and not quantized else 0.1


@dataclass
class _TrialRow:
    tokens: list[int]
    slots: "array[int]"
    media: dict[str, Tensor]
    # The segment of each run, as its tokens and how many of their logits are compared.
    steps: list[tuple[int, int]]

    def segment(self, step: int, adapter: str) -> Segment:
        start = sum(count for count, _ in self.steps[:step])
        count, logit_rows = self.steps[step]
        prompt_length = self.steps[0][0]
        return Segment(self.tokens, self.slots, start, count, logit_rows, adapter, prompt_length, self.media)


def _trial(
    loaded: LoadedModel, runner: Runner, length: int, image_prompt: Prompt | None, adapter: str
) -> float:
    """Prefill in chunks, drafts and decoding, in rows of unequal length, against plain forward passes."""
    rows = _trial_rows(loaded, length, image_prompt)
    found: list[list[Tensor]] = [[] for _ in rows]
    positions: list[list[int]] = [[] for _ in rows]
    for step in range(len(rows[0].steps)):
        segments = [row.segment(step, adapter) for row in rows]
        parts = runner.run(segments).split([segment.logit_rows for segment in segments])
        for index, segment in enumerate(segments):
            found[index].append(parts[index])
            positions[index] += range(segment.end - segment.logit_rows, segment.end)
    errors = []
    for row, logits, compared in zip(rows, found, positions, strict=True):
        first = compared[0]
        plain = plain_logits(loaded, row.tokens, adapter, row.media, last=len(row.tokens) - first)
        plain = plain[[position - first for position in compared]]
        errors.append(distance(torch.cat(logits), plain.float()))
    return float(torch.stack(errors).max().nan_to_num(nan=torch.inf))


def _trial_rows(loaded: LoadedModel, length: int, image_prompt: Prompt | None) -> list[_TrialRow]:
    rng = random.Random(0)
    ordinary = ordinary_tokens(loaded)
    prompt = [*image_prompt.ids] if image_prompt else rng.choices(ordinary, k=3)
    media = dict(image_prompt.media) if image_prompt else {}
    # Shuffled, because the slots of a sequence are not in order once the pool has been in use.
    slots = consecutive_slots(trial_slots(length, image_prompt))
    rng.shuffle(slots)
    short_steps = [(len(prompt), 0), (_TAIL - 4, 1), (3, 3), (1, 1)]
    first_chunk = length // 3
    long_steps = [(first_chunk, 0), (length - first_chunk - 2, 1), (1, 1), (1, 1)]
    return [
        _TrialRow(prompt + rng.choices(ordinary, k=_TAIL), slots[length:], media, short_steps),
        _TrialRow(rng.choices(ordinary, k=length), slots[:length], {}, long_steps),
    ]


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
