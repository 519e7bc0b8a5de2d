"""Each route's body: its prompt, its options from the table, and an example that runs."""

from endpoint.dialects.exchange import Json
from endpoint.request.options import Dialect, options_of
from endpoint.request.questions import PARTS, QUESTIONS
from endpoint.request.value_types import INTEGER, STRING, Schema, array, described, either, mapping, record


def _options(dialect: Dialect) -> dict[str, Schema]:
    schemas = {}
    for name, option in options_of(dialect).items():
        meaning = option.meaning
        if option.aliases and dialect != "handler":
            meaning += f". Also called {', '.join(option.aliases)}"
        schemas[name] = described(option.type.schema, meaning)
    return schemas


def _body(example: Json, *required: str, **properties: Schema) -> Json:
    return {"schema": record(*required, **properties), "example": example}


_MESSAGES = array(
    record(
        "role",
        role={"enum": ["system", "developer", "user", "assistant", "tool", "ipython"]},
        content=either(STRING, array(described(record("type"), "Text or an image, as OpenAI defines them"))),
    )
)
_ITEM = described(record(), "A message, a reasoning item, a call or its output, as OpenAI defines them")
_PROMPT = either(STRING, array(INTEGER))
_WHOLE_PROMPT = described(STRING, "The whole prompt")
_QUESTION = "Is the sky blue?"
_CHAT = [{"role": "user", "content": _QUESTION}]
_YES_OR_NO = 'root ::= "yes" | "no"'
_ADAPTER_NAME = described(STRING, "What requests give as model or adapter_id")

HANDLER = _body(
    {"inputs": _QUESTION, "parameters": {"grammar": _YES_OR_NO}},
    "inputs",
    inputs=described(
        either(STRING, _MESSAGES, array(either(STRING, _MESSAGES))),
        "A string, chat messages, or a list of either",
    ),
    parameters=described(record(**_options("handler")), "Each may also be given beside inputs"),
    stream=_options("handler")["stream"],
)
GENERATE = _body(
    {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}},
    "inputs",
    inputs=_WHOLE_PROMPT,
    parameters=record(**_options("tgi")),
)
TOKENIZE = GENERATE | {"example": {"inputs": "Hello"}}
CHAT = _body({"messages": _CHAT, "grammar": _YES_OR_NO}, "messages", messages=_MESSAGES, **_options("chat"))
COMPLETION = _body(
    {"prompt": "def add(a, b):\n    return", "max_tokens": 8, "temperature": 0},
    "prompt",
    prompt=described(either(_PROMPT, array(_PROMPT)), "Text or token ids, or a list of either"),
    **_options("completions"),
)
RESPONSE = _body(
    {"input": _QUESTION, "grammar": _YES_OR_NO},
    "input",
    input=described(either(STRING, array(_ITEM)), "The whole conversation, as nothing is stored"),
    **_options("responses"),
)
_JSON_OR_TEXT = {"type": ["string", "object", "array"]}
_CALL_ITEM = record(
    "type",
    "call_id",
    type={"enum": ["function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"]},
    **dict.fromkeys(("call_id", "name", "arguments", "input"), STRING),
    output=PARTS,
)
DECISION = _body(
    {
        "input": "I was charged twice.",
        "questions": [{"type": "predicate", "instructions": "Is it about money?"}],
    },
    "input",
    "questions",
    input=either(STRING, array(either(record("role", "content", role=STRING, content=PARTS), _CALL_ITEM))),
    questions=QUESTIONS.schema,
    **_options("decisions"),
)
_CRITERIA = described({"type": ["object", "array"]}, "Each option with its description, or a list of levels")
SYSTEM_ONE = _body(
    {
        "state": "I was charged twice.",
        "questions": {"money": {"type": "noul", "instructions": "About money?"}},
    },
    "state",
    "questions",
    state=_JSON_OR_TEXT,
    questions=mapping(
        record(
            "type", type={"enum": ["noul", "choice", "score"]}, instructions=_JSON_OR_TEXT, criteria=_CRITERIA
        )
    ),
    assets=described(
        mapping(record("data_base64", data_base64=STRING)), "Images, by the text that stands for each"
    ),
    **_options("decisions"),
)
WORKER = _body(
    {"prompt": "USER: Hello ASSISTANT:", "max_new_tokens": 16, "stop": "</s>"},
    "prompt",
    prompt=described(STRING, "Already templated, with a marker for each image"),
    **_options("llava"),
)
LOAD_ADAPTER = _body(
    {"lora_name": "sql", "lora_path": "sql"},
    "lora_name",
    "lora_path",
    lora_name=_ADAPTER_NAME,
    lora_path=described(STRING, "A folder inside adapter_folder"),
)
UNLOAD_ADAPTER = _body({"lora_name": "sql"}, "lora_name", lora_name=_ADAPTER_NAME)
