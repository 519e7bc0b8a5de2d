"""The sampling options that a checkpoint states."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from endpoint.decoding.penalties import FOR_FREE_TEXT
from endpoint.errors import RequestError
from endpoint.request import Sampling
from endpoint.request.options import options_of
from endpoint.request.value_types import whole

log = logging.getLogger(__name__)

_WARPERS = ("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p")
# What `generate` would take from the checkpoint and the engine cannot do, each with the value that is off.
_UNSUPPORTED = {"num_beams": 1, "encoder_repetition_penalty": 1, "exponential_decay_length_penalty": None}


def stated_sampling(generation: Mapping[str, Any], config: Mapping[str, Any]) -> Sampling:
    """Without a generation config, `generate` finds the rules for free text in the model's own config."""
    stated = generation or {name: config.get(name) for name in FOR_FREE_TEXT}
    for name, off in _UNSUPPORTED.items():
        if stated.get(name) not in (None, off):
            log.warning("generation_config.json sets %s = %.80r, which is not supported", name, stated[name])
    options = options_of("handler")
    sampling = Sampling()
    for name in (*_WARPERS, *FOR_FREE_TEXT):
        if (value := stated.get(name)) is not None:
            kind = options[name].type if name in options else whole(0)
            try:
                sampling = replace(sampling, **{name: kind.read(name, value)})
            except RequestError as error:
                log.warning("generation_config.json has %s = %.80r, which is unused: %s", name, value, error)
    return sampling
