"""How a model that was trained for decisions is asked: its decision.json and decision_template.jinja."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from endpoint.errors import SetupError
from endpoint.files import read_text
from endpoint.model.sources import Source

CONFIG = "decision.json"
TEMPLATE = "decision_template.jinja"


@dataclass(frozen=True)
class DecisionConfig:
    """The fields are those of transformers, whose names for the types are `noul`, `choice` and `score`."""

    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    temperature: Mapping[str, float] = field(default_factory=dict)
    chat_template: str | None = None
    noul_options: Sequence[str] = ("true", "false")
    sanitize_control_tokens: bool = True
    # The subfolder of a LoRA that decisions need.
    adapter: str | None = None

    def labels_of(self, kind: str) -> Sequence[str]:
        return self.labels.get(kind) or (["Yes", "No"] if kind == "noul" else list(string.ascii_uppercase))


def read_decision_config(source: Source) -> DecisionConfig | None:
    if source.files.isdisjoint((CONFIG, TEMPLATE)):
        return None
    known = {each.name for each in fields(DecisionConfig)}
    given = {name: value for name, value in source.json(CONFIG).items() if name in known}
    if TEMPLATE in source.files:
        given["chat_template"] = read_text(source.path(TEMPLATE))
    config = DecisionConfig(**given)
    if fault := _fault(config):
        raise SetupError(f"{source.location}/{CONFIG}: {fault}")
    return config


def _fault(config: DecisionConfig) -> str | None:
    def are_strings(value: object) -> bool:
        return isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)

    if not isinstance(config.labels, dict) or not all(map(are_strings, config.labels.values())):
        return "labels must map each type of question to a list of strings"
    if not isinstance(config.temperature, dict) or not all(
        isinstance(value, int | float) and value > 0 for value in config.temperature.values()
    ):
        return "temperature must map each type of question to a number above 0"
    if not are_strings(config.noul_options) or sorted(config.noul_options) != ["false", "true"]:
        return 'noul_options must be "true" and "false", in either order'
    if not isinstance(config.sanitize_control_tokens, bool):
        return "sanitize_control_tokens must be true or false"
    if not isinstance(config.chat_template, str | None):
        return "chat_template must be a string"
    return None
