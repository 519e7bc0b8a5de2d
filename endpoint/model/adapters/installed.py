"""The versions of adapters that are in the model, by key. This is the model thread's view of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from endpoint.model.adapters import BASE
from endpoint.model.adapters.lora_install import LoraSwitch
from endpoint.model.adapters.lora_keys import match_lora
from endpoint.model.adapters.peft_install import PeftSwitch
from endpoint.model.adapters.proof import Proof
from endpoint.model.adapters.saved import AdapterWeights
from endpoint.model.adapters.sites import find_sites
from endpoint.model.packing import unpack_weights


class InstalledAdapters:
    """Raises `SetupError` rather than leave a tensor of an adapter unused."""

    def __init__(
        self, model: Any, adapters: Mapping[str, AdapterWeights], default: str, takes_images: bool
    ) -> None:
        self._switch = _switch_for(model, adapters, default)
        # The model to call from now on.
        self.model = self._switch.model
        self.router = self._switch.router
        # Whether our layers hold the adapters. Otherwise peft runs them, one at a time.
        self.routed = isinstance(self._switch, LoraSwitch)
        # Prompt-learning adapters add tokens of their own, which only `generate` accounts for.
        self.adds_tokens = self._switch.adds_tokens
        # The key of the version that answers a request which names no adapter.
        self.default = default
        self.keys = (*adapters, BASE) if self._switch.base_is_intact else tuple(adapters)
        self.proof = Proof(self._switch, takes_images)
        self.proof.check(adapters)
        self._settle()

    @contextmanager
    def applied(self, rows: Sequence[str]) -> Iterator[None]:
        """Inside, the model runs row i of a batch with the version whose key is `rows[i]`."""
        distinct = set(rows)
        if unknown := distinct.difference(self.keys):
            raise RuntimeError(f"the adapters {sorted(unknown)} are not in the model")
        if len(distinct) > 1 and not self.mixable:
            raise RuntimeError(f"the adapters {sorted(distinct)} cannot share a batch")
        stays = False
        try:
            self._switch.select(rows)
            yield
            stays = self._switch.choice_lingers
        finally:
            if not stays:
                self._switch.select([self.default])

    def prove_on_picture(self, inputs: Mapping[str, Any] | None) -> None:
        """Checks the adapters that change no text, such as those of an image encoder, now and from now on."""
        self.proof.use_picture(inputs)
        self._settle()

    def _add(self, key: str, weights: AdapterWeights, matched: Any) -> None:
        """If this raises, `_remove` takes out what it left."""
        self.keys += (key,)
        self._switch.add(key, matched)
        self.proof.check({key: weights})
        self._settle()

    def _remove(self, key: str) -> None:
        self.keys = tuple(each for each in self.keys if each != key)
        self._switch.remove(key)
        self.proof.changes.pop(key, None)
        self._settle()

    def _settle(self) -> None:
        # Whether one forward pass can serve rows with different adapters.
        self.mixable: bool = self._switch.mixable
        self._switch.select([self.default])


def _switch_for(model: Any, adapters: Mapping[str, AdapterWeights], default: str) -> LoraSwitch | PeftSwitch:
    sites = find_sites(model)
    loras = {key: match_lora(weights, sites) for key, weights in adapters.items()}
    plain = {key: lora for key, lora in loras.items() if lora is not None}
    if len(plain) == len(adapters):
        return LoraSwitch(model, sites, plain)
    unpack_weights(model)
    return PeftSwitch(model, adapters, default)
