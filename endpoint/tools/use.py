"""What a request's `tools` and `tool_choice` mean for its prompt, its grammar and its reply."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from endpoint.decoding.task import Syntax
from endpoint.errors import RequestError
from endpoint.grammar.cache import SizedCache
from endpoint.grammar.json_schema.compile import Schema
from endpoint.grammar.json_schema.source import Source
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.request import Request
from endpoint.request.constraint import Constraint
from endpoint.request.tools import Tools
from endpoint.settings import Settings
from endpoint.tools.arguments import Schemas
from endpoint.tools.call_forms import forms_of, markers_of, pieces_of
from endpoint.tools.call_grammar import CallGrammar, text_grammar
from endpoint.tools.conversation import Conversation
from endpoint.tools.families import GENERIC, LLAMA, PYTHON_TAG, choose_format
from endpoint.tools.parser import CallParser
from endpoint.tools.translator import Translator
from endpoint.tools.writer_variants import writer_for


@dataclass(frozen=True)
class ToolPlan:
    # What to decode under, in place of the request's own constraint.
    constraint: Constraint
    # Makes what turns the events of one decoder into text and calls. None if there can be no call.
    new_translator: Callable[[], Translator] | None = None
    # For ending the reply in time, if it has to be a call or a JSON value.
    syntax: Syntax | None = None
    # The grammar begins with the header of the reply's message.
    writes_header: bool = False
    warnings: tuple[str, ...] = ()
    # Those of the calls and of the answer. None if there can be no call.
    schemas: Schemas | None = None
    # Makes the plan again for a source, if there are quotes. In this one they may be any string.
    quoting: Callable[[Source], "ToolPlan"] | None = None


class ToolUse:
    """Thread-safe."""

    def __init__(self, prompter: Prompter, vocabulary: Vocabulary, settings: Settings) -> None:
        self._prompter = prompter
        self._settings = settings
        has_tag = PYTHON_TAG.encode() in vocabulary.pieces
        self.format = choose_format(settings.tool_format, prompter.template_source, has_tag)
        special = {vocabulary.pieces[token]: token for token in vocabulary.special - vocabulary.end_tokens}
        markers = sorted(marker for marker in markers_of(self.format) if marker.encode() in special)
        self._tokens = {marker: special[marker.encode()] for marker in markers}
        self._writer = writer_for(self.format.notation, self._tokens)
        # Every turn of a conversation sends the same tools again.
        self._schemas = SizedCache[Schema](settings.grammar_cache_mb / 4)
        self._conversation = Conversation(prompter, self.format)

    def concerns(self, request: Request) -> bool:
        """Whether the request offers tools, or its chat holds earlier calls or results."""
        if request.tools is not None:
            return True
        messages = self._prompter.messages(request) or ()
        return any(message["role"] == "tool" or message.get("tool_calls") for message in messages)

    def prompt(self, request: Request) -> Prompt:
        messages = self._prompter.messages(request)
        offered = request.tools.offered if request.tools and request.tools.choice != "none" else ()
        if messages is not None:
            return self._conversation.build(request, messages, offered)
        if offered:
            reason = 'need a chat and a chat template; send messages, or a string with template "chat"'
            raise RequestError("tools", reason)
        return self._prompter.build(request)

    def plan(self, request: Request, tools: Tools) -> ToolPlan:
        if tools.choice != "none":
            return self._plan_calls(request, tools, None)
        if request.constraint is not None:
            return ToolPlan(request.constraint)
        # The model is not shown the tools, but earlier calls may tempt it to write another.
        constraint = Constraint("lark", text_grammar(forms_of(tools.offered, self.format)))
        no_schemas = self._compile(replace(tools, offered=()), None)
        return ToolPlan(constraint, partial(Translator, lambda: CallParser(GENERIC, (), no_schemas), {}))

    def _plan_calls(self, request: Request, tools: Tools, source: Source | None) -> ToolPlan:
        style = self.format
        if style.headers and self._prompter.continues(request):
            style = replace(style, headers=None)
        schemas = self._compile(tools, request.constraint, source)
        forms = forms_of([tool for tool in tools.offered if tools.permits(tool)], self.format)
        if schemas.answer and not style.headers:
            # A call that starts as bare JSON could not be told from the answer.
            forms = [form for form in forms if form.marked]
        prose = tools.choice == "auto" and not schemas.answer
        parallel = tools.parallel and tools.name is None and style.parallel
        lark = CallGrammar(style, forms, schemas, self._tokens).lark(parallel=parallel, prose=prose)

        def accepts_text(text: str) -> bool:
            return schemas.answer is not None and schemas.answer.accepts(text)

        new_translator = partial(
            Translator,
            lambda: CallParser(style, forms, schemas, prose, schemas.has_escapes),
            markers={token: name for name, token in self._tokens.items()},
            accepts_text=None if prose else accepts_text,
        )
        return ToolPlan(
            constraint=Constraint("lark", lark, schemas.key_orders),
            new_translator=new_translator,
            syntax=None if prose else self._syntax(schemas),
            writes_header=style.headers is not None,
            warnings=tuple(schemas.warnings),
            schemas=schemas,
            quoting=partial(self._plan_calls, request, tools) if schemas.quoting else None,
        )

    def _syntax(self, schemas: Schemas) -> Syntax:
        style, notation = self.format, self.format.notation
        tails = style.calls[0].rpartition("ARGS")[2] + (style.listing[2] if style.listing else "")
        # JSON's own punctuation always counts, for the values and the answers that are JSON.
        return Syntax(
            string_ends=_encoded(['"', *(notation.string_ends if notation else ())]),
            key_end=(notation.key_form[1] if notation else '"').encode(),
            closers=_encoded(["}", "]", ")", *pieces_of(tails)]),
            keys=_encoded(schemas.required_keys()),
            markers={marker.encode(): token for marker, token in self._tokens.items()},
            tools=_encoded(schemas.arguments),
            may_answer=schemas.answer is not None,
        )

    def _compile(self, tools: Tools, answer: Constraint | None, source: Source | None = None) -> Schemas:
        return Schemas(
            tools, answer, self.format is LLAMA, self._writer, self._settings, self._schemas, source
        )


def _encoded(texts: Iterable[str]) -> tuple[bytes, ...]:
    return tuple(text.encode() for text in dict.fromkeys(texts))
