"""The editor routes of FauxPilot and Copilot: OpenAI completions that always fit and can finish a word."""

from endpoint.dialects.exchange import Deployment, Exchange
from endpoint.dialects.fields import Fields
from endpoint.dialects.openai import completions
from endpoint.request import Request
from endpoint.values import as_text

# Copilot asks for a token before it will send anything. This one opens nothing.
TOKEN = {"token": "1", "expires_at": 2_600_000_000, "refresh_in": 900}


def parse(payload: object, deployment: Deployment, engine: str) -> Exchange:
    fields = Fields(payload)
    fields.refuse({"echo": (False,), "truncate_prompt_tokens": (), "truncate": ()})
    body = completions.read(fields, deployment, temperature=0.6)
    arguments = body.arguments
    arguments["fill_context"] = True
    # Editors choose the engine's name themselves.
    arguments["adapter"] = arguments["adapter"] or deployment.adapter_for(engine, lenient=True)
    suffix = body.options.get("suffix", "")
    # A grammar describes the new text alone, so the word before it has to stay as it is.
    heal = arguments["constraint"] is None and arguments.get("alignment", "mask") == "mask"
    requests = []
    for prompt in completions.read_prompts(fields, deployment):
        text = as_text("prompt", prompt)
        ids, typed = deployment.infill.near_cursor(text, suffix, arguments["max_new_tokens"], heal)
        requests.append(Request(ids, forced_prefix=typed, **arguments))
    return completions.exchange(body, deployment, requests, "codegen", at_cursor=True)
