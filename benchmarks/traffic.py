"""The soak's requests, and what the reply to each must be."""

import http.client
import json
import math
import random
import re
import time

POISONS = ("<|raises|>", "<|out_of_memory|>", "<|nan|>")
ADMIN_KEY = "admin"
# Folders in adapter_folder. The adapter called "hot" is always one of them.
VERSIONS = ("sql", "poems")
MIXES = ("even", "long")
# How often each kind of request is sent in each mix. The second makes the costly kinds rarer.
KINDS = {
    "sampled": (14, 100),
    "seeded": (8, 190),
    "greedy": (10, 200),
    "constrained": (12, 60),
    "aligned": (4, 2),
    "cancelled": (12, 4),
    "bad": (10, 150),
    "poisoned": (8, 2),
    "swap": (3, 4),
    "adapted": (7, 188),
    "reasoning": (4, 25),
    "prompt scores": (4, 50),
    "probabilities": (4, 25),
}

# Seconds for which a request is sent again while the queue is full.
_PATIENCE = 120
_WORDS = ["hello", "world", "red", "green", "blue", "car", "bus", "fox", "dog", "é", "🦜", "101"]
_PROMPTS = ("hello world", "red green blue " * 8, "the quick brown fox")
_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_RESPONSES = "/v1/responses"
_WORKER = "/worker_generate_stream"
_ROUTES = ("/", "/generate", _CHAT, _COMPLETIONS, _RESPONSES, "/v1/engines/codegen/completions", _WORKER)
_GREEDY = {"temperature": 0, "max_new_tokens": 3}
_SEEDED = {"temperature": 0.8, "seed": 7, "max_new_tokens": 3}
_CHOICES = {"type": "choice", "value": ["car", "bus", "red"]}
_THINKING = {"temperature": 0, "enable_thinking": True, "max_reasoning_tokens": 3, "grammar": _CHOICES}
_BAD = (
    {"temperature": -1},
    {"grammar": "root ::= missing"},
    {"grammar": {"type": "regex", "value": "(a"}},
    {"grammar": {"type": "json", "value": {"$ref": "#/nowhere"}}},
    {"adapter_id": "absent"},
    {"stop": ["x" * 5000]},
    {"seed": "soon"},
)


class WrongReply(Exception):
    pass


def _require(condition: object, found: object) -> None:
    if not condition:
        raise WrongReply(found)


def _body(route: str, prompt: str, options: dict, stream: bool = False) -> dict:
    if route in ("/", "/generate"):
        return {"inputs": prompt, "parameters": options, "stream": stream}
    if route == _CHAT:
        text = {"messages": [{"role": "user", "content": prompt}]}
    else:
        text = {"input" if route == _RESPONSES else "prompt": prompt}
    return text | options | {"stream": stream}


def _parts(answer) -> list:
    return answer.events if answer.headers["content-type"] == "text/event-stream" else [answer.json]


def _error(route: str, answer) -> str | None:
    if route == _WORKER:
        last = answer.frames[-1]
        return last["text"] if last["error_code"] else None
    last = _parts(answer)[-1]
    return json.dumps(last["error"]) if isinstance(last, dict) and last.get("error") else None


def _texts(route: str, prompt: str, answer) -> list[str]:
    """The text of each sample, once for each time that it ended."""
    _require(_error(route, answer) is None, answer.body)
    if route == _WORKER:
        return [frame["text"][len(prompt) :] for frame in answer.frames if "finish_reason" in frame]
    parts = _parts(answer)
    if route == _RESPONSES:
        output = parts[-1].get("response", parts[-1])["output"]
        return [item["content"][0]["text"] for item in output if item["type"] == "message"]
    if not route.startswith("/v1/"):
        items = parts[0] if isinstance(parts[0], list) else parts
        return [item["generated_text"] for item in items if item["generated_text"] is not None]
    if answer.body.startswith((b"data:", b":")):
        _require(answer.body.count(b"data: [DONE]\n") == 1, "the stream did not end once")
    texts = {}
    ended = []
    for part in parts:
        for choice in part["choices"]:
            piece = choice.get("text") or _message(choice).get("content") or ""
            texts[choice["index"]] = texts.get(choice["index"], "") + piece
            if choice["finish_reason"]:
                ended.append(choice["index"])
    return [texts[index] for index in ended]


