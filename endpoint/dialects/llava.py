"""The worker protocol of LLaVA and VCoder: JSON objects that each hold all the text so far."""

from collections.abc import Iterator, Sequence

from endpoint.dialects.exchange import Deployment, Exchange, Fault, Json, Wire
from endpoint.dialects.fields import OPENAI_ONLY, PICTURES, Fields, protocol_arguments
from endpoint.dialects.handler import images_of
from endpoint.dialects.results import results, thought
from endpoint.events import Event, Finished, Text, Token
from endpoint.request import Request
from endpoint.values import as_text, as_texts


def _error(fault: Fault) -> tuple[int, Json]:
    # The protocol reports a failed request in `error_code`, under status 200.
    status = 200 if fault.kind in ("validation", "generation") else fault.status
    return status, {"text": fault.message, "error_code": 1}


WIRE = Wire(_error, "application/octet-stream", before=b"", after=b"\0", idle=b"", holds_status=False)


def parse(payload: object, deployment: Deployment) -> Exchange:
    fields = Fields(payload)
    fields.refuse({"n": (1,)})
    fields.refuse_misplaced(OPENAI_ONLY, "send grammar, or use /v1/chat/completions")
    prompt = as_text("prompt", fields.raw("prompt"))
    options = fields.options("llava")
    do_sample = options.get("temperature", 1.0) > 0.001
    arguments = protocol_arguments(options, deployment.settings, temperature=1.0, do_sample=do_sample)
    arguments["adapter"] = deployment.chosen(options.get("model"), options.get("adapter_id"))
    arguments["max_new_tokens"] = min(options.get("max_new_tokens", 256), 1024)
    images = images_of({name: fields.read(as_texts, name) or () for name in PICTURES})
    request = Request(prompt, template="raw", images=images, fill_context=True, **arguments)
    return Exchange([request], streamer=_Frames(prompt), field_names={"inputs": "prompt"})


def status(deployment: Deployment, queue_length: int) -> Json:
    return {"model_names": deployment.model_names, "speed": 1, "queue_length": queue_length}


class _Frames:
    def __init__(self, prompt: str) -> None:
        self._frame: Json = {"text": prompt, "error_code": 0}

    def __call__(self, events: Sequence[Event]) -> Iterator[Json]:
        if "finish_reason" in self._frame:
            return
        for event in events:
            if isinstance(event, Token | Text):
                self._frame = self._frame | {"text": self._frame["text"] + event.text}
            elif isinstance(event, Finished):
                self._frame = self._frame | {"finish_reason": event.finish_reason}
                self._frame |= thought(event) | results(event)
        # Even with nothing new: the web UI gives up after ten silent seconds.
        yield self._frame
