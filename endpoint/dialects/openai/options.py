"""The options that OpenAI's chat and completion bodies share, with vLLM's and llama.cpp's additions."""

from collections.abc import Callable, Iterator
from typing import Any

from endpoint.dialects.exchange import Deployment
from endpoint.dialects.fields import PICTURES, Fields, read_sampling, read_shared
from endpoint.errors import RequestError
from endpoint.request.constraint import Constraint, choice_constraint, parse_constraint, schema_constraint
from endpoint.values import as_choice, as_text

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "modalities": (["text"], []),
    "web_search_options": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "tool_prompt": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "ignore_eos": (False,),
    "stop_token_ids": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "logits_processors": ([],),
    "documents": ([],),
    "chat_template": ("",),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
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
_Reader = Callable[[Any, str], Constraint | None]
_READERS: dict[str, _Reader] = {
    "json": schema_constraint,
    "regex": lambda value, name: Constraint("regex", as_text(name, value)),
    "choice": choice_constraint,
    "grammar": parse_constraint,
}


def read_options(
    fields: Fields, deployment: Deployment, temperature: float, budget: int | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments of `Request`, given the route's defaults, and the client's names for some of them."""
    fields.refuse(_UNSUPPORTED)
    fields.refuse_misplaced(PICTURES, "send image_url parts in a chat message")
    fields.refuse_misplaced(("extra_body", "parameters"), "move its fields to the top level of the body")
    constraints = {name: found for name, found in _constraints(fields) if found is not None}
    if len(set(constraints.values())) > 1:
        raise RequestError(" and ".join(constraints), "each constrain the output; keep one")
    budget_names = ("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
    asked = fields.count(*budget_names)
    by_model = deployment.adapter_for(fields.raw("model"))
    adapter = fields.read(as_text, "adapter_id") or by_model
    if by_model not in (None, adapter):
        raise RequestError("model and adapter_id", "name different adapters; keep one")
    options = read_shared(fields, deployment.settings) | {
        "adapter": adapter,
        "sampling": read_sampling(fields, temperature, fields.flag("do_sample", True)),
        "n": fields.count("n") or 1,
        "distinct": fields.flag("distinct"),
        "constraint": next(iter(constraints.values()), None),
        "truncate": fields.count("truncate_prompt_tokens", "truncate"),
        "max_new_tokens": asked or budget,
        "fill_context": asked is None,
    }
    names = {
        "grammar": next(iter(constraints), "grammar"),
        "max_new_tokens": next((name for name in budget_names if name in fields), "max_tokens"),
    }
    return options, names


def wants_usage(fields: Fields) -> bool:
    return Fields(fields.raw("stream_options", {}), "stream_options").flag("include_usage")


def _constraints(fields: Fields) -> Iterator[tuple[str, Constraint | None]]:
    plain = {f"guided_{kind}": read for kind, read in _READERS.items()}
    plain |= {"grammar": parse_constraint, "json_schema": schema_constraint}
    plain |= {"ebnf": parse_constraint, "regex": _READERS["regex"]}  # SGLang's names
    for name, read in plain.items():
        if name in fields:
            yield name, read(fields.raw(name), name)
    if "response_format" in fields:
        yield "response_format", _response_format(Fields(fields.raw("response_format"), "response_format"))
    structured = Fields(fields.raw("structured_outputs", {}), "structured_outputs")
    structured.refuse(_UNSUPPORTED)
    for kind, read in _READERS.items():
        if kind in structured:
            yield f"structured_outputs.{kind}", read(structured.raw(kind), f"structured_outputs.{kind}")
    if structured.flag("json_object"):
        yield "structured_outputs.json_object", schema_constraint(_ANY_OBJECT, "structured_outputs")
    elif fields.raw("structured_outputs") and not any(kind in structured for kind in _READERS):
        raise RequestError("structured_outputs", f"needs one of {', '.join(_READERS)} and json_object")


def _response_format(form: Fields) -> Constraint | None:
    kinds = ("text", "json_object", "json_schema", "json", "regex", "ebnf", "gbnf", "choice")
    kind = as_choice("response_format.type", form.raw("type"), kinds)
    if kind == "text":
        return None
    # InferenceClient rewrites a JSON Schema format to {"type": "json_object", "value": schema}.
    if "value" in form:
        return parse_constraint({"type": kind, "value": form.raw("value")}, "response_format")
    if not kind.startswith("json"):
        raise RequestError("response_format.value", f"is missing; send the {kind} in it")
    if "schema" in form:
        return schema_constraint(form.raw("schema"), "response_format.schema")
    if kind == "json_schema" or "json_schema" in form:
        name = "response_format.json_schema"
        return schema_constraint(Fields(form.raw("json_schema"), name).raw("schema"), f"{name}.schema")
    return schema_constraint(_ANY_OBJECT, "response_format")
