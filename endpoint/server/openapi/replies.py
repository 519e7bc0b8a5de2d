"""Each route's replies. The fields that every protocol shares come from the table of results."""

from typing import get_args

from endpoint.dialects.results import RESULTS
from endpoint.events import FinishReason
from endpoint.request.value_types import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    STRING,
    Schema,
    array,
    described,
    either,
    mapping,
    record,
)


def _or_null(schema: Schema) -> Schema:
    return either(schema, {"type": "null"})


_RESULTS = {result.name: described(result.schema, result.meaning) for result in RESULTS}
_THOUGHT = described(STRING, "What a reasoning model thought before it answered")
_WARNINGS = described(array(STRING), "What may make the reply other than was meant")
_EXHAUSTED = described(BOOLEAN, "With distinct: the grammar has no other strings")
_FINISH_REASON = {"enum": list(get_args(FinishReason))}
_CALL = record(id=STRING, type={"const": "function"}, function=record(name=STRING, arguments=STRING))
_FINGERPRINT = described(STRING, "The digest of the weights")

_TOKEN = record("id", "text", id=INTEGER, text=STRING, logprob=_or_null(NUMBER), special=BOOLEAN)
_COUNTS = {"finish_reason": _FINISH_REASON, "generated_tokens": INTEGER, "seed": _or_null(INTEGER)}
_SEQUENCE = _COUNTS | {
    "prompt_tokens": INTEGER,
    "reasoning_tokens": INTEGER,
    "prefill": array(_TOKEN),
    "tokens": array(_TOKEN),
    "top_tokens": array(array(_TOKEN)),
}
_DETAILS = record(**_SEQUENCE, best_of_sequences=array(record(generated_text=STRING, **_SEQUENCE)))
_SAMPLE = {"reasoning_content": _THOUGHT, "tool_calls": array(_CALL), **_RESULTS, "warnings": _WARNINGS}
_ITEM = record(
    "generated_text",
    "finish_reason",
    generated_text=STRING,
    finish_reason=_FINISH_REASON,
    **_SAMPLE,
    details=_DETAILS,
)
_TEXTS = either(array(STRING), array(array(STRING)))

HANDLER = either(
    described(array(_ITEM), "One item for each sample"),
    described(array(array(_ITEM)), "For a list of prompts"),
    described(_TEXTS, "With response_style strings"),
    described(record("prediction", prediction=_TEXTS), "With response_style prediction"),
)
GENERATED = record("generated_text", generated_text=STRING, **_SAMPLE, details=_DETAILS)
TGI_EVENT = record(
    "token",
    index=INTEGER,
    token=_TOKEN,
    reasoning=described(STRING, "What the token adds to the thought"),
    top_tokens=array(_TOKEN),
    item=described(INTEGER, "With several prompts or samples: the prompt's place"),
    sample=described(INTEGER, "With several prompts or samples: the sample's place"),
    generated_text=described(
        _or_null(STRING), "Null until a sample's last event, which has all that follows"
    ),
    details=_or_null(record(**_COUNTS, input_length=INTEGER)),
    **_SAMPLE,
    exhausted=_EXHAUSTED,
)
TGI_ERROR = record("error", "error_type", error=STRING, error_type=STRING)
SPANS = array(record(id=INTEGER, text=STRING, start=INTEGER, stop=INTEGER))
CHAT_SPANS = record(tokenize_response=SPANS, templated_text=STRING)

_ANSWERED_BY = {
    "model": described(STRING, "The adapter that was asked for, or else the served model"),
    "adapter": described(STRING, "The adapter that answered"),
    "system_fingerprint": _FINGERPRINT,
}
_REASONING_TOKENS = record(reasoning_tokens=INTEGER)
_USAGE = record(
    prompt_tokens=INTEGER,
    prompt_tokens_details=record(cached_tokens=INTEGER),
    completion_tokens=INTEGER,
    total_tokens=INTEGER,
    completion_tokens_details=_REASONING_TOKENS,
)
_SCORED = {"token": STRING, "logprob": NUMBER, "bytes": array(INTEGER)}
_LOGPROBS = array(record(**_SCORED, top_logprobs=array(record(**_SCORED))))
_CHAT_LOGPROBS = _or_null(record(content=_LOGPROBS))
_MESSAGE = {
    "role": {"const": "assistant"},
    "content": _or_null(STRING),
    "reasoning_content": _THOUGHT,
    "reasoning": _THOUGHT,
}


