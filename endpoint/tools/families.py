"""How each family of models writes a call. To add a family, add a row to `FORMATS`."""

import re
from dataclasses import dataclass

from endpoint.tools.notations import Bracketed, Notation, Tagged

PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class CallFormat:
    name: str
    # A chat template that matches all of these regular expressions writes this format.
    signs: tuple[str, ...]
    # Calls as the model writes them, the usual one first. NAME, ARGS and ID stand for the tool, its
    # arguments and an id of nine letters or digits. A call that starts with a marker may follow text.
    calls: tuple[str, ...]
    # None for JSON.
    notation: Notation | None = None
    # Where the calls of a reply form one list: what stands before it, between two calls and after it.
    listing: tuple[str, str, str] | None = None
    parallel: bool = True
    # Where text is a message with a header of its own: the header of an answer, that of a remark before
    # a call, and what ends such a remark.
    headers: tuple[str, str, str] | None = None
    # The marker that ends a reply with calls, if that is not the usual end token.
    end: str = ""
    # The template takes only ids of nine letters or digits.
    short_ids: bool = False


_HERMES_CALL = '<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>'
_HARMONY_RECIPIENTS = (
    "<|channel|>commentary to=functions.NAME",
    "<|channel|>analysis to=functions.NAME",
    "to=functions.NAME<|channel|>commentary",
)
_HARMONY_TYPES = (" <|constrain|>json", " json", " code", "")
_DEEPSEEK_LIST = ("<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>")  # noqa: RUF001

# A model that was not trained on calls repeats its first, so it gets only one.
GENERIC = CallFormat("generic", signs=(), calls=(_HERMES_CALL,), parallel=False)
# Its other forms depend on the tool, and are in call_forms.py.
LLAMA = CallFormat(
    "llama3",
    signs=(r"<\|start_header_id\|>|ipython|<\|python_tag\|>",),
    calls=('{"name": "NAME", "parameters": ARGS}',),
    parallel=False,
)
# The first that fits a template is used.
FORMATS = (
    CallFormat(
        "xml",
        signs=("<tool_call>", "<function=", "<parameter="),
        calls=("<tool_call>\n<function=NAME>\nARGS</function>\n</tool_call>",),
        notation=Tagged("<parameter=", ">", "", "</parameter>", padding="\n"),
    ),
    CallFormat(
        "glm",
        signs=("<tool_call>", "<arg_key>"),
        calls=("<tool_call>NAME\nARGS</tool_call>",),
        notation=Tagged("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        end="<|observation|>",
    ),
    CallFormat("hermes", signs=("<tool_call>",), calls=(_HERMES_CALL,)),
    CallFormat(
        "gemma4",
        signs=(r"<\|tool_call>",),
        calls=("<|tool_call>call:NAME ARGS<tool_call|>",),
        notation=Bracketed("{}", ":", quote='<|"|>'),
        end="<|tool_response>",
    ),
    CallFormat(
        "functiongemma",
        signs=("<start_function_call>",),
        calls=("<start_function_call>call:NAME ARGS<end_function_call>",),
        notation=Bracketed("{}", ":", quote="<escape>"),
        end="<start_function_response>",
    ),
    CallFormat(
        "harmony",
        signs=(r"<\|channel\|>", "to="),
        calls=tuple(f"{to}{kind}<|message|>ARGS" for to in _HARMONY_RECIPIENTS for kind in _HARMONY_TYPES),
        parallel=False,
        headers=(
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|><|start|>assistant",
        ),
        end="<|call|>",
    ),
    CallFormat(
        "mistral",
        signs=(r"\[TOOL_CALLS\]", r"\[ARGS\]"),
        calls=("[TOOL_CALLS]NAME[ARGS]ARGS", "[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGS"),
        short_ids=True,
    ),
    CallFormat(
        "mistral_list",
        signs=(r"\[TOOL_CALLS\]",),
        calls=('{"name": "NAME", "arguments": ARGS}', '{"name": "NAME", "arguments": ARGS, "id": "ID"}'),
        listing=("[TOOL_CALLS][", ", ", "]"),
        short_ids=True,
    ),
    CallFormat(
        "deepseek_v3",
        signs=("tool▁calls▁begin", "```json"),
        calls=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGS\n```<｜tool▁call▁end｜>",),  # noqa: RUF001
        listing=_DEEPSEEK_LIST,
    ),
    CallFormat(
        "deepseek_v31",
        signs=("tool▁calls▁begin",),
        calls=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGS<｜tool▁call▁end｜>",),  # noqa: RUF001
        listing=_DEEPSEEK_LIST,
    ),
    CallFormat(
        "lfm2",
        signs=(r"<\|tool_(list|call)_start\|>|List of tools: \[",),
        calls=("NAME ARGS",),
        notation=Bracketed("()", "="),
        listing=("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    LLAMA,
    GENERIC,
)


def choose_format(setting: str, template: str, has_python_tag: bool) -> CallFormat:
    """The format that the `tool_format` setting names, or with `auto` the one that the template writes."""

    def fits(candidate: CallFormat) -> bool:
        if setting != "auto":
            return candidate.name == setting
        # Llama 3.0 has the same headers, but neither the tag nor any training on calls.
        if candidate is LLAMA and not has_python_tag:
            return False
        return all(re.search(sign, template) for sign in candidate.signs)

    return next(filter(fits, FORMATS))
