"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator

from endpoint.dialects.exchange import Deployment, Exchange, Json
from endpoint.dialects.fields import Fields
from endpoint.dialects.openai import envelope
from endpoint.dialects.openai.options import read_body
from endpoint.dialects.results import call_fields, results, tool_calls
from endpoint.errors import RequestError
from endpoint.events import Event, Finished, Reply, Sample, Text, Token, ToolCall
from endpoint.request import Request
from endpoint.request.messages import parse_messages

_PYTHON_TAG = b"<|python_tag|>"


def parse(payload: object, deployment: Deployment) -> Exchange:
    fields = Fields(payload)
    fields.refuse({"echo": (False,), "best_of": (1, fields.raw("n"))})
    if fields.raw("functions") or fields.raw("function_call", "none") not in ("none", "auto"):
        raise RequestError("functions", "is OpenAI's retired form; send tools and tool_choice")
    body = read_body(fields, deployment, "chat", temperature=1.0, budget=None)
    options = body.options
    if options.get("top_logprobs") and not options.get("logprobs"):
        raise RequestError("top_logprobs", "needs logprobs; set that to true")
    request = Request(
        parse_messages(fields.raw("messages")),
        template="chat",
        tools=body.tools,
        logprobs=options.get("top_logprobs", 0) if options.get("logprobs") else None,
        answer_only=True,
        **body.arguments,
    )
    names = body.field_names | {"inputs": "messages"}
    chat = _Chat(request, deployment)
    if not options.get("stream"):
        return Exchange([request], chat.render, field_names=names)
    head = envelope.head("chatcmpl", "chat.completion.chunk", chat.model)
    streamer = envelope.Chunks(head, chat.deltas, 1, body.wants_usage, request.distinct)
    return Exchange([request], streamer=streamer, field_names=names)


def _thought(text: str | None) -> Json:
    """vLLM's clients read `reasoning`, and those of DeepSeek and llama.cpp `reasoning_content`."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _delta(event: Token | Text) -> Json:
    if not event.reasoning:
        return {"content": event.text}
    delta = _thought(event.reasoning)
    if event.text:
        delta["content"] = event.text
    return delta


class _Chat:
    def __init__(self, request: Request, deployment: Deployment) -> None:
        self.model = request.adapter or deployment.name
        self._request = request
        self._end_tokens = deployment.end_tokens | set(request.stop_token_ids)
        # With tools, we parse the calls ourselves and their markers are not the client's business.
        self._shows_special = deployment.settings.stream_special_tokens and request.tools is None
        # Otherwise the text has them already.
        self._shows_special &= request.skip_special_tokens
        self._introduced = 0
        self._calling: set[int] = set()
        self._endings: dict[int, str] = {}

    def render(self, replies: list[Reply]) -> Json:
        choices = [self._whole(place, sample) for place, sample in enumerate(replies[0].samples)]
        head = envelope.head("chatcmpl", "chat.completion", self.model)
        return envelope.whole(head, choices, replies, self._request.distinct)

    def _whole(self, place: int, sample: Sample) -> Json:
        finished = sample.finished
        text = finished.generated_text
        if self._shows_special:
            rest = text[sum(len(event.text) for event in sample.tokens) :]
            text = "".join(event.text + self._marker(event) for event in sample.tokens)
            text += rest + self._endings.pop(finished.index, "")
        message: Json = {"role": "assistant", "content": text} | _thought(finished.reasoning_content)
        if finished.tool_calls:
            message["content"] = text or None
            message["tool_calls"] = tool_calls(finished)
        choice = {"index": place, "message": message, "logprobs": self._logprobs(sample.tokens)}
        return choice | {"finish_reason": envelope.finish_reason(finished)} | results(finished)

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if self._request.logprobs is None:
            return None
        return {"content": envelope.token_logprobs(tokens, self._end_tokens)}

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
                if event.text or event.reasoning or (logprobs and logprobs["content"]):
                    yield choice(_delta(event), logprobs=logprobs)
                if marker := self._marker(event):
                    yield choice({"content": marker})
            case Text():
                yield choice(_delta(event))
            case ToolCall():
                yield choice({"tool_calls": [{"index": event.call} | call_fields(event)]})
            case Finished():
                if ending := self._endings.pop(event.index, ""):
                    yield choice({"content": ending})
                # No text here: Llama Stack stops at a finish reason without reading the chunk.
                yield choice({}, finish_reason=envelope.finish_reason(event), **results(event))
