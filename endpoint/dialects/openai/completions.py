"""OpenAI's /v1/completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from endpoint.dialects.exchange import Deployment, Exchange, Json
from endpoint.dialects.fields import Fields
from endpoint.dialects.openai import envelope
from endpoint.dialects.openai.options import OpenAIBody, read_body
from endpoint.dialects.results import best_first, results, thought
from endpoint.errors import RequestError
from endpoint.events import Event, Finished, Reply, Sample, Scored, Started, Text, Token
from endpoint.request import Request
from endpoint.request.value_types import whole
from endpoint.values import as_int, as_text

_DEFAULT_TOKENS = 16


def parse(payload: object, deployment: Deployment) -> Exchange:
    fields = Fields(payload)
    body = read(fields, deployment, temperature=1.0)
    prompts = read_prompts(fields, deployment)
    suffix = body.options.get("suffix")
    if suffix:
        if not deployment.infill.fills_middle:
            remedy = "remove it, or use /v1/engines/{engine}/completions, which does without it"
            raise RequestError("suffix", f"this model has no fill-in-the-middle tokens; {remedy}")
        if body.arguments["truncate"]:
            raise RequestError(
                "truncate_prompt_tokens", "would cut the markers that suffix needs; remove one"
            )
        prompts = [deployment.infill.whole(as_text("prompt", prompt), suffix) for prompt in prompts]
    scores_only = body.arguments["max_new_tokens"] == 0
    requests = [
        Request(prompt, template="raw", prompt_logprobs=scores_only, **body.arguments) for prompt in prompts
    ]
    model = body.arguments["adapter"] or deployment.name
    return exchange(body, deployment, requests, model, at_cursor=bool(suffix))


def read(fields: Fields, deployment: Deployment, temperature: float) -> OpenAIBody:
    fields.refuse({"tools": ([],)})
    body = read_body(fields, deployment, "completions", temperature, _DEFAULT_TOKENS)
    if body.arguments["max_new_tokens"] == 0 and not body.options.get("echo"):
        raise RequestError(body.field_names["max_new_tokens"], "must be at least 1, unless echo is true")
    return body


def read_prompts(fields: Fields, deployment: Deployment) -> list[str | tuple[int, ...]]:
    """A string, token ids, or a list of either."""
    value = fields.raw("prompt")
    if value is None or value == []:
        raise RequestError("prompt", "is missing; send a string, token ids, or a list of either")
    prompts = value if isinstance(value, list) and not isinstance(value[0], int) else [value]
    if len(prompts) > (limit := deployment.settings.max_inputs):
        raise RequestError("prompt", f"holds {len(prompts)} prompts and max_inputs is {limit}; send fewer")
    return [
        tuple(as_int("prompt", token) for token in prompt)
        if isinstance(prompt, list) and prompt
        else as_text("prompt", prompt)
        for prompt in prompts
    ]


def exchange(
    body: OpenAIBody, deployment: Deployment, requests: Sequence[Request], model: str, at_cursor: bool
) -> Exchange:
    """Adds the options that shape a completion's reply to requests whose prompts are settled."""
    n = requests[0].n
    stream = body.options.get("stream", False)
    echo = body.options.get("echo", False)
    alternatives = _alternatives_asked(body)
    best_of = body.options.get("best_of", n)
    if best_of < n:
        raise RequestError("best_of", f"must be at least {n}, not {best_of}")
    if stream and best_of > n:
        raise RequestError("best_of", "cannot be streamed; remove it or do not stream")
    if echo and at_cursor:
        raise RequestError("echo", "cannot be used with suffix; remove one")
    scored = alternatives is not None
    stop_tokens = set(requests[0].stop_token_ids)
    # A grammar decides for itself where the text ends.
    if at_cursor and requests[0].constraint is None:
        stop_tokens |= deployment.infill.end_tokens - deployment.end_tokens

    def shaped(request: Request) -> Request:
        # The text of a prompt that came as token ids is only known from its scored tokens.
        spells_prompt = not isinstance(request.prompt, str)
        return replace(
            request,
            n=best_of,
            stop_token_ids=tuple(sorted(stop_tokens)),
            logprobs=0 if best_of > n and not scored else alternatives,
            prompt_logprobs=request.prompt_logprobs or (echo and (scored or spells_prompt)),
        )

    requests = [shaped(request) for request in requests]
    head = envelope.head("cmpl", "text_completion", model)
    completion = _Completion(head, requests, n, echo, scored, deployment.end_tokens | stop_tokens)
    names = body.field_names | {"inputs": "prompt"}
    if not stream:
        return Exchange(requests, completion.render, field_names=names)
    streamer = envelope.Chunks(head, completion.pieces, len(requests), body.wants_usage, requests[0].distinct)
    return Exchange(requests, streamer=streamer, field_names=names)


