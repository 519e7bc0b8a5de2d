"""The worker protocol of LLaVA and VCoder: JSON objects that each hold all the text so far."""

from collections.abc import Iterator, Sequence
from typing import Literal

from endpoint.dialects.exchange import Deployment, Exchange, Fault, Json, Wire
from endpoint.dialects.fields import OPENAI_ONLY, Fields, read_sampling, read_shared, verdict
from endpoint.events import Event, Finished, Text, Token
from endpoint.request import Image, Request
from endpoint.request.constraint import parse_constraint
from endpoint.values import as_text, as_texts

_KINDS: tuple[Literal["image", "seg", "depth"], ...] = ("image", "seg", "depth")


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
    request = Request(
        prompt,
        template="raw",
        images=tuple(
            Image(data, kind) for kind in _KINDS for data in fields.read(as_texts, f"{kind}s") or ()
        ),
        adapter=fields.read(as_text, "adapter_id") or deployment.adapter_for(fields.raw("model")),
        sampling=read_sampling(fields, 1.0, do_sample=fields.number(1.0, "temperature") > 0.001),
        constraint=parse_constraint(fields.raw("grammar")),
        max_new_tokens=min(fields.count("max_new_tokens") or 256, 1024),
        fill_context=True,
        **read_shared(fields, deployment.settings),
    )
    return Exchange([request], streamer=_Stream(prompt), field_names={"inputs": "prompt"})


def status(deployment: Deployment, queue_length: int) -> Json:
    return {"model_names": deployment.model_names, "speed": 1, "queue_length": queue_length}


class _Stream:
    def __init__(self, prompt: str) -> None:
        self._frame: Json = {"text": prompt, "error_code": 0}

    def __call__(self, events: Sequence[Event]) -> Iterator[Json]:
        if "finish_reason" in self._frame:
            return
        for event in events:
            if isinstance(event, Token | Text):
                self._frame = self._frame | {"text": self._frame["text"] + event.text}
            elif isinstance(event, Finished):
                self._frame = self._frame | {"finish_reason": event.finish_reason} | verdict(event)
        # Even with nothing new: the web UI gives up after ten silent seconds.
        yield self._frame
