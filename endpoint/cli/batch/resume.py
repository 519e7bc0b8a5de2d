"""Going on from the lines that an interrupted job has written."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endpoint.cli.batch.entries import LABEL_KEYS, Entry
from endpoint.cli.batch.sinks import parse_record, writing
from endpoint.request import Image, Request, Sampling
from endpoint.request.constraint import Constraint
from endpoint.request.tools import Tool, Tools

if TYPE_CHECKING:
    from endpoint.service import Service

# The settings that change what a request gives and are in no model's fingerprint. The others, such as a
# smaller batch after running out of memory, may differ between the runs of one job.
_DEFINING_SETTINGS = (
    "chat_template",
    "template",
    "alignment",
    "max_new_tokens",
    "max_time",
    "max_total_tokens",
    "json_whitespace",
    "image_splitting",
    "tool_format",
)

# Markers hold a digest of these fields, in this order. Any other counts only if it is set, so that a release
# with a new option still knows an unfinished job.
_ALWAYS_DIGESTED: dict[type, str] = {
    Request: """prompt template images truncate adapter tools chat_template_kwargs enable_thinking
        reasoning_effort continue_final_message add_generation_prompt max_reasoning_tokens answer_only
        ignores_thought sampling seed n distinct constraint forced_prefix alignment max_attempts particles
        max_new_tokens fill_context max_time stop stop_token_ids skip_special_tokens logprobs prompt_logprobs
        probabilities""",
    Sampling: """do_sample temperature top_p top_k min_p typical_p repetition_penalty frequency_penalty
        presence_penalty min_new_tokens logit_bias""",
    Image: "source kind low_detail",
    Constraint: "kind source",
    Tools: "offered choice name parallel allowed",
    Tool: "name description parameters",
}


def job_digest(entries: Sequence[Entry], service: "Service") -> str:
    """Changes with any prompt, option, kept cell, weight or calibration."""
    settings = [getattr(service.settings, name) for name in _DEFINING_SETTINGS]
    digest = hashlib.sha256(ascii(settings).encode())
    if service.calibration:
        digest.update(service.calibration.as_json().encode())
    weights = service.loaded.fingerprints
    default = service.loaded.adapters.default
    for entry in entries:
        # A name that is spelt in another way may mean any of them.
        fingerprint = weights.get(entry.request.adapter or default, sorted(weights.values()))
        shape = (entry.call.details, entry.call.return_full_text)
        digest.update(ascii((entry.label, entry.kept, _plain(entry.request), shape, fingerprint)).encode())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        names = _ALWAYS_DIGESTED.get(type(value), "").split()
        names += [each.name for each in fields(value) if getattr(value, each.name) != each.default]
        return {name: _plain(getattr(value, name, False)) for name in names}
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    # A set's order differs from one process to the next.
    return sorted(value) if isinstance(value, frozenset) and len(value) > 1 else value


def remaining_entries(output: Path, entries: Sequence[Entry]) -> list[Entry]:
    """Cuts the output back to what the job can build on, and returns the entries that lack samples."""
    by_label = {_key(entry.label): entry for entry in entries}
    counts: Counter[str] = Counter()
    size = 0
    last_key = ""
    last_start = 0
    with writing(output):
        with output.open("rb") as file:
            for line in file:
                record = parse_record(line)
                if record is None or not line.endswith(b"\n") or _key(record) not in by_label:
                    break
                if _key(record) != last_key:
                    last_key = _key(record)
                    last_start = size
                counts[last_key] += 1
                size += len(line)
        last = by_label[last_key].request if last_key in by_label else None
        if last and last.distinct and counts[last_key] < last.n:
            # New samples would not be held apart from those in the file, so this entry starts again.
            del counts[last_key]
            size = last_start
        os.truncate(output, size)

    remaining = []
    for key, entry in by_label.items():
        ran_out = entry.request.distinct and counts[key] > 0
        if counts[key] < entry.request.n and not ran_out:
            remaining.append(replace(entry, written=counts[key]))
    return remaining


def _key(labelled: Mapping[str, Any]) -> str:
    return repr([labelled.get(name) for name in LABEL_KEYS])
