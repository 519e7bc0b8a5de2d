"""The editor routes of FauxPilot and Copilot: OpenAI completions that always fit and can finish a word."""

from endpoint.dialects.exchange import Deployment, Exchange
from endpoint.dialects.fields import Fields
from endpoint.dialects.openai import completions as openai_completions
from endpoint.dialects.openai.options import read_options
from endpoint.request import Request
from endpoint.values import as_text

# Copilot asks for a token before it will send anything. This one opens nothing.
TOKEN = {"token": "1", "expires_at": 2_600_000_000, "refresh_in": 900}


def parse(payload: object, deployment: Deployment, engine: str) -> Exchange:
    fields = Fields(payload)
    fields.refuse({"echo": (False,), "truncate_prompt_tokens": (), "truncate": ()})
    options, names = read_options(fields, deployment, 0.6, openai_completions.DEFAULT_TOKENS)
    options |= {"fill_context": True, "adapter": options["adapter"] or deployment.adapter_for(engine)}
    suffix = fields.read(as_text, "suffix") or ""
    # A grammar describes the new text alone, so the word before it has to stay as it is.
    heal = options["constraint"] is None and options["alignment"] in (None, "mask")
    requests = []
    for prompt in openai_completions.read_prompts(fields, deployment):
        text = as_text("prompt", prompt)
        ids, typed = deployment.infill.near_cursor(text, suffix, options["max_new_tokens"], heal)
        requests.append(Request(ids, forced_prefix=typed, **options))
    return openai_completions.exchange(fields, deployment, requests, names, "codegen", at_cursor=True)