def _completion(kind: str, **content: Schema) -> Schema:
    finish_reason = _or_null({"enum": ["stop", "length", "tool_calls"]})
    choice = record("index", index=INTEGER, **content, finish_reason=finish_reason, **_RESULTS)
    return record(
        "id",
        "choices",
        id=STRING,
        object={"const": kind},
        created=INTEGER,
        **_ANSWERED_BY,
        choices=array(choice),
        usage=_or_null(_USAGE),
        warnings=_WARNINGS,
        exhausted=_EXHAUSTED,
    )


CHAT = _completion(
    "chat.completion", message=record(**_MESSAGE, tool_calls=array(_CALL)), logprobs=_CHAT_LOGPROBS
)
CHAT_CHUNK = _completion(
    "chat.completion.chunk",
    delta=record(**_MESSAGE, tool_calls=array(record("index", index=INTEGER, **_CALL["properties"]))),
    logprobs=_CHAT_LOGPROBS,
)
COMPLETION = _completion(
    "text_completion",
    text=STRING,
    reasoning_content=_THOUGHT,
    logprobs=_or_null(
        record(
            tokens=array(STRING),
            token_logprobs=array(_or_null(NUMBER)),
            top_logprobs=array(_or_null(mapping(NUMBER))),
            text_offset=array(INTEGER),
        )
    ),
)

_STATUS = {"enum": ["in_progress", "completed", "incomplete"]}
_PART = record(
    type={"enum": ["output_text", "reasoning_text"]}, text=STRING, annotations=array({}), logprobs=_LOGPROBS
)
_OUTPUT_ITEM = either(
    record(id=STRING, type={"const": "message"}, status=_STATUS, role=STRING, content=array(_PART)),
    record(id=STRING, type={"const": "reasoning"}, status=_STATUS, summary=array({}), content=array(_PART)),
    record(
        id=STRING,
        type={"const": "function_call"},
        status=_STATUS,
        call_id=STRING,
        name=STRING,
        arguments=STRING,
    ),
)
RESPONSE = record(
    "id",
    "output",
    id=STRING,
    object={"const": "response"},
    created_at=INTEGER,
    **_ANSWERED_BY,
    status=_STATUS,
    incomplete_details=_or_null(record(reason=STRING)),
    output=array(_OUTPUT_ITEM),
    usage=_or_null(
        record(
            input_tokens=INTEGER,
            input_tokens_details=mapping(INTEGER),
            output_tokens=INTEGER,
            output_tokens_details=_REASONING_TOKENS,
            total_tokens=INTEGER,
        )
    ),
    **_RESULTS,
    warnings=_WARNINGS,
) | {"additionalProperties": {"description": "The request's own settings, repeated"}}
RESPONSE_EVENT = record(
    "type",
    "sequence_number",
    type=described(STRING, "Such as response.output_text.delta. It decides which other fields there are"),
    sequence_number=INTEGER,
    response=RESPONSE,
    output_index=INTEGER,
    item=_OUTPUT_ITEM,
    item_id=STRING,
    content_index=INTEGER,
    part=_PART,
    delta=STRING,
    text=STRING,
    logprobs=_LOGPROBS,
    name=STRING,
    arguments=STRING,
)

MODEL = record(id=STRING, object={"const": "model"}, created=INTEGER, owned_by=STRING)
MODELS = record(object={"const": "list"}, data=array(MODEL))
OPENAI_ERROR = record(
    "error", error=record(message=STRING, type=STRING, param=_or_null(STRING), code=_or_null(STRING))
)
EDITOR_TOKEN = record(token=STRING, expires_at=INTEGER, refresh_in=INTEGER)
WORKER_FRAME = record(
    "text",
    "error_code",
    text=STRING,
    error_code=INTEGER,
    finish_reason=_FINISH_REASON,
    reasoning_content=_THOUGHT,
    **_RESULTS,
)
WORKER_STATUS = record(model_names=array(STRING), speed=INTEGER, queue_length=INTEGER)
LOADED = record(lora_name=STRING, fingerprint=_FINGERPRINT)
UNLOADED = record(lora_name=STRING)
RESET = record(reset=BOOLEAN)
INFO = record(
    model_id=STRING,
    version=STRING,
    adapters=array(STRING),
    default_adapter=STRING,
    adapter_fingerprints=mapping(_FINGERPRINT),
    max_total_tokens=INTEGER,
    stats=mapping(NUMBER),
) | {"additionalProperties": {"description": "TGI's other fields, and how the model was loaded and runs"}}