def _message(choice: dict) -> dict:
    return choice.get("delta") or choice.get("message") or {}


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


def _refusal_status(route: str, options: dict) -> int:
    if "adapter_id" in options:
        return 404
    if route == _WORKER:
        return 200
    return 400 if route.startswith("/v1/") else 422


class Traffic:
    """Whatever is repeatable is first asked alone, and must give the same under load."""

    def __init__(self, server, seed: int, mix: str) -> None:
        self._server = server
        self._seed = seed
        self._weights = [weights[MIXES.index(mix)] for weights in KINDS.values()]
        self.full_queues = 0
        self._greedy = {}
        self._seeded = {}
        for route in _ROUTES:
            for prompt in _PROMPTS:
                self._greedy[route, prompt] = self._ask(route, prompt, _GREEDY, stream=False)
                self._seeded[route, prompt] = self._ask(route, prompt, _SEEDED, stream=False)
        self._digests = {}
        # Each version's digest, with its reply.
        self._adapted = {prompt: set() for prompt in _PROMPTS}
        for version in VERSIONS:
            self._digests[version] = self._swap(version)
            for prompt in _PROMPTS:
                self._adapted[prompt].add(self._ask_adapter(prompt, stream=False))
        self._thoughts = {prompt: self._ask_thought(prompt, stream=False) for prompt in _PROMPTS}
        self._scores = {prompt: self._ask_scores(prompt) for prompt in _PROMPTS}
        self._odds = {prompt: self._ask_odds(prompt) for prompt in _PROMPTS}
        assert any(len({text for _, text in replies}) == len(VERSIONS) for replies in self._adapted.values())
        assert any(thought for thought, _ in self._thoughts.values())

    def one(self, number: int) -> tuple[str, str | None]:
        """Sends request `number`. Returns its kind, and what was wrong with the reply if anything."""
        chance = random.Random(f"{self._seed} {number}")
        (kind,) = chance.choices(list(KINDS), self._weights)
        try:
            self._check(kind, chance)
        except (WrongReply, OSError, http.client.HTTPException, LookupError, ValueError) as error:
            return kind, f"{kind} {number}: {error!r}"
        return kind, None

    def _check(self, kind: str, chance: random.Random) -> None:
        route = chance.choice(_ROUTES)
        stream = chance.random() < 0.5
        known = chance.choice(_PROMPTS)
        prompt = " ".join(chance.choices(_WORDS, k=chance.choice((2, 2, 4, 4, 10, 40))))
        options = {"max_new_tokens": chance.randint(1, 4), "temperature": 1}
        if route not in ("/generate", _WORKER, _RESPONSES):
            options["n"] = chance.choice((1, 1, 1, 3))
        match kind:
            case "sampled":
                texts = self._ask(route, prompt, options | {"stop": "o"}, stream)
                _require(len(texts) == options.get("n", 1) and "o" not in "".join(texts), texts)
            case "seeded":
                texts = self._ask(route, known, _SEEDED, stream)
                _require(texts == self._seeded[route, known], texts)
            case "greedy":
                texts = self._ask(route, known, _GREEDY, stream)
                _require(texts == self._greedy[route, known], texts)
            case "constrained" | "aligned":
                grammar, pattern = _constraint(chance)
                alignment = "mask" if kind == "constrained" else chance.choice(("asap", "exact", "smc"))
                options |= {"grammar": grammar, "alignment": alignment, "max_new_tokens": 150}
                if alignment in ("exact", "smc"):
                    options |= {"max_attempts": 40, "particles": 4}
                texts = self._ask(route, prompt, options, stream)
                _require(len(texts) == options.get("n", 1), texts)
                _require(all(re.fullmatch(pattern, text) for text in texts), texts)
            case "bad":
                bad = chance.choice(_BAD)
                answer = self._post(route, prompt, options | bad, stream)
                error = _error(route, answer)
                _require(error and "(request " not in error, answer.body)
                _require(answer.status == _refusal_status(route, bad), answer.status)
            case "poisoned":
                # A chat message cannot hold a special token.
                route = chance.choice(("/generate", _COMPLETIONS))
                answer = self._post(route, prompt + chance.choice(POISONS), {"max_new_tokens": 4}, stream)
                _require("(request " in (_error(route, answer) or ""), answer.body)
            case "cancelled":
                endless = {"max_new_tokens": 500, "min_new_tokens": 400}
                with self._server.send(route, _body(route, prompt, endless, stream)):
                    time.sleep(chance.choice((0, 0.01, 0.1, 0.5)))
            case "swap":
                version = chance.choice(VERSIONS)
                digest = self._swap(version)
                _require(digest == self._digests[version], digest)
            case "adapted":
                reply = self._ask_adapter(known, stream)
                _require(reply in self._adapted[known], reply)
            case "reasoning":
                reply = self._ask_thought(known, stream)
                _require(reply == self._thoughts[known], reply)
            case "prompt scores":
                scores = self._ask_scores(known)
                _require(math.dist(scores, self._scores[known]) < 0.01, scores)
            case "probabilities":
                odds = self._ask_odds(known)
                _require(math.dist(odds, self._odds[known]) < 0.01, odds)

    def _post(self, route: str, prompt: str, options: dict, stream: bool):
        """A full queue is no answer, so the request is sent again."""
        deadline = time.monotonic() + _PATIENCE
        while (answer := self._server.call(route, _body(route, prompt, options, stream))).status == 429:
            _require(time.monotonic() < deadline, "the queue stayed full")
            self.full_queues += 1
            time.sleep(0.2)
        return answer

    def _ask(self, route: str, prompt: str, options: dict, stream: bool) -> list[str]:
        return _texts(route, prompt, self._post(route, prompt, options, stream))

    def _swap(self, version: str) -> str:
        body = {"lora_name": "hot", "lora_path": version}
        # An injected fault may hit the pass that tries the new weights. The old ones then keep serving.
        for _ in range(10):
            answer = self._server.call("/v1/load_lora_adapter", body, authorization=f"Bearer {ADMIN_KEY}")
            if b"injected" not in answer.body:
                break
        _require(answer.status == 200, answer.body)
        return answer.json["fingerprint"]

    def _ask_adapter(self, prompt: str, stream: bool) -> tuple[str, str]:
        answer = self._post(_CHAT, prompt, _GREEDY | {"model": "hot"}, stream)
        (text,) = _texts(_CHAT, prompt, answer)
        return _parts(answer)[-1]["system_fingerprint"], text

    def _ask_thought(self, prompt: str, stream: bool) -> tuple[str, str]:
        answer = self._post(_CHAT, prompt, _THINKING, stream)
        (text,) = _texts(_CHAT, prompt, answer)
        _require(text in _CHOICES["value"], text)
        pieces = [_message(part["choices"][0]).get("reasoning_content", "") for part in _parts(answer)]
        return "".join(pieces), text

    def _ask_scores(self, prompt: str) -> list[float]:
        answer = self._post(
            _COMPLETIONS, prompt, {"echo": True, "logprobs": 0, "max_tokens": 0}, stream=False
        )
        _require(_texts(_COMPLETIONS, prompt, answer) == [prompt], answer.body)
        return answer.json["choices"][0]["logprobs"]["token_logprobs"][1:]

    def _ask_odds(self, prompt: str) -> list[float]:
        answer = self._post("/", prompt, {"grammar": _CHOICES, "probabilities": True}, stream=False)
        (likeliest,) = _texts("/", prompt, answer)
        odds = answer.json[0]["probabilities"]
        _require(
            odds[likeliest] == max(odds.values()) and math.isclose(sum(odds.values()), 1, abs_tol=1e-3), odds
        )
        return [odds[choice] for choice in _CHOICES["value"]]
