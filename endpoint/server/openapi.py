"""The request bodies that /docs shows. They only describe: the dialects do the checking."""

from typing import Any, get_args

from endpoint.dialects.exchange import Json
from endpoint.request import Alignment
from endpoint.settings import ResponseStyle


def _field(kind: str | list[str], meaning: str, **more: Any) -> Json:
    return {"type": kind, "description": meaning} | more


def _body(example: Json, required: str, properties: Json) -> Json:
    schema = {"type": "object", "required": [required], "properties": properties}
    return {
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": schema, "example": example}},
        }
    }


_STRINGS = {"type": "array", "items": {"type": "string"}}
_STRING = {"type": "string"}
_SCHEMA = {"type": "object", "description": "A JSON Schema"}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": properties}


def _typed(kind: str, content: Json) -> Json:
    """OpenAI's way to tag a value, as in {"type": "text", "text": ...}."""
    return _object("type", kind, type={"const": kind}, **{kind: content})


_PART = {
    "anyOf": [
        _typed("text", _STRING),
        _typed("image_url", _object("url", url=_STRING, detail={"enum": ["auto", "low", "high"]})),
    ]
}
_CALL = _typed("function", _object("name", "arguments", name=_STRING, arguments=_STRING))
_TOOL = _typed("function", _object("name", name=_STRING, description=_STRING, parameters=_SCHEMA))
_STREAM = {"stream": _field("boolean", "Send server-sent events as tokens are made", default=False)}
_MESSAGES = _field(
    "array",
    "The conversation",
    items={
        "type": "object",
        "required": ["role"],
        "properties": {
            "role": {"enum": ["system", "developer", "user", "assistant", "tool", "ipython"]},
            "content": _field(["string", "array"], "Text, or parts of type text and image_url", items=_PART),
            "tool_calls": _field("array", "The calls that an assistant message made", items=_CALL),
            "tool_call_id": _field("string", "The call that a tool message answers"),
        },
    },
)
_GRAMMAR = {
    "description": "GBNF text with start rule root, or a typed value",
    "anyOf": [
        {"type": "string"},
        {
            "type": "object",
            "required": ["type", "value"],
            "properties": {
                "type": {"enum": ["ebnf", "json", "regex", "choice"]},
                "value": {"description": "GBNF text, a JSON Schema, a pattern or a list of strings"},
            },
        },
    ],
}
_SHARED = {
    "temperature": _field("number", "0 is greedy", minimum=0),
    "top_p": _field("number", "Keep the likeliest tokens that add up to this", minimum=0, maximum=1),
    "top_k": _field("integer", "Keep this many tokens; 0 keeps all"),
    "min_p": _field("number", "Drop tokens below this share of the likeliest", minimum=0, maximum=1),
    "typical_p": _field("number", "Locally typical sampling", maximum=1),
    "repetition_penalty": _field("number", "As in transformers; 1 is off"),
    "frequency_penalty": _field("number", "Subtracted for each earlier use", minimum=-2, maximum=2),
    "presence_penalty": _field("number", "Subtracted for any earlier use", minimum=-2, maximum=2),
    "seed": _field("integer", "Makes sampling repeatable"),
    "stop": _field(["string", "array"], "Ends the text, and is left out of it", items=_STRING),
    "max_time": _field("number", "A limit in seconds"),
    "grammar": _GRAMMAR,
    "alignment": _field("string", "How samples are drawn under the grammar", enum=list(get_args(Alignment))),
    "adapter_id": _field("string", "A named adapter, or base"),
}
_SAMPLES = {
    "n": _field("integer", "How many samples", minimum=1, default=1),
    "distinct": _field("boolean", "Whether their texts must differ", default=False),
}
_TOOLS = {
    "tools": _field("array", "Functions that the model may call, in OpenAI's form", items=_TOOL),
    "tool_choice": {
        "description": "Whether a function must be called, or which",
        "anyOf": [{"enum": ["auto", "none", "required"]}, _typed("function", _object("name", name=_STRING))],
    },
}
_TGI = _SHARED | {
    "max_new_tokens": _field("integer", "A limit in tokens", minimum=1),
    "min_new_tokens": _field("integer", "No end token before this many"),
    "do_sample": _field("boolean", "Sample instead of taking the likeliest token"),
    "template": _field(
        "string", "Whether a string is one user turn or the whole prompt", enum=["chat", "raw"]
    ),
    "truncate": _field("integer", "Keep only this many of the prompt's last tokens"),
    "return_full_text": _field("boolean", "Put the prompt before the text", default=False),
    "details": _field("boolean", "Add tokens, log-probabilities and counts", default=False),
    "decoder_input_details": _field("boolean", "Add the prompt's log-probabilities", default=False),
    "top_n_tokens": _field("integer", "Alternatives for each token", maximum=20),
    "best_of": _field("integer", "Draw this many and return the likeliest"),
}
_OPENAI = {
    "model": _field("string", "An adapter's name; anything else means the served model"),
    "max_tokens": _field("integer", "A limit in tokens; max_completion_tokens is the same", minimum=1),
    "logit_bias": _field(
        "object", "Token ids, and what to add to their logits", additionalProperties={"type": "number"}
    ),
    "response_format": {
        "anyOf": [
            _object("type", type={"enum": ["text", "json_object"]}),
            _typed("json_schema", _object("schema", name=_STRING, schema=_SCHEMA)),
            _object("type", "value", type={"const": "regex"}, value=_STRING),
        ]
    },
    "structured_outputs": _object(json=_SCHEMA, regex=_STRING, choice=_STRINGS, grammar=_STRING)
    | {"description": "vLLM's form; give one"},
    "json_schema": _field("object", "llama.cpp's name for a schema"),
    "stream_options": _field("object", "include_usage adds a last chunk with the counts"),
    **_STREAM,
    **_SAMPLES,
    **_SHARED,
}
_QUESTION = [{"role": "user", "content": "Is the sky blue?"}]
_YES_OR_NO = 'root ::= "yes" | "no"'
_IMAGES = {
    name: _STRINGS | {"description": f"Base64, one for each <{name[:-1]}>"}
    for name in ("images", "segs", "depths")
}
_STYLE = {"response_style": _field("string", "The reply's shape", enum=list(get_args(ResponseStyle)))}

