"""Reads the weights that a plan names."""

import hashlib
from typing import Any

from accelerate import init_empty_weights

from endpoint.errors import SetupError
from endpoint.model import compat
from endpoint.model.adapters import NoAdapters
from endpoint.model.loaded import BASE, LoadedModel
from endpoint.model.plan import LoadPlan, plan_load
from endpoint.model.sources import explained
from endpoint.model.tokenizer import tokenizer_digest
from endpoint.settings import Settings


def load_model(path: str, settings: Settings) -> LoadedModel:
    """`path` is a model folder, an adapter folder, a Hub id or empty. Raises `SetupError`."""
    plan = plan_load(path, settings)
    return explained(f"{plan.source.location!r} cannot be loaded", lambda: _load(plan, settings))


def _load(plan: LoadPlan, settings: Settings) -> LoadedModel:
    if plan.source.is_adapter or settings.adapters:
        raise SetupError("adapters are not supported")
    model = _load_base(plan, settings)
    vocab_size = model.get_output_embeddings().weight.shape[0]
    digest = hashlib.sha256((plan.base.weights_digest() + tokenizer_digest(plan.tokenizer)).encode())
    return LoadedModel(
        model=model,
        tokenizer=plan.tokenizer,
        processor=plan.processor,
        adapters=NoAdapters(),
        name=plan.name,
        end_tokens=frozenset(token for token in plan.end_tokens if token < vocab_size),
        vocab_size=vocab_size,
        context_length=plan.context_length,
        default_sampling=plan.default_sampling,
        device=model.device,
        dtype=plan.precision.dtype,
        fingerprints={BASE: digest.hexdigest()},
        facts=plan.facts(),
    )


def _load_base(plan: LoadPlan, settings: Settings) -> Any:
    trust = {"trust_remote_code": settings.trust_remote_code}
    parameters = 0
    if plan.precision.device == "auto":
        with init_empty_weights():
            parameters = plan.auto_class.from_config(plan.config, **trust).num_parameters()
    model = plan.auto_class.from_pretrained(
        plan.base.location,
        config=plan.config,
        device_map=plan.precision.device_map(parameters),
        **trust,
        **plan.base.options,
        **plan.precision.quantization_options(),
        **compat.dtype_option(plan.precision.dtype),
    )
    return model.eval().requires_grad_(False)
