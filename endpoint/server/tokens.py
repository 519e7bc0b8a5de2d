"""TGI's /tokenize and /chat_tokenize: the very tokens that generation would be given."""

from endpoint.dialects import tgi
from endpoint.dialects.exchange import Json
from endpoint.dialects.openai import chat
from endpoint.errors import RequestError
from endpoint.request import Request
from endpoint.server.loader import Ready


def tokenize(payload: object, ready: Ready) -> list[Json]:
    tokens, _ = _tokens(tgi.request_to_count(payload, ready.deployment.settings), ready)
    return tokens


def tokenize_chat(payload: object, ready: Ready) -> Json:
    (request,) = chat.parse(payload, ready.deployment).requests
    tokens, text = _tokens(request, ready)
    return {"tokenize_response": tokens, "templated_text": text}


def _tokens(request: Request, ready: Ready) -> tuple[list[Json], str]:
    preparer = ready.service.preparer
    try:
        # The grammar and the token limit can turn thinking off, and that changes the prompt.
        prompt = preparer.prepare(request).prompt
    except RequestError:
        # A prompt that is too long to generate from is one that callers most need to count.
        prompt = preparer.prompt(request)
    encoding = ready.tokenizer(
        prompt.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    known = list(zip(encoding["input_ids"], encoding["offset_mapping"], strict=True))
    tokens = []
    # From the end, which truncation keeps. A token that the text does not spell gets an empty span.
    position = len(prompt.text)
    for token in reversed(prompt.ids):
        start, stop = known.pop()[1] if known and known[-1][0] == token else (position, position)
        tokens.append({"id": token, "text": prompt.text[start:stop], "start": start, "stop": stop})
        position = start
    return tokens[::-1], prompt.text
