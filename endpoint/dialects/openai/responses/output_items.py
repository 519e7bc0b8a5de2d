"""The response object and the items of its `output`."""

import time
import uuid

from endpoint.dialects.exchange import Deployment, Json
from endpoint.dialects.openai import envelope
from endpoint.dialects.results import results, token_usage
from endpoint.events import Call, Ended, Finished, Reply, Started, Token, ToolCall
from endpoint.request import Request


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def status_of(finished: Finished) -> str:
    return "incomplete" if envelope.finish_reason(finished) == "length" else "completed"


def reasoning_part(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def reasoning_item(parts: list[Json], status: str) -> Json:
    return {"id": new_id("rs"), "type": "reasoning", "summary": [], "content": parts, "status": status}


def message_item(parts: list[Json], status: str) -> Json:
    return {"id": new_id("msg"), "type": "message", "role": "assistant", "content": parts, "status": status}


def call_item(call: Call | ToolCall, text: str, status: str) -> Json:
    item = {"status": status, "call_id": call.id, "name": call.name}
    if call.custom:
        return {"id": new_id("ctc"), "type": "custom_tool_call", **item, "input": text}
    return {"id": new_id("fc"), "type": "function_call", **item, "arguments": text}


class ResponseWriter:
    def __init__(self, request: Request, deployment: Deployment, echoed: Json) -> None:
        self._wants_logprobs = request.logprobs is not None
        self._end_tokens = deployment.end_tokens | set(request.stop_token_ids)
        self._head = echoed | {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": request.adapter or deployment.name,
            "error": None,
            "incomplete_details": None,
        }

    def logprobs(self, tokens: list[Token]) -> list[Json]:
        """Those of the tokens that follow the thought."""
        if not self._wants_logprobs:
            return []
        start = max((place for place, token in enumerate(tokens, 1) if token.reasoning), default=0)
        return envelope.token_logprobs(tokens[start:], self._end_tokens)

    def begun(self, started: Started) -> Json:
        progress: Json = {"status": "in_progress", "output": [], "usage": None}
        return self._head | envelope.answered_by(started) | progress

    def ended(self, started: Started, finished: Finished, ended: Ended, output: list[Json]) -> Json:
        response = self.begun(started) | results(finished)
        response["status"] = status_of(finished)
        response["output"] = output
        response["usage"] = token_usage(started, finished, ended)
        if response["status"] == "incomplete":
            # The protocol has no word for a time limit, or for a stop string that cut a grammar short.
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if warnings := started.warnings + ended.warnings:
            response["warnings"] = list(warnings)
        return response

    def render(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        (sample,) = reply.samples
        finished = sample.finished
        output = []
        if finished.reasoning_content:
            output.append(reasoning_item([reasoning_part(finished.reasoning_content)], "completed"))
        if finished.generated_text or not finished.tool_calls:
            part = text_part(finished.generated_text, self.logprobs(sample.tokens))
            output.append(message_item([part], "completed" if finished.tool_calls else status_of(finished)))
        for call in finished.tool_calls:
            output.append(call_item(call, call.arguments, "completed"))
        return self.ended(reply.started, finished, reply.ended, output)