def _alternatives_asked(body: OpenAIBody) -> int | None:
    """Here `logprobs` is a count, but some clients send false, as they do for a chat."""
    value = body.options.get("logprobs", False)
    if value is False:
        return None
    count: int = whole(0, 20).read("logprobs", value)
    return count


def _ending(finished: Finished) -> Json:
    return {"finish_reason": envelope.finish_reason(finished)} | thought(finished) | results(finished)


def _text(token: Scored) -> str:
    return token.piece.decode(errors="replace")


class _Completion:
    def __init__(
        self, head: Json, requests: Sequence[Request], n: int, echo: bool, scored: bool, ends: frozenset[int]
    ) -> None:
        self._head = head
        self._requests = requests
        self._n = n
        self._echo = echo
        self._scored = scored
        self._ends = ends
        self._started: dict[int, Started] = {}
        # For each choice that has begun, how many characters its tokens have spelled.
        self._offsets: dict[int, int] = {}

    def render(self, replies: list[Reply]) -> Json:
        choices = []
        for item, reply in enumerate(replies):
            ranked = best_first(reply.samples) if self._requests[item].n > self._n else reply.samples
            for place, sample in enumerate(ranked[: self._n]):
                choices.append(self._whole(item * self._n + place, sample, reply.started))
        return envelope.whole(self._head, choices, replies, self._requests[0].distinct)

    def _whole(self, index: int, sample: Sample, started: Started) -> Json:
        choice = self._opening(index, started)
        choice["text"] += sample.finished.generated_text
        for name, values in (self._logprobs(index, sample.tokens) or {}).items():
            choice["logprobs"][name] += values
        return choice | _ending(sample.finished)

    def pieces(self, event: Event) -> Iterator[Json]:
        if isinstance(event, Started):
            self._started[event.item] = event
        if not isinstance(event, Token | Text | Finished):
            return
        index = event.item * self._n + event.index
        if index not in self._offsets:
            opening = self._opening(index, self._started[event.item])
            if self._echo:
                yield opening
        choice = {"index": index, "text": "", "logprobs": None, "finish_reason": None}
        if isinstance(event, Finished):
            yield choice | _ending(event)
            return
        logprobs = self._logprobs(index, [event]) if isinstance(event, Token) else None
        if event.text or (logprobs and logprobs["tokens"]):
            yield choice | {"text": event.text, "logprobs": logprobs}

    def _opening(self, index: int, started: Started) -> Json:
        """A choice that holds the echoed prompt, or nothing."""
        text = self._requests[started.item].prompt if self._echo else ""
        if not isinstance(text, str):
            text = b"".join(token.piece for token in started.prefill).decode(errors="replace")
        logprobs = None
        if self._scored:
            offsets = []
            offset = 0
            for token in started.prefill:
                offsets.append(offset)
                # A start token that the tokenizer added, or its leading space, is not in the text.
                piece = token.piece.decode(errors="ignore")
                spellings = (piece, piece.removeprefix(" "))
                if "\ufffd" in _text(token):
                    offset += _characters(token)
                else:
                    offset += next((len(part) for part in spellings if text.startswith(part, offset)), 0)
            logprobs = {
                "tokens": [_text(token) for token in started.prefill],
                "token_logprobs": [envelope.logprob(token) for token in started.prefill],
                "top_logprobs": [None] * len(offsets),
                "text_offset": offsets,
            }
        self._offsets[index] = len(text) - len(
            self._requests[started.item].forced_prefix.decode(errors="ignore")
        )
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(self, index: int, tokens: list[Token]) -> Json | None:
        if not self._scored:
            return None
        tokens = [event for event in tokens if event.token.id not in self._ends]
        offsets = []
        for event in tokens:
            offsets.append(max(self._offsets[index], 0))
            self._offsets[index] += 0 if event.token.special else _characters(event.token)
        return {
            "tokens": [_text(event.token) for event in tokens],
            "token_logprobs": [envelope.logprob(event.token) for event in tokens],
            "top_logprobs": [_alternatives(event) for event in tokens],
            "text_offset": offsets,
        }


def _characters(token: Scored) -> int:
    """How many characters begin in the token."""
    return sum(byte & 0xC0 != 0x80 for byte in token.piece)


def _alternatives(event: Token) -> Json:
    """The chosen token is always listed. Parts of characters can share a name: the likeliest wins."""
    found: Json = {}
    for token in (*event.top, event.token):
        found.setdefault(_text(token), envelope.logprob(token))
    return found
