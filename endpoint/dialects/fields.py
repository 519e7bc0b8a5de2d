"""Reading the bodies of the compatibility protocols, whose clients may send fields that we do not know."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from endpoint.errors import RequestError
from endpoint.request.options import Dialect, options_of, request_arguments
from endpoint.settings import Settings
from endpoint.values import as_bool, canonical_name, shown

Value = TypeVar("Value")

# What another route would honour. A reply that ignored one of these would look like a right answer.
PICTURES = ("images", "segs", "depths")
OPENAI_ONLY = (
    *("tools", "response_format", "json_schema", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
# These are stated, so that the protocol's defaults apply instead of the checkpoint's.
_NEUTRAL_SAMPLING = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}


class Fields:
    """A JSON object in which null means absent."""

    def __init__(self, value: object, name: str = "body") -> None:
        if not isinstance(value, Mapping):
            raise RequestError(name, f"must be a JSON object, not {shown(value)}")
        self._given: dict[str, Any] = {}
        for spelling, part in value.items():
            if part is None:
                continue
            key = canonical_name(spelling)
            if key in self._given and self._given[key] != part:
                raise RequestError(key, "is given twice with different values; keep one")
            self._given[key] = part

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def raw(self, name: str, default: object = None) -> Any:
        return self._given.get(name, default)

    def read(self, convert: Callable[[str, object], Value], *names: str) -> Value | None:
        """The value under any of `names`, which are spellings of one option."""
        found = {name: convert(name, self._given[name]) for name in names if name in self._given}
        first = next(iter(found.values()), None)
        if any(value != first for value in list(found.values())[1:]):
            raise RequestError(" and ".join(found), "mean the same but have different values; keep one")
        return first

    def flag(self, name: str, default: bool = False) -> bool:
        return as_bool(name, self.raw(name, default))

    def options(self, dialect: Dialect) -> dict[str, Any]:
        """The dialect's options that are given, read, and each under its main name."""
        values = {}
        for name, option in options_of(dialect).items():
            if name not in self._given and self._given.keys().isdisjoint(option.aliases):
                continue
            value = self.read(option.type.read, name, *option.aliases)
            if value is not None:
                values[name] = value
        return values

    def refuse(self, harmless: Mapping[str, tuple[object, ...]]) -> None:
        """Options that would change the output and that we lack, with the values that change nothing."""
        for name, values in harmless.items():
            if name in self._given and self._given[name] not in values:
                raise RequestError(name, "is not supported and would change the output; remove it")

    def refuse_misplaced(self, names: Iterable[str], remedy: str) -> None:
        for name in names:
            if self._given.get(name) not in (None, "", [], {}):
                raise RequestError(name, f"is not read here; {remedy}")


def protocol_arguments(
    options: Mapping[str, Any], settings: Settings, temperature: float, do_sample: bool
) -> dict[str, Any]:
    """The arguments of `Request`, with a protocol's defaults. No protocol sets a time limit."""
    defaults = _NEUTRAL_SAMPLING | {"temperature": temperature, "max_time": settings.max_time_limit}
    values: dict[str, Any] = {**defaults, **options}
    values["do_sample"] = do_sample and values["temperature"] > 0
    values["stop"] = tuple(text for text in values.get("stop", ()) if text)
    # llama.cpp's and vLLM's clients send -1 for "any".
    if values.get("seed") == -1:
        del values["seed"]
    return request_arguments(values)
