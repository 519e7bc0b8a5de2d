"""Putting tools, earlier calls and their results into a prompt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.prompt.turns import Markup, Part, parts_of
from endpoint.request import Message, Request
from endpoint.request.tools import Tool
from endpoint.tools.forms import CLOSE_CALL, OPEN_CALL, Format, built_in_argument

_PROBE_TOOL = Tool("qx7tool", "Qx7description", {"type": "object", "properties": {}})
_PROBE_CALL = {"name": "qx7tool", "arguments": {"key": "Qx7argument"}}
_PROBE_CHAT: tuple[Message, ...] = (
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00001", "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "content": "Qx7result", "tool_call_id": "call00001", "name": "qx7tool"},
)


class Conversation:
    """Leaves the writing to the chat template if it knows the format, and does it here if not."""

    def __init__(self, prompter: Prompter, style: Format) -> None:
        self._prompter, self._llama = prompter, style == "llama3"
        self._key = "parameters" if self._llama else "arguments"
        signs = ["Qx7argument", "Qx7result", f'"{self._key}"']
        offering, recalling = (
            self._probe(_PROBE_CHAT, tools) for tools in ([_definition(_PROBE_TOOL)], None)
        )
        self._offers = style != "generic" and all(sign in offering for sign in [*signs, "Qx7description"])
        # A model may keep a second template for tools, which is not used when none is offered.
        self._recalls = self._offers and all(sign in recalling for sign in signs)
        result: Message = {"role": "ipython", "content": "Qx7result"}
        self._has_ipython = self._llama and "Qx7result" in self._probe((_PROBE_CHAT[0], result), None)

    def build(self, request: Request, messages: Sequence[Message], tools: Sequence[Tool]) -> Prompt:
        if self._llama:
            messages = _one_call_a_message(messages)
        if not (self._offers if tools else self._recalls):
            written = [self._written(message) for message in messages]
            chat = self._instructed(_merge_results(messages, written), tools)
            return self._prompter.build(replace(request, prompt=tuple(chat)))
        options = {}
        takes_built_ins = self._llama and "builtin_tools" in self._prompter.template_source
        if takes_built_ins and (names := [tool.name for tool in tools if built_in_argument(tool)]):
            options["builtin_tools"] = names
            tools = [tool for tool in tools if tool.name not in names]
        definitions = [_definition(tool) for tool in tools]
        return self._prompter.build(replace(request, prompt=tuple(messages)), definitions, **options)

    def _probe(self, messages: tuple[Message, ...], tools: Sequence[Mapping[str, Any]] | None) -> str:
        return self._prompter.trial(messages, tools)

    def _written(self, message: Message) -> Message:
        """The message with its calls, or its result, as ordinary content."""
        parts = list(parts_of(message))
        if message["role"] == "tool" and self._has_ipython:
            return {"role": "ipython", "content": tuple(parts)}
        if message["role"] == "tool":
            return {
                "role": "user",
                "content": (Markup("<tool_response>\n"), *parts, Markup("\n</tool_response>")),
            }
        for call in message.get("tool_calls", ()):
            function = call["function"]
            text = _json({"name": function["name"], self._key: function["arguments"]})
            parts += ["\n"] * bool(parts) + self._wrapped(text)
        return {key: part for key, part in message.items() if key != "tool_calls"} | {"content": tuple(parts)}

    def _wrapped(self, call: str) -> list[Part]:
        return [call] if self._llama else [Markup(f"{OPEN_CALL}\n"), call, Markup(f"\n{CLOSE_CALL}")]

    def _instructed(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        if not tools:
            return messages
        listing = "\n".join(_json(_definition(tool)["function"]) for tool in tools)
        told: list[Part] = [
            "Environment: ipython\n\n" if self._llama else "",
            f"You can call these functions:\n{listing}\n\nTo call one, reply in exactly this form:\n",
            *self._wrapped(f'{{"name": "function name", "{self._key}": {{"argument name": "value"}}}}'),
            "\nIf no function is needed, or you have its result, answer in plain text.",
        ]
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": tuple(told)}, *messages]
        return [{**messages[0], "content": (*parts_of(messages[0]), "\n\n", *told)}, *messages[1:]]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _definition(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _merge_results(given: Sequence[Message], written: Sequence[Message]) -> list[Message]:
    """Many templates want users and assistants to alternate, so results join the user turn beside them."""
    merged: list[Message] = []
    for place, message in enumerate(written):
        beside_result = place > 0 and "tool" in (given[place - 1]["role"], given[place]["role"])
        if beside_result and merged[-1]["role"] == message["role"] == "user":
            merged[-1] = {"role": "user", "content": (*parts_of(merged[-1]), "\n", *parts_of(message))}
        else:
            merged.append(message)
    return merged


def _one_call_a_message(messages: Sequence[Message]) -> list[Message]:
    """Llama's assistant message holds text or one call, and each call is followed by its result."""
    rest, split = list(reversed(messages)), []
    while rest:
        message = rest.pop()
        calls = message.get("tool_calls")
        if not calls or message["content"]:
            split.append({key: part for key, part in message.items() if key != "tool_calls"})
        results = []
        while calls and rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for call in calls or ():
            split.append({"role": "assistant", "content": "", "tool_calls": [call]})
            answers = (i for i, r in enumerate(results) if r.get("tool_call_id", call["id"]) == call["id"])
            if (place := next(answers, None)) is not None:
                split.append(dict(results.pop(place)))
        split += map(dict, results)
    return list(split)
