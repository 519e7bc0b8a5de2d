"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator

from endpoint.dialects.exchange import Deployment, Exchange, Json
from endpoint.dialects.fields import Fields, tool_calls, verdict
from endpoint.dialects.openai import envelope as openai
from endpoint.dialects.openai.options import read_options, wants_usage
from endpoint.errors import RequestError
from endpoint.events import Event, Finished, Reply, Sample, Scored, Text, Token, ToolCall
from endpoint.request import Request
from endpoint.request.messages import parse_messages
from endpoint.request.tools import parse_tools

_PYTHON_TAG = b"<|python_tag|>"


def parse(payload: object, deployment: Deployment) -> Exchange:
    fields = Fields(payload)
    fields.refuse({"echo": (False,), "best_of": (1, fields.raw("n"))})
    if fields.raw("functions") or fields.raw("function_call", "none") not in ("none", "auto"):
        raise RequestError("functions", "is OpenAI's retired form; send tools and tool_choice")
    options, names = read_options(fields, deployment, temperature=1.0, budget=None)
    top = fields.count("top_logprobs", low=0, high=20)
    if top and not fields.flag("logprobs"):
        raise RequestError("top_logprobs", "needs logprobs; set that to true")
    parallel = fields.flag("parallel_tool_calls", True)
    request = Request(
        parse_messages(fields.raw("messages")),
        template="chat",
        tools=parse_tools(fields.raw("tools"), fields.raw("tool_choice"), parallel),
        logprobs=(top or 0) if fields.flag("logprobs") else None,
        **options,
    )
    names["inputs"] = "messages"
    chat = _Chat(request, deployment)
    if not fields.flag("stream"):
        return Exchange([request], chat.render, field_names=names)
    head = openai.envelope("chatcmpl", "chat.completion.chunk", chat.model)
    streamer = openai.Chunks(head, chat.deltas, 1, wants_usage(fields), request.distinct)
    return Exchange([request], streamer=streamer, field_names=names)


def _scored(token: Scored) -> Json:
    text = token.piece.decode(errors="replace")
    return {"token": text, "logprob": openai.logprob(token), "bytes": list(token.piece)}


class _Chat:
    def __init__(self, request: Request, deployment: Deployment) -> None:
        self.model = request.adapter or deployment.name
        self._request = request
        self._end_tokens = deployment.end_tokens
        # With tools, we parse the calls ourselves and their markers are not the client's business.
        self._shows_special = deployment.settings.stream_special_tokens and request.tools is None
        self._introduced = 0
        self._calling: set[int] = set()
        self._endings: dict[int, str] = {}

    def render(self, replies: list[Reply]) -> Json:
        choices = [self._whole(place, sample) for place, sample in enumerate(replies[0].samples)]
        head = openai.envelope("chatcmpl", "chat.completion", self.model)
        return openai.whole(head, choices, replies, self._request.distinct)

    def _whole(self, place: int, sample: Sample) -> Json:
        finished = sample.finished
        text = finished.generated_text
        if self._shows_special:
            rest = text[sum(len(event.text) for event in sample.tokens) :]
            text = "".join(event.text + self._marker(event) for event in sample.tokens)
            text += rest + self._endings.pop(finished.index, "")
        message: Json = {"role": "assistant", "content": text}
        if finished.tool_calls:
            message["content"] = text or None
            message["tool_calls"] = tool_calls(finished)
        choice = {"index": place, "message": message, "logprobs": self._logprobs(sample.tokens)}
        return choice | {"finish_reason": openai.finish_reason(finished)} | verdict(finished)

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if self._request.logprobs is None:
            return None
        shown = (event for event in tokens if event.token.id not in self._end_tokens)
        return {"content": [_scored(e.token) | {"top_logprobs": list(map(_scored, e.top))} for e in shown]}

    def _marker(self, event: Token) -> str:
        """A special token's name. Llama Stack prints an end token unless it closes a tool call."""
        token = event.token
        if not (self._shows_special and token.special):
            return ""
        if token.piece == _PYTHON_TAG:
            self._calling.add(event.index)
        if token.id not in self._end_tokens:
            return token.piece.decode(errors="replace")
        if event.index in self._calling:
            self._endings[event.index] = token.piece.decode(errors="replace")
        return ""

    def deltas(self, event: Event) -> Iterator[Json]:
        if not isinstance(event, Token | Text | ToolCall | Finished):
            return

        def choice(delta: Json, **more: object) -> Json:
            return {"index": event.index, "delta": delta, "logprobs": None, "finish_reason": None} | more

        # The SDK's accumulator wants choices in order, and joins any string that it is sent twice.
        while self._introduced <= event.index:
            yield choice({"role": "assistant", "content": ""}, index=self._introduced)
            self._introduced += 1
        match event:
            case Token():
                logprobs = self._logprobs([event])
                if event.text or (logprobs and logprobs["content"]):
                    yield choice({"content": event.text}, logprobs=logprobs)
                if marker := self._marker(event):
                    yield choice({"content": marker})
            case Text():
                yield choice({"content": event.text})
            case ToolCall():
                call: Json = {"index": event.call, "function": {"arguments": event.arguments}}
                if event.name is not None:
                    call |= {"id": event.id, "type": "function"}
                    call["function"]["name"] = event.name
                yield choice({"tool_calls": [call]})
            case Finished():
                if ending := self._endings.pop(event.index, ""):
                    yield choice({"content": ending})
                # No text here: Llama Stack stops at a finish reason without reading the chunk.
                yield choice({}, finish_reason=openai.finish_reason(event), **verdict(event))
