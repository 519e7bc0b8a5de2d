"""Reading the bodies of the compatibility protocols, whose clients may send fields that we do not know."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any, TypeVar, get_args

from endpoint.errors import RequestError
from endpoint.events import Finished
from endpoint.request import Alignment, Sampling
from endpoint.settings import Settings
from endpoint.values import as_bool, as_choice, as_float, as_int, as_texts, canonical_name, shown

Value = TypeVar("Value")

# What another route would honour. A reply that ignored one of these would look like a right answer.
PICTURES = ("images", "segs", "depths")
OPENAI_ONLY = (
    *("tools", "response_format", "json_schema", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


class Fields:
    """A JSON object in which null means absent."""

    def __init__(self, value: object, name: str = "body") -> None:
        if not isinstance(value, Mapping):
            raise RequestError(name, f"must be a JSON object, not {shown(value)}")
        self._given: dict[str, Any] = {}
        for spelling, part in value.items():
            key = canonical_name(spelling)
            if (
                part is not None
                and self._given.setdefault(key, part) is not part
                and self._given[key] != part
            ):
                raise RequestError(key, "is given twice with different values; keep one")

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def raw(self, name: str, default: object = None) -> Any:
        return self._given.get(name, default)

    def read(self, convert: Callable[[str, object], Value], *names: str) -> Value | None:
        """The value under any of `names`, which are spellings of one option."""
        found = {name: convert(name, self._given[name]) for name in names if name in self._given}
        first = next(iter(found.values()), None)
        if any(value != first for value in found.values()):
            raise RequestError(" and ".join(found), "mean the same but have different values; keep one")
        return first

    def flag(self, name: str, default: bool = False) -> bool:
        return as_bool(name, self.raw(name, default))

    def number(self, default: float, *names: str) -> float:
        value = self.read(as_float, *names)
        return default if value is None else value

    def count(self, *names: str, low: int = 1, high: int | None = None) -> int | None:
        def within(name: str, value: object) -> int:
            number = as_int(name, value)
            if number < low or (high is not None and number > high):
                bounds = f"at least {low}" if high is None else f"between {low} and {high}"
                raise RequestError(name, f"must be {bounds}, not {shown(number)}")
            return number

        return self.read(within, *names)

    def refuse(self, harmless: Mapping[str, tuple[object, ...]]) -> None:
        """Options that would change the output and that we lack, with the values that change nothing."""
        for name, values in harmless.items():
            if name in self._given and self._given[name] not in values:
                raise RequestError(name, "is not supported and would change the output; remove it")

    def refuse_misplaced(self, names: Iterable[str], remedy: str) -> None:
        for name in names:
            if self._given.get(name) not in (None, "", [], {}):
                raise RequestError(name, f"is not read here; {remedy}")


def read_sampling(fields: Fields, temperature: float, do_sample: bool = True) -> Sampling:
    """Every option is stated, so that the protocol's defaults apply instead of the checkpoint's."""
    temperature = fields.number(temperature, "temperature")
    return Sampling(
        do_sample=do_sample and temperature > 0,
        temperature=temperature,
        top_p=fields.number(1.0, "top_p"),
        top_k=fields.read(as_int, "top_k") or 0,
        min_p=fields.number(0.0, "min_p"),
        typical_p=fields.number(1.0, "typical_p"),
        repetition_penalty=fields.number(1.0, "repetition_penalty", "repeat_penalty"),
        frequency_penalty=fields.number(0.0, "frequency_penalty"),
        presence_penalty=fields.number(0.0, "presence_penalty"),
        min_new_tokens=fields.count("min_new_tokens", "min_tokens", low=0),
        logit_bias=fields.read(_as_biases, "logit_bias") or (),
    )


def _as_biases(name: str, value: object) -> tuple[tuple[int, float], ...]:
    # llama.cpp's clients send a list of pairs.
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, list) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
        raise RequestError(name, 'must map token ids to numbers, as in {"42": -100}')
    return tuple((as_int(name, token), as_float(name, bias)) for token, bias in pairs)


def read_shared(fields: Fields, settings: Settings) -> dict[str, Any]:
    """The arguments of `Request` that every protocol spells alike. No protocol sets a time limit."""
    seed = fields.read(as_int, "seed")
    stop = fields.read(as_texts, "stop", "stop_sequences") or ()
    return {
        # llama.cpp's and vLLM's clients send -1 for "any".
        "seed": None if seed == -1 else seed,
        "stop": tuple(filter(None, stop)),
        "alignment": fields.read(
            lambda name, value: as_choice(name, value, get_args(Alignment)), "alignment"
        ),
        "max_attempts": fields.count("max_attempts"),
        "particles": fields.count("particles"),
        "max_time": fields.number(settings.max_time_limit, "max_time"),
    }


def verdict(finished: Finished) -> dict[str, Any]:
    """What a grammar and an alignment add to a sample, as extra fields of any protocol's reply."""
    alignment = asdict(finished.alignment) if finished.alignment else None
    extras = {"valid": finished.valid, "logprob": finished.logprob, "alignment": alignment}
    return {name: value for name, value in extras.items() if value is not None}


def tool_calls(finished: Finished) -> list[dict[str, Any]]:
    return [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in finished.tool_calls
    ]
