"""A LoRA's tensors for experts, in each of the layouts that trainers save, as one stack for each weight."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from endpoint.layers.experts import ExpertFactors
from endpoint.model.adapters.saved import SavedAdapter

# peft wraps the stacked weights one around the other. Under transformers 4 each expert had its own layers.
EXPERT_KEY = re.compile(r"(.+\.experts)((?:\.base_layer)*|\.\d+\.\w+)\.lora_([AB])(?:\.\w+)?\.weight")
# The stacked weight that each of those layers has gone into, and which half of its outputs, if any.
_OLD_LAYERS = {
    **dict.fromkeys(("w1", "gate_proj"), ("gate_up_proj", 0)),
    **dict.fromkeys(("w3", "up_proj"), ("gate_up_proj", 1)),
    **dict.fromkeys(("w2", "down_proj"), ("down_proj", 0)),
}


def expert_factors(
    adapter: SavedAdapter,
    name: str,
    saved: Mapping[str, Mapping[str, Tensor]],
    sizes: Mapping[str, tuple[int, int, int]],
    scale: Callable[[str, int], float],
) -> ExpertFactors:
    """`saved` has the halves A and B by what follows `name` in their keys. `scale` takes that and a rank."""
    pieces: dict[str, dict[int, tuple[Tensor, Tensor]]] = {}
    for rest, halves in saved.items():
        if len(halves) < 2:
            raise adapter.fault(f"has only lora_{next(iter(halves))} for {name}{rest}; save it again")
        down, up = halves["A"].float(), halves["B"].float()
        if old := re.fullmatch(r"\.(\d+)\.(\w+)", rest):
            weight, half = _OLD_LAYERS.get(old[2], ("", 0))
            count, inputs, outputs = sizes.get(weight, (0, 0, 0))
            rows = outputs // 2 if weight == "gate_up_proj" else outputs
            if int(old[1]) >= count or down.shape[1:] != (inputs,) or up.shape != (rows, len(down)):
                raise _misfit(adapter, name + rest)
            empty = (torch.zeros(count, len(down), inputs), torch.zeros(count, outputs, len(down)))
            own = pieces.setdefault(weight, {}).setdefault(half, empty)
            own[0][int(old[1])] = down
            own[1][int(old[1])] = functional.pad(up, (0, 0, half * rows, outputs - (half + 1) * rows))
            own[1][int(old[1])] *= scale(rest, len(down))
        else:
            weight, down, up = _unpacked(adapter, name + rest, down, up, sizes)
            pieces[weight] = {0: (down, up * scale(f".{weight}", down.shape[1]))}
    return {
        weight: (
            torch.cat([down for down, _ in own.values()], 1),
            torch.cat([up for _, up in own.values()], 2),
        )
        for weight, own in pieces.items()
    }


def _unpacked(
    adapter: SavedAdapter, name: str, down: Tensor, up: Tensor, sizes: Mapping[str, tuple[int, int, int]]
) -> tuple[str, Tensor, Tensor]:
    """The weight that they are for, told by their sizes, and each expert's factors."""
    layout = adapter.expert_layout
    if layout is None:
        raise adapter.fault(
            'was saved by Unsloth without saying how its experts are laid out; add "lora_B_layout" to its '
            'adapter_config.json: "grouped_by_expert" if Unsloth is from before 18 September 2026, and '
            '"rank_major" if it is later'
        )
    up = up.flatten(1)
    for weight, (count, inputs, outputs) in sizes.items():
        found = (down.shape[-1], len(up))
        if (
            found in ((inputs, outputs), (outputs, inputs))
            and len(down) == up.shape[1]
            and not len(down) % count
        ):
            down = down.view(count, -1, found[0])
            if layout == "grouped_by_expert":
                up = up.view(len(up), count, -1).permute(1, 0, 2)
            else:
                up = up.view(len(up), -1, count).permute(2, 0, 1)
            # Some versions of peft took a weight's outputs for its inputs.
            return (weight, down, up) if found == (inputs, outputs) else (weight, up.mT, down.mT)
    raise _misfit(adapter, name)


def _misfit(adapter: SavedAdapter, name: str) -> Exception:
    return adapter.fault(
        f"does not fit its base at {name}; set base_model to the model that it was trained on"
    )
