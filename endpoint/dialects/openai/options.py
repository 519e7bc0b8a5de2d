"""What the bodies of OpenAI's routes share, with vLLM's and llama.cpp's additions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from endpoint.dialects.exchange import Deployment
from endpoint.dialects.fields import PICTURES, Fields, protocol_arguments
from endpoint.errors import RequestError
from endpoint.request.constraint import Constraint, parse_constraint, schema_constraint
from endpoint.request.options import STRUCTURED_OUTPUTS, Dialect, options_of
from endpoint.request.tools import Tools, parse_tools
from endpoint.values import as_choice

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "modalities": (["text"], []),
    "web_search_options": (),
    "tool_prompt": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "ignore_eos": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "logits_processors": ([],),
    "documents": ([],),
    "chat_template": ("",),
    "guided_whitespace_pattern": (),
    "whitespace_pattern": (),
    "structural_tag": (),
    "disable_any_whitespace": (False,),
    "disable_additional_properties": (False,),
    "grammar_lazy": (False,),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "tfs_z": (1,),
    "lora": ([],),
}
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class OpenAIBody:
    # The options that were given, by their names in the table.
    options: dict[str, Any]
    # The arguments of `Request`, apart from the prompt.
    arguments: dict[str, Any]
    # The client's own names for the fields that the service's errors may blame.
    field_names: dict[str, str]

    @property
    def tools(self) -> Tools | None:
        parallel = self.options.get("parallel_tool_calls", True)
        return parse_tools(self.options.get("tools"), self.options.get("tool_choice"), parallel)

    @property
    def wants_usage(self) -> bool:
        return Fields(self.options.get("stream_options", {}), "stream_options").flag("include_usage")


def read_body(
    fields: Fields, deployment: Deployment, dialect: Dialect, temperature: float, budget: int | None
) -> OpenAIBody:
    """`temperature` and `budget` are the route's defaults."""
    fields.refuse(_UNSUPPORTED)
    fields.refuse_misplaced(PICTURES, "send image parts in a chat message")
    fields.refuse_misplaced(("extra_body", "parameters"), "move its fields to the top level of the body")
    options = fields.options(dialect)
    constraints = {name: found for name, found in _constraints(options) if found is not None}
    if len(set(constraints.values())) > 1:
        raise RequestError(" and ".join(constraints), "each constrain the output; keep one")
    by_id = options.get("adapter_id")
    limit = options_of(dialect)["max_output_tokens" if dialect == "responses" else "max_tokens"]
    arguments = protocol_arguments(options, deployment.settings, temperature, options.get("do_sample", True))
    arguments |= {
        "adapter": deployment.chosen(options.get("model"), by_id),
        "constraint": next(iter(constraints.values()), None),
        "truncate": options.get("truncate_prompt_tokens"),
        "max_new_tokens": options.get(limit.name, budget),
        "fill_context": limit.name not in options,
    }
    field_names = {
        "adapter_id": "adapter_id" if by_id else "model",
        "grammar": next(iter(constraints), "grammar"),
        "max_new_tokens": next((name for name in limit.aliases if name in fields), limit.name),
    }
    return OpenAIBody(options, arguments, field_names)


def _constraints(options: Mapping[str, Any]) -> Iterator[tuple[str, Constraint | None]]:
    """Every constraint in the body, with the name of the field that holds it."""
    for name, value in options.items():
        if isinstance(value, Constraint):
            yield name, value
    if "response_format" in options:
        yield "response_format", _response_format(options["response_format"], "response_format")
    text = Fields(options.get("text", {}), "text")
    if "format" in text:
        yield "text.format", _response_format(text.raw("format"), "text.format")
    structured = Fields(options.get("structured_outputs", {}), "structured_outputs")
    structured.refuse(_UNSUPPORTED)
    for kind, value_type in STRUCTURED_OUTPUTS.items():
        if kind in structured:
            name = f"structured_outputs.{kind}"
            yield name, value_type.read(name, structured.raw(kind))
    if structured.flag("json_object"):
        yield "structured_outputs.json_object", schema_constraint(_ANY_OBJECT, "structured_outputs")
    elif options.get("structured_outputs") and not any(kind in structured for kind in STRUCTURED_OUTPUTS):
        raise RequestError(
            "structured_outputs", f"needs one of {', '.join(STRUCTURED_OUTPUTS)} and json_object"
        )


def _response_format(value: object, name: str) -> Constraint | None:
    form = Fields(value, name)
    kinds = ("text", "json_object", "json_schema", "json", "regex", "ebnf", "gbnf", "choice")
    kind = as_choice(f"{name}.type", form.raw("type"), kinds)
    if kind == "text":
        return None
    # InferenceClient rewrites a JSON Schema format to {"type": "json_object", "value": schema}.
    if "value" in form:
        return parse_constraint({"type": kind, "value": form.raw("value")}, name)
    if not kind.startswith("json"):
        raise RequestError(f"{name}.value", f"is missing; send the {kind} in it")
    if "schema" in form or (name == "text.format" and kind == "json_schema"):
        return schema_constraint(form.raw("schema"), f"{name}.schema")
    if kind == "json_schema" or "json_schema" in form:
        wrapper = Fields(form.raw("json_schema"), f"{name}.json_schema")
        return schema_constraint(wrapper.raw("schema"), f"{name}.json_schema.schema")
    return schema_constraint(_ANY_OBJECT, name)
