"""What /docs says of the routes. It only describes: the dialects do the checking.

Each reply is as its protocol defines it, so only the fields that this server adds are listed.
"""

from endpoint.dialects.exchange import Json
from endpoint.dialects.results import RESULTS
from endpoint.request.value_types import Schema, array, described, record
from endpoint.server.openapi import bodies

_SAMPLE = record(**{result.name: described(result.schema, result.meaning) for result in RESULTS})
_CHOICES = record(choices=array(_SAMPLE))


def _operation(body: Json, reply: str, added: Schema | None = None) -> Json:
    return {
        "requestBody": {"required": True, "content": {"application/json": body}},
        "responses": {
            "200": {"description": reply, "content": {"application/json": {"schema": added or {}}}}
        },
    }


HANDLER = _operation(
    bodies.HANDLER, "Each sample's generated_text and finish_reason, and these", array(_SAMPLE)
)
GENERATE = _operation(bodies.GENERATE, "TGI's reply or last event, with these fields added", _SAMPLE)
TOKENIZE = _operation(bodies.TOKENIZE, "TGI's list of tokens")
CHAT_TOKENIZE = _operation(bodies.CHAT, "TGI's tokenize_response and templated_text")
CHAT = _operation(bodies.CHAT, "OpenAI's chat completion, with these fields added", _CHOICES)
COMPLETION = _operation(bodies.COMPLETION, "OpenAI's completion, with these fields added", _CHOICES)
RESPONSE = _operation(bodies.RESPONSE, "OpenAI's response, with these fields added", _SAMPLE)
DECISION = _operation(bodies.DECISION, "OpenAI's decision. With a calibration, each answer has accepted")
SYSTEM_ONE = _operation(bodies.SYSTEM_ONE, "The model, the answers by name, and the usage")
WORKER = _operation(bodies.WORKER, "LLaVA's frames, with these fields added to the last", _SAMPLE)
LOAD_ADAPTER = _operation(bodies.LOAD_ADAPTER, "lora_name, and the fingerprint of the weights")
UNLOAD_ADAPTER = _operation(bodies.UNLOAD_ADAPTER, "lora_name")
