"""Reads the configs of a packed folder's model and adapters, to place it without loading it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from endpoint.cli.check.files import stray_tower
from endpoint.cli.check.machines import MemoryNeeds
from endpoint.cli.check.placement import Placement, place
from endpoint.errors import SetupError
from endpoint.model.adapters.saved import read_adapter
from endpoint.model.memory import count_weights
from endpoint.model.plan import auto_class_for, context_length, find_base, load_config
from endpoint.model.sources import ADAPTER_CONFIG, MODEL_CONFIG, Source, explained, find_source
from endpoint.settings import Settings


def survey(folder: Path, settings: Settings) -> tuple[Placement, list[str]]:
    """Also returns what could not be found out. `settings` are those of the folder, as a host reads them."""
    unknown: list[str] = []

    def attempt(subject: str, action: Callable[[], Any]) -> Any:
        try:
            return explained("it cannot be read", action)
        except SetupError as error:
            unknown.append(f"{subject} was not checked: {error}")
            return None

    model: Source | None = find_source(str(folder))
    if model and not model.holds_model:
        model = attempt("The model", partial(_readable, settings.model or "", settings.revision))
    own = model if model and model.is_adapter else None
    base = attempt("The base", partial(_base_of, own, settings)) if own else model
    adapters = [own] if own else []
    for name, location in settings.adapters.items():
        if adapter := attempt(f"The adapter {name!r}", partial(_readable, location)):
            adapters.append(adapter)
    needs = attempt("Which GPUs it fits", partial(_memory_needs, base, own, settings)) if base else None
    if needs and (warning := stray_tower(needs.config, folder)):
        unknown.append(f"Warning: {warning}")
    placement = attempt("Which hosts load it", partial(place, base, adapters, settings, needs))
    return placement or place(None, [], settings, None), unknown


def _readable(location: str, revision: str | None = None) -> Source:
    source = find_source(location, revision)
    source.json(ADAPTER_CONFIG if source.is_adapter else MODEL_CONFIG)
    return source


def _base_of(adapter: Source, settings: Settings) -> Source:
    base = find_base(adapter, settings)
    base.json(MODEL_CONFIG)
    return base


def _memory_needs(base: Source, own: Source | None, settings: Settings) -> MemoryNeeds:
    config = load_config(own or base, base, settings)
    weights = count_weights(auto_class_for(config, base, settings), config, settings.trust_remote_code)
    context = context_length(config, tokenizer=None)
    context = min(context, settings.max_total_tokens or context)
    return MemoryNeeds(config, weights, context, read_adapter(own) if own else None, settings)
