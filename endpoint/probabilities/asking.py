"""What a request for the odds of choices asks, by which a calibration knows it again."""

import hashlib
import json

from endpoint.calibration import Asking
from endpoint.prompt.prompt import Prompter
from endpoint.prompt.turns import parts_of
from endpoint.prompt.variables import template_variables
from endpoint.request import Image, Request


def asking_of(request: Request, prompter: Prompter, thinking: object) -> Asking:
    """The input is the last user message. `thinking` is how a thought is drawn first, if one is.

    Calibration files hold the digest, so it must not change.
    """
    assert request.constraint is not None
    text = request.prompt if isinstance(request.prompt, str) else ""
    chat: object = None
    if messages := prompter.messages(request):
        turns = [{**message, "content": list(parts_of(message))} for message in messages]
        for turn in [turn for turn in turns if turn["role"] == "user"][-1:]:
            text = "".join(part for part in turn.pop("content") if isinstance(part, str))
        variables = template_variables(request, prompter.template_source)
        ending = request.continue_final_message, request.add_generation_prompt
        chat = prompter.template_source, variables, turns, ending
    choices = sorted(set(json.loads(request.constraint.source)))
    parts = chat, choices, thinking, request.truncate, sorted(request.stop), sorted(request.stop_token_ids)
    written = json.dumps(parts, sort_keys=True, default=_plain)
    return Asking(hashlib.sha256(written.encode()).hexdigest(), text)


def _plain(value: object) -> str:
    return repr((value.source, value.low_detail) if isinstance(value, Image) else value)
