"""Where each adapter's factors lie, as tables on the device. Loading an adapter changes no CUDA graph."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from endpoint.model.adapters import BASE
from endpoint.model.adapters.routing import RoutedCopies, RoutedLora
from endpoint.runners.cuda.products import RANK_ROOM, lora_table


def site_name(name: str) -> str:
    """A module's name, whichever adapters have wrapped it or its parents."""
    return name.replace(".base_layer", "")


class LoraTables:
    """For the adapters that are in `model` now. The factors are read where the model holds them."""

    def __init__(
        self,
        model: nn.Module,
        sites: Mapping[str, int],
        may_change: Callable[[str], bool],
        device: torch.device,
    ) -> None:
        """`may_change` tells of the modules that are not among `sites` whether an adapter may change them."""
        found = {BASE}
        refused: set[str] = set()
        self._factors: dict[str, dict[int, list[Tensor]]] = defaultdict(dict)
        for path, module in model.named_modules():
            name = site_name(path)
            if isinstance(module, RoutedLora) and name in sites:
                for key, pair in module.factors.items():
                    found.add(key)
                    if len(pair[0]) > RANK_ROOM:
                        refused.add(key)
                        continue
                    self._factors[key][sites[name]] = [
                        each.to(device, torch.float32).contiguous() for each in pair
                    ]
            elif isinstance(module, RoutedLora | RoutedCopies):
                owners = module.factors if isinstance(module, RoutedLora) else module.owners
                found.update(owners)
                if not may_change(name):
                    refused.update(owners)
        # An adapter that was not found at all is one that peft runs.
        self.served = found - refused
        self._tables = {key: lora_table(own, len(sites), device) for key, own in self._factors.items()}
        self.addresses = {key: table.data_ptr() for key, table in self._tables.items()}
