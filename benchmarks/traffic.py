"""The soak's requests, and what the reply to each must be."""

import json
import random
import re
import time

POISONS = ("<|raises|>", "<|out_of_memory|>", "<|nan|>")
_WORDS = ["hello", "world", "red", "green", "blue", "car", "bus", "fox", "dog", "é", "🦜", "101"]
_CHAT, _COMPLETIONS, _WORKER = "/v1/chat/completions", "/v1/completions", "/worker_generate_stream"
_ROUTES = ("/", "/generate", _CHAT, _COMPLETIONS, "/v1/engines/codegen/completions", _WORKER)
_KINDS = {"sampled": 25, "greedy": 20, "constrained": 20, "cancelled": 15, "bad": 12, "poisoned": 8}
_BAD = (
    {"temperature": -1},
    {"grammar": "root ::= missing"},
    {"grammar": {"type": "regex", "value": "(a"}},
    {"grammar": {"type": "json", "value": {"$ref": "#/nowhere"}}},
    {"adapter_id": "absent"},
    {"stop": ["x" * 5000]},
    {"seed": "soon"},
)


def _body(route: str, prompt: str, options: dict, stream: bool = False) -> dict:
    if route in ("/", "/generate"):
        return {"inputs": prompt, "parameters": options, "stream": stream}
    text = {"messages": [{"role": "user", "content": prompt}]} if route == _CHAT else {"prompt": prompt}
    return text | options | {"stream": stream}


def _read(route: str, prompt: str, stream: bool, answer) -> tuple[list[str], str | None]:
    """The text of each sample, once for each time that it ended, and the error if there was one."""
    if route == _WORKER:
        frames = answer.frames
        texts = [frame["text"][len(prompt) :] for frame in frames if "finish_reason" in frame]
        return texts, frames[-1]["text"] if frames[-1]["error_code"] else None
    parts = answer.events if stream and answer.status == 200 else [answer.json]
    if "error" in parts[-1]:
        return [], json.dumps(parts[-1]["error"])
    if not route.startswith("/v1/"):
        parts = parts[0] if isinstance(parts[0], list) else parts
        return [part["generated_text"] for part in parts if part["generated_text"] is not None], None
    if stream and answer.body.count(b"data: [DONE]\n") != 1:
        return [], "the stream did not end once"
    texts, ended = {}, []
    for choice in (choice for part in parts for choice in part["choices"]):
        piece = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content")
        texts[choice["index"]] = texts.get(choice["index"], "") + (piece or "")
        ended += [choice["index"]] if choice["finish_reason"] else []
    return [texts[index] for index in ended], None


def _constraint(chance: random.Random) -> tuple[object, str]:
    """One of thousands of grammars, and a pattern for its language."""
    tag = chance.randrange(1000)
    schema = {"properties": {f"k{tag}": {"type": "boolean"}}, "required": [f"k{tag}"], "type": "object"}
    schema["additionalProperties"] = False
    return chance.choice(
        [
            (f'root ::= "{tag}" [01] [01] [01]', f"{tag}[01]{{3}}"),
            ({"type": "regex", "value": f"[a-c]{{1,4}}{tag}"}, f"[a-c]{{1,4}}{tag}"),
            ({"type": "choice", "value": ["car", "cart", f"é{tag}"]}, f"car|cart|é{tag}"),
            ({"type": "json", "value": schema}, rf'\s*\{{\s*"k{tag}"\s*:\s*(true|false)\s*\}}\s*'),
        ]
    )


class Traffic:
    def __init__(self, server, seed: int) -> None:
        self._server, self._seed = server, seed
        # What greedy requests give when they run alone.
        self._alone = {}
        for route in _ROUTES:
            for prompt in ("hello world", "red green blue " * 8, "the quick brown fox"):
                answer = server.call(route, _body(route, prompt, {"temperature": 0, "max_new_tokens": 8}))
                (self._alone[route, prompt],) = _read(route, prompt, False, answer)[0]

    def one(self, number: int) -> tuple[str, str | None]:
        """Sends request `number`. Returns its kind, and what was wrong with the reply if anything."""
        chance = random.Random(f"{self._seed} {number}")
        (kind,) = chance.choices(list(_KINDS), list(_KINDS.values()))
        route, stream = chance.choice(_ROUTES), chance.random() < 0.5
        prompt = " ".join(chance.choices(_WORDS, k=chance.choice((2, 10, 40))))
        options, pattern = {"max_new_tokens": chance.randint(1, 16), "temperature": 1}, ".*"
        if kind in ("sampled", "constrained") and route not in ("/generate", _WORKER):
            options["n"] = chance.choice((1, 1, 3))
        match kind:
            case "sampled":
                options["stop"] = chance.choice(_WORDS)
            case "greedy":
                route, prompt = chance.choice(list(self._alone))
                options, pattern = (
                    {"temperature": 0, "max_new_tokens": 8},
                    re.escape(self._alone[route, prompt]),
                )
            case "constrained":
                options["grammar"], pattern = _constraint(chance)
                options["max_new_tokens"] = 150
                if isinstance(options["grammar"], str):
                    options["alignment"] = chance.choice(("mask", "asap", "asap", "exact", "smc"))
            case "bad":
                options |= chance.choice(_BAD)
            case "poisoned":
                # A chat message cannot hold a special token.
                route, prompt = chance.choice(("/generate", _COMPLETIONS)), prompt + chance.choice(POISONS)
            case "cancelled":
                options = {"max_new_tokens": 500, "min_new_tokens": 400}
                with self._server.send(route, _body(route, prompt, options, stream)):
                    time.sleep(chance.choice((0, 0.01, 0.1, 0.5)))
                return kind, None
        answer = self._server.call(route, _body(route, prompt, options, stream))
        if answer.status == 429:
            time.sleep(0.2)
            return "queue full", None
        texts, error = _read(route, prompt, stream, answer)
        failed = answer.status in (424, 500) or "(request " in (error or "")
        if kind == "poisoned":
            right = failed and not texts
        elif kind == "bad":
            right = not failed and error is not None and answer.status == _refusal_status(route)
        else:
            right = error is None and len(texts) == options.get("n", 1)
            right = right and all(re.fullmatch(pattern, text, re.DOTALL) for text in texts)
        return (
            kind,
            None if right else f"{kind} {number}, {route} {options}: {answer.status} {error or texts}",
        )


def _refusal_status(route: str) -> int:
    return 200 if route == _WORKER else 400 if route.startswith("/v1/") else 422
