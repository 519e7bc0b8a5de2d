"""Putting tools, earlier calls and their results into a prompt."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from endpoint.errors import RequestError
from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.prompt.turns import CALL_MARKERS, Markup, Part, parts_of
from endpoint.request import Message, Request
from endpoint.request.tools import Tool
from endpoint.tools.call_forms import ID_LENGTH, built_in_argument, forms_of
from endpoint.tools.families import GENERIC, LLAMA, CallFormat
from endpoint.tools.transcript import as_json, written_calls

_PROBE_TOOL = Tool("qx7tool", "Qx7description", {"type": "object", "properties": {}})
_USER: Message = {"role": "user", "content": "Hi"}


class Conversation:
    """Leaves to the chat template those of tools, calls and results that it can write."""

    def __init__(self, prompter: Prompter, style: CallFormat) -> None:
        self._prompter = prompter
        self._style = style
        tools = [_definition(_PROBE_TOOL)]
        # These are by whether tools are offered, since a model may keep a second template for that.
        self._writes_calls = {True: self._shows_calls(tools), False: self._shows_calls(None)}
        # A template that writes calls in another format would also ask the model for that format.
        other_format = (
            "Qx7argument0" in prompter.trial(_probe_chat("", 1), tools) and not self._writes_calls[True]
        )
        describes_tools = "Qx7description" in prompter.trial([_USER], tools)
        self._lists_tools = describes_tools and not other_format and style is not GENERIC
        self._writes_results = {True: self._shows_results(tools), False: self._shows_results(None)}
        two_calls = prompter.trial(_probe_chat("Qx7text", 2), tools)
        self._takes_several_calls = "Qx7argument1" in two_calls and style.parallel
        result: Message = {"role": "ipython", "content": "Qx7result"}
        self._has_ipython = style is LLAMA and "Qx7result" in prompter.trial([_USER, result])
        up_to_results = two_calls.partition("Qx7result0")[0]
        self._misplaces_text = "Qx7argument1" in two_calls and "Qx7text" not in up_to_results
        *call, named_result = _probe_chat("", 1)
        unnamed_result = {key: part for key, part in named_result.items() if key != "name"}
        self._needs_result_names = "Qx7result0" not in prompter.trial([*call, unnamed_result], tools)

    def build(self, request: Request, messages: Sequence[Message], tools: Sequence[Tool]) -> Prompt:
        try:
            return self._with_template(request, messages, tools)
        except RequestError as refusal:
            if refusal.field != "messages" or self._style is GENERIC:
                raise
            # Templates stumble over some schemas, and over results that no call or no reply stands beside.
            prompt = self._without_template(request, messages, tools)
            warning = f"{refusal}; so tools, calls and results were written as ordinary messages"
            return replace(prompt, warnings=(*prompt.warnings, warning))

    def _without_template(
        self, request: Request, messages: Sequence[Message], tools: Sequence[Tool]
    ) -> Prompt:
        written = [self._result_as_content(self._calls_as_content(message)) for message in messages]
        chat = self._instructed(_merge_results(messages, written), tools)
        return self._prompter.build(replace(request, prompt=chat))

    def _with_template(self, request: Request, messages: Sequence[Message], tools: Sequence[Tool]) -> Prompt:
        listed = bool(tools) and self._lists_tools
        writes_calls = self._writes_calls[listed]
        if self._needs_result_names:
            messages = _with_result_names(messages)
        if self._style.short_ids:
            messages = _with_short_ids(messages)
        if self._style is LLAMA or (writes_calls and not self._takes_several_calls):
            messages = _one_call_a_message(messages)
        if not writes_calls:
            messages = [self._calls_as_content(message) for message in messages]
        elif self._misplaces_text and self._takes_several_calls:
            messages = [self._text_before_marker(message) for message in messages]
        if not self._writes_results[listed]:
            messages = _merge_results(messages, [self._result_as_content(message) for message in messages])
        if not listed:
            return self._prompter.build(replace(request, prompt=self._instructed(messages, tools)))
        options = {}
        takes_built_ins = self._style is LLAMA and "builtin_tools" in self._prompter.template_source
        if takes_built_ins and (names := [tool.name for tool in tools if built_in_argument(tool)]):
            options["builtin_tools"] = names
            tools = [tool for tool in tools if tool.name not in names]
        definitions = [_definition(tool) for tool in tools]
        return self._prompter.build(replace(request, prompt=tuple(messages)), definitions, **options)

    def _shows_calls(self, tools: list[dict[str, Any]] | None) -> bool:
        """Whether the template writes an earlier call, and does so in our format."""
        text = self._prompter.trial(_probe_chat("", 1), tools).rpartition("Qx7question")[2]
        if self._style is GENERIC or "Qx7argument0" not in text:
            return False
        forms = forms_of([_PROBE_TOOL], self._style)
        return any(all(piece in text for piece in form.opener + form.head) for form in forms)

    def _shows_results(self, tools: list[dict[str, Any]] | None) -> bool:
        # A template that knows nothing of tools may still print any role, but the model never saw this one.
        knows_role = self._lists_tools or re.search(r"""['"]tool['"]""", self._prompter.template_source)
        if self._style is GENERIC or not knows_role:
            return False
        chat = _probe_chat("", 1)
        if not self._shows_calls(tools):
            chat = [self._calls_as_content(message) for message in chat]
        return "Qx7result0" in self._prompter.trial(chat, tools)

    def _calls_as_content(self, message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        parts = list(parts_of(message))
        if parts and not self._style.listing:
            parts.append("\n")
        calls = [call["function"] for call in message["tool_calls"]]
        return _without_calls(message) | {"content": (*parts, *written_calls(self._style, calls))}

    def _text_before_marker(self, message: Message) -> Message:
        """Mistral's older templates drop the text before calls.

        Gemma 4's puts it behind their results and ends the turn there, so the model could not answer.
        """
        if not message.get("tool_calls"):
            return message
        marker = forms_of([_PROBE_TOOL], self._style)[0].opener[0]
        count = 1 if self._style.listing else len(message["tool_calls"])
        return {**message, CALL_MARKERS: [marker] * count}

    def _result_as_content(self, message: Message) -> Message:
        if message["role"] != "tool":
            return message
        if self._has_ipython:
            return {"role": "ipython", "content": parts_of(message)}
        parts = (Markup("<tool_response>\n"), *parts_of(message), Markup("\n</tool_response>"))
        return {"role": "user", "content": parts}

    def _instructed(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Message, ...]:
        if not tools:
            return tuple(messages)
        listing = "\n".join(as_json(_definition(tool)["function"]) for tool in tools)
        example = {"name": "function name", "arguments": {"argument name": "value"}}
        told: list[Part] = [
            "Environment: ipython\n\n" if self._style is LLAMA else "",
            f"You can call these functions:\n{listing}\n\nTo call one, reply in exactly this form:\n",
            *written_calls(self._style, [example]),
            "\nIf no function is needed, or you have its result, answer in plain text.",
        ]
        if messages[0]["role"] != "system":
            return ({"role": "system", "content": tuple(told)}, *messages)
        return ({**messages[0], "content": (*parts_of(messages[0]), "\n\n", *told)}, *messages[1:])


def _probe_chat(text: str, count: int) -> list[Message]:
    calls = []
    results: list[Message] = []
    for number in range(count):
        identifier = f"call0000{number}"
        function = {"name": _PROBE_TOOL.name, "arguments": {"key": f"Qx7argument{number}"}}
        calls.append({"id": identifier, "type": "function", "function": function})
        result = {"role": "tool", "content": f"Qx7result{number}", "tool_call_id": identifier}
        results.append(result | {"name": _PROBE_TOOL.name})
    question = {"role": "user", "content": "Qx7question"}
    return [question, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


def _definition(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _without_calls(message: Message) -> dict[str, Any]:
    return {key: part for key, part in message.items() if key != "tool_calls"}


def _with_result_names(messages: Sequence[Message]) -> list[Message]:
    """OpenAI's clients send a result with the id of its call, and not with the name of its tool."""
    names: dict[str, str] = {}
    named: list[Message] = []
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
        if message["role"] == "tool" and (name := names.get(message.get("tool_call_id", ""))):
            message = {"name": name, **message}
        named.append(message)
    return named


def _with_short_ids(messages: Sequence[Message]) -> list[Message]:
    def short(identifier: str) -> str:
        if len(identifier) == ID_LENGTH and identifier.isascii() and identifier.isalnum():
            return identifier
        return hashlib.sha256(identifier.encode()).hexdigest()[:ID_LENGTH]

    changed: list[Message] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        elif message["role"] == "tool":
            message = {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
        changed.append(message)
    return changed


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
    """For templates whose assistant message holds text or one call. Each call is followed by its result."""
    rest = list(reversed(messages))
    split: list[Message] = []
    while rest:
        message = rest.pop()
        calls = message.get("tool_calls")
        if not calls:
            split.append(message)
            continue
        if message["content"]:
            split.append({"role": "assistant", "content": message["content"]})
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        # The thought stays with the first call.
        turn = dict(message)
        for call in calls:
            split.append(turn | {"content": "", "tool_calls": [call]})
            turn = {"role": "assistant"}
            answers = [result for result in results if result.get("tool_call_id", call["id"]) == call["id"]]
            if answers:
                split.append(answers[0])
                results.remove(answers[0])
        split += results
    return split
