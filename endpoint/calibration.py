"""A calibration file, and what it does to the odds of a question. docs/calibration.md has the format."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from endpoint.errors import RequestError, SetupError
from endpoint.files import read_text
from endpoint.values import as_float, as_text, parse_json, shown

Value = TypeVar("Value")

_FORMAT = "grammar-endpoint-calibration"
_VERSION = 1
# Rarer labels count as this likely, so that one wrong label does not decide the temperature.
_LEAST_PROBABILITY = 1e-6


def floored_log(probabilities: ArrayLike) -> NDArray[np.float64]:
    return np.log(np.maximum(probabilities, _LEAST_PROBABILITY))


@dataclass(frozen=True)
class Scaling:
    temperature: float
    biases: tuple[float, ...]

    def apply(self, probabilities: ArrayLike) -> NDArray[np.float64]:
        """The labels are the last axis. One that the model cannot write stays impossible."""
        logits = floored_log(probabilities) / self.temperature + self.biases
        logits = np.where(np.greater(probabilities, 0), logits, -np.inf)
        return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


@dataclass(frozen=True)
class Asking:
    """What a request asks, apart from the weights that answer."""

    # Of the template, the instructions and the labels.
    digest: str
    # For a grammar of choices: the last user message, in which some of the instructions may be.
    text: str = ""


@dataclass(frozen=True)
class CalibratedQuestion:
    name: str
    digest: str
    # What the text of every labelled row began and ended with.
    opening: str
    closing: str
    labels: tuple[str, ...]
    scaling: Scaling
    # None accepts no answer.
    threshold: float | None

    def decide(self, probabilities: ArrayLike) -> tuple[NDArray[np.float64], bool]:
        """The calibrated probabilities, and whether the likeliest label is accepted."""
        scaled = self.scaling.apply(probabilities)
        return scaled, self.threshold is not None and bool(scaled.max() >= self.threshold)


@dataclass(frozen=True)
class Weights:
    fingerprint: str
    # These are in the fingerprint, and say how to get it again.
    model: str
    quantization: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.model} with quantization {self.quantization} and dtype {self.dtype}"


@dataclass(frozen=True)
class Calibration:
    max_error: float
    weights: Weights
    questions: tuple[CalibratedQuestion, ...]

    def check(self, fingerprints: Iterable[str], served: Mapping[str, Any]) -> None:
        """A deployment that could never apply its calibration is a mistake."""
        if self.weights.fingerprint not in fingerprints:
            raise SetupError(
                f"calibration: the file was fitted on other weights, {self.weights}, and these have "
                f"quantization {served['quantization']} and dtype {served['dtype']}; "
                "load those, or run `endpoint calibrate` on these"
            )

    def find(self, fingerprint: str, asking: Asking) -> CalibratedQuestion | None:
        if fingerprint != self.weights.fingerprint:
            return None
        for each in self.questions:
            is_framed = asking.text.startswith(each.opening) and asking.text.endswith(each.closing)
            if each.digest == asking.digest and is_framed:
                return each
        return None

    def __str__(self) -> str:
        names = ", ".join(each.name for each in self.questions if each.threshold is not None)
        return f"at most {100 * self.max_error:g}% error on {names}, for {self.weights}"

    def as_json(self) -> str:
        return json.dumps({"format": _FORMAT, "version": _VERSION, **asdict(self)}, indent=2) + "\n"


def read_calibration(path: str) -> Calibration:
    path = os.path.expanduser(path)
    try:
        return _calibration(parse_json(path, read_text(path)))
    except RequestError as error:
        where = "" if error.field == path else f"{path}: "
        raise SetupError(f"calibration: {where}{error}") from None


def _calibration(file: Any) -> Calibration:
    if not isinstance(file, dict) or file.get("format") != _FORMAT:
        raise RequestError("format", f"is not {_FORMAT}; name a file that `endpoint calibrate` wrote")
    if (version := _read(file, "version", as_float)) != _VERSION:
        raise RequestError("version", f"is {version:g}, and this release reads {_VERSION}; upgrade it")
    names = ("fingerprint", "model", "quantization", "dtype")
    weights = Weights(*(_read(file.get("weights"), name, as_text) for name in names))
    return Calibration(_read(file, "max_error", _share), weights, _read(file, "questions", _each(_question)))


def _question(field: str, entry: Any) -> CalibratedQuestion:
    labels = _read(entry, "labels", _each(as_text))
    given = entry.get("scaling")
    scaling = Scaling(_read(given, "temperature", as_float), _read(given, "biases", _each(as_float)))
    if scaling.temperature <= 0 or len(scaling.biases) != len(labels):
        raise RequestError("scaling", "needs a temperature above 0 and one bias for each label")
    name, digest, opening, closing = (
        _read(entry, key, as_text) for key in ("name", "digest", "opening", "closing")
    )
    threshold = _read(entry, "threshold", lambda key, value: None if value is None else _share(key, value))
    return CalibratedQuestion(name, digest, opening, closing, labels, scaling, threshold)


def _read(record: object, key: str, read: Callable[[str, Any], Value]) -> Value:
    if not isinstance(record, Mapping) or key not in record:
        raise RequestError(key, "is missing; write the file again with `endpoint calibrate`")
    return read(key, record[key])


def _each(read: Callable[[str, Any], Value]) -> Callable[[str, Any], tuple[Value, ...]]:
    def read_all(field: str, values: object) -> tuple[Value, ...]:
        if not isinstance(values, list) or not values:
            raise RequestError(field, f"must be a list that is not empty, not {shown(values)}")
        return tuple(read(field, value) for value in values)

    return read_all


def _share(field: str, value: object) -> float:
    if not 0 <= (share := as_float(field, value)) <= 1:
        raise RequestError(field, f"must be between 0 and 1, not {share}")
    return share