HANDLER = _body(
    {"inputs": "Is the sky blue?", "parameters": {"grammar": _YES_OR_NO}},
    "inputs",
    {
        "inputs": _field(["string", "array"], "A string, chat messages, or a list of either"),
        "parameters": {"type": "object", "properties": _TGI | _SAMPLES | _TOOLS | _IMAGES | _STYLE},
        **_STREAM,
    },
)
GENERATE = _body(
    {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}},
    "inputs",
    {"inputs": _field("string", "The whole prompt"), "parameters": {"type": "object", "properties": _TGI}},
)
TOKENIZE = _body({"inputs": "Hello"}, "inputs", {"inputs": _field("string", "The whole prompt")})
CHAT_TOKENIZE = _body({"messages": _QUESTION}, "messages", {"messages": _MESSAGES} | _TOOLS)
CHAT = _body(
    {"messages": _QUESTION, "grammar": _YES_OR_NO},
    "messages",
    {
        "messages": _MESSAGES,
        "logprobs": _field("boolean", "Add each token's log-probability", default=False),
        "top_logprobs": _field("integer", "Alternatives for each token", maximum=20),
        "parallel_tool_calls": _field("boolean", "Allow several calls in one message", default=True),
        **_TOOLS,
        **_OPENAI,
    },
)
COMPLETION = _body(
    {"prompt": "def add(a, b):\n    return", "max_tokens": 8, "temperature": 0},
    "prompt",
    {
        "prompt": _field(["string", "array"], "The text before the cursor, or a list of such texts"),
        "suffix": _field("string", "The text after the cursor"),
        "logprobs": _field("integer", "Add log-probabilities, with this many alternatives", maximum=20),
        "echo": _field("boolean", "Put the prompt before the text", default=False),
        "best_of": _field("integer", "Draw this many and return the likeliest n"),
        **_OPENAI,
    },
)
WORKER = _body(
    {"prompt": "USER: Hello ASSISTANT:", "max_new_tokens": 16, "stop": "</s>"},
    "prompt",
    {
        "prompt": _field("string", "Already templated, with a marker for each image"),
        "max_new_tokens": _field("integer", "A limit in tokens, cut to 1024", default=256),
        "model": _OPENAI["model"],
        **_IMAGES,
        **_SHARED,
    },
)
