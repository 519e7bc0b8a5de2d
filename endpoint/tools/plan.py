"""What a request's `tools` and `tool_choice` mean for its prompt, its grammar and its reply."""

from collections.abc import Callable
from dataclasses import dataclass

from endpoint.errors import RequestError
from endpoint.events import Event
from endpoint.grammar.cache import SizedCache
from endpoint.grammar.json_schema.compile import Schema
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.request import Request
from endpoint.request.constraint import Constraint
from endpoint.request.tools import Tools
from endpoint.settings import Settings
from endpoint.tools.arguments import Schemas
from endpoint.tools.conversation import Conversation
from endpoint.tools.forms import CLOSE_CALL, OPEN_CALL, PYTHON_TAG, Format, forms_of
from endpoint.tools.grammar import call_grammar, text_grammar
from endpoint.tools.parser import CallParser
from endpoint.tools.stream import Translator


def _unchanged(event: Event) -> list[Event]:
    return [event]


@dataclass(frozen=True)
class ToolPlan:
    prompt: Prompt
    # What to decode under, in place of the request's own constraint.
    constraint: Constraint | None
    # Give it every event of the request, in order and from one thread, and pass on what it returns.
    translate: Callable[[Event], list[Event]] = _unchanged


class ToolUse:
    """Thread-safe."""

    def __init__(self, prompter: Prompter, vocabulary: Vocabulary, settings: Settings) -> None:
        self._prompter, self._settings = prompter, settings
        special = {vocabulary.pieces[token]: token for token in vocabulary.special - vocabulary.end_tokens}
        self._spaced = vocabulary.strips_leading_space
        chosen = settings.tool_format
        has_tag = PYTHON_TAG.encode() in vocabulary.pieces
        self.format: Format = _detect(prompter.template_source, has_tag) if chosen == "auto" else chosen
        markers = [PYTHON_TAG] if self.format == "llama3" else [OPEN_CALL, CLOSE_CALL]
        self._tokens = {name: special[name.encode()] for name in markers if name.encode() in special}
        # Every turn of a conversation sends the same tools again.
        self._schemas = SizedCache[Schema](settings.grammar_cache_mb / 4)
        self._conversation = Conversation(prompter, self.format)

    def prepare(self, request: Request) -> ToolPlan:
        """Takes any request. One that has nothing to do with tools keeps its own prompt and constraint."""
        tools = request.tools
        if tools is not None and tools.choice != "none":
            return self._plan_calls(request, tools)
        messages = self._prompter.messages(request) or ()
        if any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            prompt = self._conversation.build(request, messages, ())
        else:
            prompt = self._prompter.build(request)
        if tools is None or request.constraint is not None:
            return ToolPlan(prompt, request.constraint)
        # The model is not shown the tools, but earlier calls may tempt it to write another.
        constraint = Constraint("lark", text_grammar(forms_of(tools.offered, self.format)))
        translator = Translator(lambda: CallParser((), _never), markers={}, spaced=self._spaced)
        return ToolPlan(prompt, constraint, translator)

    def _plan_calls(self, request: Request, tools: Tools) -> ToolPlan:
        messages = self._prompter.messages(request)
        if messages is None:
            reason = 'need a chat and a chat template; send messages, or a string with template "chat"'
            raise RequestError("tools", reason)
        prompt = self._conversation.build(request, messages, tools.offered)
        schemas = Schemas(tools, request.constraint, self.format == "llama3", self._settings, self._schemas)
        forms = forms_of([tool for tool in tools.offered if tool.name in schemas.arguments], self.format)
        if schemas.answer:
            # A call that starts as bare JSON could not be told from the answer.
            forms = [form for form in forms if form.marked]
        prose = tools.choice == "auto" and not schemas.answer
        # Llama's format has one call, and a model that was not trained on calls repeats its first.
        parallel = tools.parallel and tools.name is None and self.format == "hermes"
        source = call_grammar(forms, schemas, self._tokens, parallel=parallel, prose=prose)
        translator = Translator(
            lambda: CallParser(forms, schemas.accepts, prose),
            markers={token: name for name, token in self._tokens.items()},
            accepts_text=None if prose else schemas.answer.accepts if schemas.answer else _never,
            spaced=self._spaced,
            warnings=tuple(schemas.warnings),
        )
        return ToolPlan(prompt, Constraint("lark", source), translator)


def _never(*texts: str) -> bool:
    return False


def _detect(template: str, has_python_tag: bool) -> Format:
    if OPEN_CALL in template:
        return "hermes"
    llama = any(sign in template for sign in ("<|start_header_id|>", "ipython", PYTHON_TAG))
    return "llama3" if has_python_tag and llama else "generic"
