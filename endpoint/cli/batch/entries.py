"""From rows and flags to the requests of a job."""

import difflib
import json
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from endpoint.cli.batch.notes import Notes
from endpoint.cli.batch.rows import InputRow, matching
from endpoint.dialects import handler
from endpoint.errors import RequestError
from endpoint.request import Request
from endpoint.request.options import options_of
from endpoint.settings import Settings
from endpoint.values import canonical_name, shown

# One line of output.
Record = dict[str, Any]
# Together these say which entry an output line belongs to.
LABEL_KEYS = ("line", "item", "adapter")
_PAYLOAD_KEYS = {"inputs", "parameters", *options_of("handler")}
_REPLY_KEYS = {"index", "generated_text", "finish_reason", "valid", "logprob", "alignment", "tool_calls"}
_REPLY_KEYS |= {"warnings", "details", "reasoning_content", "probabilities", "valid_probability", "fields"}
_REPLY_KEYS |= {"probability", "probability_bounds", "answers", "usage", "accepted", "quotes", *LABEL_KEYS}


@dataclass(frozen=True)
class Entry:
    """One request, and what its output lines begin with."""

    call: handler.Payload
    request: Request
    label: dict[str, Any] = field(default_factory=dict)
    # The user's own columns.
    kept: dict[str, Any] = field(default_factory=dict)
    # How many of its samples an earlier run has written.
    written: int = 0

    @property
    def line(self) -> int | None:
        return self.label.get("line")


@dataclass(frozen=True)
class JobOptions:
    """What the command line says about every row."""

    settings: Settings
    options: dict[str, Any]
    system: str | None = None
    prompt_column: str | None = None
    keep: Sequence[str] = ()

    def entry_for_prompt(self, prompt: str) -> Entry:
        call = self._parse({"inputs": prompt})
        return Entry(call, call.requests[0])

    def entries_for_rows(self, rows: Sequence[InputRow], notes: Notes) -> list[Entry]:
        # Parsed alone first, so that a bad flag is reported once and not for every line.
        self.entry_for_prompt("")
        output_names = {name: self._output_name(name, notes) for name in self.keep}
        entries = []
        lines_by_unknown: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in rows:
            try:
                payload = self._payload(row)
                unknown = tuple(key for key in payload if payload[key] is not None and not _is_option(key))
                if unknown:
                    lines_by_unknown[unknown].append(row.line)
                    continue
                call = self._parse(payload)
            except RequestError as error:
                notes.fail(row.line, str(error))
                continue
            kept = {output_names[name]: _strict_json(row.cells.get(name)) for name in self.keep}
            for item, request in enumerate(call.requests):
                label = {"line": row.line, "item": item} if call.batch else {"line": row.line}
                entries.append(Entry(call, request, label, kept))
        for unknown, lines in lines_by_unknown.items():
            notes.fail(lines[0], _about_unknown(unknown, lines))
        return entries

    def _output_name(self, column: str, notes: Notes) -> str:
        if column not in _REPLY_KEYS:
            return column
        name = free_name(column, self.keep)
        notes.warn(None, f"the output has a {column} of its own, so that column is kept as {name}")
        return name

    def _payload(self, row: InputRow) -> dict[str, Any]:
        if self.prompt_column:
            prompt = row.cells.get(self.prompt_column)
            if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
                raise RequestError(self.prompt_column, "is empty, so the row has no prompt")
            if not isinstance(prompt, str | list):
                raise RequestError(self.prompt_column, f"must be text or chat messages, not {shown(prompt)}")
            return {"inputs": prompt}
        if not isinstance(row.value, Mapping):
            return {"inputs": row.value}
        keys = list(row.value)
        columns = {keys[place] for name in row.cells for place in matching(name, keys)}
        return {key: value for key, value in row.value.items() if _is_option(key) or key not in columns}

    def _parse(self, payload: dict[str, Any]) -> handler.Payload:
        """What a line says outranks the flags."""
        parts = [payload, *(part for key, part in payload.items() if canonical_name(key) == "parameters")]
        own = set()
        for part in parts:
            if isinstance(part, Mapping):
                own |= {handler.option_name(key) for key, value in part.items() if value is not None}
        flags = {name: flag for name, flag in self.options.items() if name not in own and flag is not None}
        call = handler.parse(payload | flags, self.settings)
        if call.best_of > 1:
            reason = "is not available here, where samples are written as they finish; use n"
            raise RequestError("best_of", reason)
        if self.system is None:
            return call
        if call.return_full_text:
            raise RequestError("--system", "makes a chat of the prompt; leave out return_full_text")
        return replace(call, requests=tuple(_with_system(request, self.system) for request in call.requests))


def free_name(column: str, taken: Container[str]) -> str:
    """What a kept column is called if the output needs its name."""
    name = f"input_{column}"
    while name in taken:
        name = f"input_{name}"
    return name


def _with_system(request: Request, system: str) -> Request:
    prompt: Any = request.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if messages[0]["role"] == "system":
        return request
    return replace(request, prompt=({"role": "system", "content": system}, *messages))


def _is_option(key: str) -> bool:
    return handler.option_name(key) in _PAYLOAD_KEYS


def _about_unknown(keys: Sequence[str], lines: Sequence[int]) -> str:
    """One message for all the lines whose objects have these keys that are no options."""
    names = ",".join(key[:40] for key in keys[:8])
    verdict = "is not an option" if len(keys) == 1 else "are not options"
    message = f"{names}: {verdict}; name your own columns with --keep or --prompt-column"
    spelling = handler.option_name(keys[0])[:100]
    if nearest := difflib.get_close_matches(spelling, _PAYLOAD_KEYS, n=1, cutoff=0.8):
        message += f", or did you mean {nearest[0]!r}?"
    others = ", ".join(map(str, lines[1:6]))
    if len(lines) > 6:
        others += f" and {len(lines) - 6} more"
    return f"{message} (likewise line {others})" if others else message


def _strict_json(value: Any) -> Any:
    """Python writes a missing number as NaN, which other JSON readers refuse."""
    if isinstance(value, str):
        return value
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
