"""Whether the pool can serve a model. It is tried on the model itself, not looked up by name."""

import random

import torch
from torch import Tensor

from endpoint.engine.prefixes import PrefixTree, Sequence
from endpoint.model import compat
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt
from endpoint.runners.stock.runner import Runner, on_device, unwrapped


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


def obstacle(loaded: LoadedModel, runner: Runner, pictured: Prompt | None) -> str | None:
    """Why the pool cannot serve this model, or None. `runner` needs `trial_slots` slots."""
    config = unwrapped(loaded.model).config
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if loaded.adapters.adds_tokens:
        return "its adapter adds virtual tokens"
    if compat.trims_sliding_masks(config.get_text_config()):
        return "its sliding layers need their own cache under transformers 4"
    try:
        error = max(_trial(loaded, runner, prompt) for prompt in (None, *([pictured] if pictured else [])))
    except Exception as failure:
        return f"it raised {type(failure).__name__} on the pool: {str(failure).partition(chr(10))[0][:200]}"
    if not runner.pool.layers or not error <= rounding(loaded):
        return f"its logits on the pool differ from a plain forward pass by {error:.2%}"
    return None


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


def trial_slots(pictured: Prompt | None) -> int:
    return 64 + (len(pictured.ids) if pictured else 0)


def _trial(loaded: LoadedModel, runner: Runner, pictured: Prompt | None) -> float:
    """Rows of unequal length that append unequal numbers of tokens, against plain forward passes."""
    rng, special = random.Random(0), set(loaded.tokenizer.all_special_ids)
    ids = [
        token for token in range(min(loaded.vocab_size, len(loaded.tokenizer), 2000)) if token not in special
    ]
    media = pictured.media if pictured else {}
    first = Sequence("first", [*pictured.ids] if pictured else rng.choices(ids, k=3))
    second, tree = Sequence("second", rng.choices(ids, k=11)), PrefixTree(runner.pool.capacity)
    adapter, errors = loaded.adapters.default, []

    def run(sequences: list[Sequence], images: dict[str, Tensor]) -> Tensor:
        for sequence in sequences:
            tree.allocate(sequence)
        work = [(sequence, len(sequence.tokens) - sequence.cached) for sequence in sequences]
        logits = runner.run(work, [adapter] * len(work), images)[:, -1]
        for sequence, count in work:
            tree.commit(sequence, count)
        return logits

    run([first], dict(media))
    run([second], {})
    for counts in ((3, 1), (1, 1)):
        first.tokens += rng.choices(ids, k=counts[0])
        second.tokens += rng.choices(ids, k=counts[1])
        pooled = run([first, second], {})
    for logits, sequence, images in ((pooled[0], first, media), (pooled[1], second, {})):
        plain = plain_logits(loaded, sequence.tokens, adapter, dict(images))[-1].float()
        errors.append(distance(logits, plain))
    return float(torch.stack(errors).max().nan_to_num(nan=torch.inf))


def plain_logits(loaded: LoadedModel, tokens: list[int], adapter: str, media: dict[str, Tensor]) -> Tensor:
    """The logits after each token, from one forward pass with no cache."""
    ids, inputs = torch.tensor([tokens], device=loaded.device), on_device(loaded, media)
    for name, tensor in inputs.items():
        if name.endswith("type_ids"):
            inputs[name] = torch.nn.functional.pad(tensor, (0, len(tokens) - tensor.shape[1]))
    with loaded.adapters.applied([adapter]):
        output = loaded.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs)
    return output.logits[0, -len(tokens) :]
