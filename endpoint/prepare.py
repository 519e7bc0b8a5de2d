"""Preparing a request on its caller's thread: its limits, its defaults, its prompt and its grammar."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from endpoint.decoding.closing import shortest_text
from endpoint.decoding.protocol import Decoder
from endpoint.decoding.task import Task
from endpoint.errors import RequestError
from endpoint.events import Event, Finished
from endpoint.grammar.grammar import Grammar, GrammarCache
from endpoint.grammar.json_schema.source import Source
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.model.loaded import LoadedModel
from endpoint.prompt.prompt import Prompt, Prompter
from endpoint.prompt.variables import asks_to_think, without_thinking
from endpoint.reasoning.compose import AnswerDecoder, think_then_answer
from endpoint.reasoning.policy import Reasoning, ThoughtPlan
from endpoint.reasoning.stages import Stage
from endpoint.reasoning.thought import Emit
from endpoint.request import Alignment, Request, Sampling
from endpoint.request.quotes import quoted_text
from endpoint.settings import Settings
from endpoint.tools.custom import unwrapping_inputs
from endpoint.tools.translator import Translator
from endpoint.tools.use import ToolPlan, ToolUse
from endpoint.values import shown

_WARPERS = ("temperature", "top_p", "top_k", "min_p", "typical_p")
# Colder than this, float32 cannot tell sampling from greedy decoding.
_GREEDY_BELOW = 1e-5
# OpenAI's code, on which clients such as LangChain shorten the conversation and try again.
_TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class Capacity:
    """What the engine can take, which is fixed once it has started."""

    context_length: int
    # Rows in a step.
    width: int
    # Tokens in the key/value pool.
    slots: int
    # Masks are computed while the device runs a pass.
    overlaps: bool


@dataclass(frozen=True)
class Prepared:
    # With the constraint that is decoded under, which for tools is one of our making.
    request: Request
    prompt: Prompt
    task: Task
    warnings: tuple[str, ...] = ()
    thought: ThoughtPlan | None = None
    tools: ToolPlan | None = None

    def decode(self, task: Task, answer: AnswerDecoder, emit: Emit) -> Decoder[None]:
        """The whole reply: a thought if the model has one, and then `answer` with any calls read from it."""
        if self.request.tools:
            emit = unwrapping_inputs(self.request.tools, emit)
        if task.grammar and task.grammar.quoting:
            emit = partial(self._emit_with_quotes, task.grammar, emit)
        if self.tools and self.tools.new_translator:
            answer = partial(_reading_calls, answer, self.tools.new_translator)
        if self.thought is None:
            return answer(task, emit)
        return think_then_answer(self.thought, task, answer, emit)

    def _emit_with_quotes(self, grammar: Grammar, emit: Emit, event: Event) -> None:
        if isinstance(event, Finished) and grammar.quoting:
            quotes: Iterable[tuple[str, str]] = ()
            if grammar.schema:
                quotes = grammar.schema.quotes(event.generated_text)
            elif self.tools and self.tools.schemas:
                quotes = self.tools.schemas.quotes(event)
            event = replace(event, quotes=grammar.quoting.source.locate(quotes))
        emit(event)

    def for_saved_trie(self) -> "Prepared":
        """A saved trie holds for one text before the answer, so nothing may be drawn before it."""
        if self.thought and self.thought.budget != 0 and self.thought.stage is not Stage.GAP:
            reason = "what is learned holds for one thought only, so it cannot be saved; leave thinking off"
            raise RequestError("enable_thinking", reason)
        return replace(self, thought=None)


def _reading_calls(
    answer: AnswerDecoder, new_translator: Callable[[], Translator], task: Task, emit: Emit
) -> Decoder[None]:
    translate = new_translator()

    def emit_translated(event: Event) -> None:
        for translated in translate(event):
            emit(translated)

    return answer(task, emit_translated)


class Preparer:
    """Thread-safe."""

    def __init__(
        self,
        loaded: LoadedModel,
        settings: Settings,
        vocabulary: Vocabulary,
        grammars: GrammarCache,
        prompter: Prompter,
        capacity: Capacity,
    ) -> None:
        self._loaded = loaded
        self._settings = settings
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._prompter = prompter
        self._capacity = capacity
        self._tool_use = ToolUse(prompter, vocabulary, settings)
        self._reasoning = Reasoning(prompter)

    def info(self) -> dict[str, str | None]:
        style = self._reasoning.style
        return {"tool_format": self._tool_use.format.name, "reasoning_format": style.name if style else None}

    def prompt(self, request: Request) -> Prompt:
        if self._tool_use.concerns(request):
            return self._tool_use.prompt(request)
        return self._prompter.build(request)

    def prepare(self, request: Request) -> Prepared:
        check_limits(request, self._settings)
        if request.tools is None:
            return self._prepare(request, None)
        tools = self._tool_use.plan(request, request.tools)
        if request.constraint is not None:
            return self._prepare(replace(request, constraint=tools.constraint), tools)
        # The deployment's default alignment is for a caller's own grammar.
        held = replace(request, constraint=tools.constraint, alignment=request.alignment or "mask")
        try:
            return self._prepare(held, tools)
        except RequestError as error:
            if error.field == "grammar":
                raise RequestError("tools", error.reason) from None
            raise

    def _prepare(self, request: Request, tools: ToolPlan | None) -> Prepared:
        sampling, alignment = choose_method(request, self._settings, self._loaded.default_sampling)
        may_think = self._reasoning.applies_to(request)
        # Odds that hold for one random thought are rarely what is wanted, so a thought has to be asked for.
        if may_think and (alignment != "mask" or request.probabilities) and asks_to_think(request) is None:
            request = without_thinking(request)
        prompt = self.prompt(request)
        task = self._task(request, prompt, sampling, alignment)
        task, tools = self._quoting(request, task, tools)
        warnings = prompt.warnings + (task.grammar.warnings if task.grammar else ())
        if request.quote_from is not None and not (task.grammar and task.grammar.quoting):
            warnings += ('quote_from: has no effect, since no schema has a string with "format": "quote"',)
        if tools is not None:
            warnings += tools.warnings
            task = replace(task, syntax=tools.syntax)
        if task.grammar and task.grammar.quoting:
            # The closer's first search reads the whole source. Here it holds up no other request.
            shortest_text(task)
        thought = None
        if may_think:
            task, thought = self._reasoning.plan(request, prompt, task, bool(tools and tools.writes_header))
        # A thought with no budget may get no plan. The task then starts with tokens that close or skip it.
        has_no_room = thought.budget == 0 if thought else bool(task.start)
        if has_no_room and asks_to_think(request) is not False:
            # The answer needs all the tokens, and the template may be able to say so.
            return self._prepare(without_thinking(request), tools)
        if task.start:
            length = len(prompt.ids) + len(task.start)
            budget = token_budget(request, self._settings, length, self._capacity.context_length)
            task = replace(task, max_new_tokens=budget)
        return Prepared(request, prompt, task, warnings, thought, tools)

    def _quoting(self, request: Request, task: Task, tools: ToolPlan | None) -> tuple[Task, ToolPlan | None]:
        """Holds quotes to the source. In the grammar that the task has so far, they may be any string."""
        constraint, draft, limit = request.constraint, task.grammar, self._settings.max_quote_chars
        if constraint is None or draft is None:
            return task, tools
        if tools and tools.quoting and tools.schemas:
            source = Source(quoted_text(request, limit, tools.schemas.quoting))
            tools = tools.quoting(source)
            constraint = tools.constraint
        elif draft.schema and draft.schema.has_quotes:
            source = Source(quoted_text(request, limit))
        else:
            return task, tools
        return replace(task, grammar=self._grammars.quoting(constraint, source, draft)), tools

    def _task(self, request: Request, prompt: Prompt, sampling: Sampling, alignment: Alignment) -> Task:
        constraint = request.constraint
        is_encoder_decoder = self._loaded.model.config.is_encoder_decoder
        self._check_ids("logit_bias", [token for token, _ in sampling.logit_bias])
        self._check_ids("stop_token_ids", request.stop_token_ids)
        self._check_ids("suppress_tokens", sampling.suppress_tokens or ())
        self._check_ids("begin_suppress_tokens", sampling.begin_suppress_tokens or ())
        self._check_ids("bad_words_ids", [token for ids in sampling.bad_words_ids or () for token in ids])
        self._check_ids("sequence_bias", [token for ids, _ in sampling.sequence_bias or () for token in ids])
        if constraint and request.forced_prefix:
            raise RequestError("grammar", "cannot be combined with completing a partly typed word")
        if request.prompt_logprobs and is_encoder_decoder:
            raise RequestError(
                "decoder_input_details", "an encoder-decoder does not score its prompt; remove it"
            )
        budget = token_budget(request, self._settings, len(prompt.ids), self._capacity.context_length)
        # Samples run side by side as far as the pool is likely to hold them. This must not depend on how busy
        # the engine is, or a seed would not give the same samples again.
        room = (self._capacity.slots - len(prompt.ids)) // min(max(budget, 1), 512)
        grammar = self._grammars.get(constraint) if constraint else None
        names_tokens = constraint is not None and constraint.kind == "lark"
        is_new_text = is_encoder_decoder or (prompt.is_chat and not prompt.prefill)
        drops_space = grammar.drops_leading_space if grammar else self._vocabulary.strips_leading_space
        return Task(
            vocabulary=self._vocabulary,
            prompt=prompt.ids,
            sampling=sampling,
            max_new_tokens=budget,
            # 53 bits survive JSON clients that read numbers as doubles.
            seed=secrets.randbits(53) if request.seed is None else request.seed,
            grammar=grammar,
            checkpoint=self._loaded.default_sampling,
            decoder_start=self._loaded.model.generation_config.decoder_start_token_id
            if is_encoder_decoder
            else None,
            token_grammar=names_tokens,
            json=constraint is not None and constraint.kind == "json",
            alignment=alignment,
            n=request.n,
            distinct=request.distinct,
            max_attempts=request.max_attempts or max(1000, 50 * request.n),
            particles=request.particles or max(16, min(request.n, 256)),
            stop=request.stop,
            stop_token_ids=frozenset(request.stop_token_ids),
            # The only special tokens in a reply with tools are the markers of its calls.
            skip_special_tokens=request.skip_special_tokens or names_tokens,
            forced_prefix=request.forced_prefix,
            strip_leading_space=is_new_text and drops_space,
            logprobs=request.logprobs,
            width=max(1, min(self._capacity.width, room)),
            # What `distinct` rules out depends on when it is asked.
            overlaps=self._capacity.overlaps and not request.distinct,
        )

    def _check_ids(self, field: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self._vocabulary.size:
                raise RequestError(field, f"{shown(token)} is not a token id below {self._vocabulary.size}")


def check_totals(requests: Sequence[Request], settings: Settings) -> None:
    """The limits on a batch as a whole, which cost nothing to check before any of it is prepared."""
    if len(requests) > settings.max_inputs:
        reason = f"a batch of {len(requests)} is over the limit of {settings.max_inputs}"
        raise RequestError("inputs", f"{reason}; split it or raise max_inputs")
    for request in requests:
        check_limits(request, settings)
    samples = sum(max(request.n, request.particles or 0) for request in requests)
    if samples > settings.max_samples:
        reason = f"{samples} samples in all are over the limit of {settings.max_samples}"
        raise RequestError("n", f"{reason}; lower it, split the batch or raise max_samples")


def check_limits(request: Request, settings: Settings) -> None:
    for field, value, setting in (
        ("n", request.n, "max_n"),
        ("particles", request.particles, "max_n"),
        ("max_time", request.max_time, "max_time_limit"),
        ("max_new_tokens", None if request.fill_context else request.max_new_tokens, "max_new_tokens_limit"),
        ("stop", len(request.stop), "max_stop_strings"),
        ("stop", max(map(len, request.stop), default=0), "max_stop_chars"),
    ):
        limit = getattr(settings, setting)
        if value is not None and limit is not None and value > limit:
            raise RequestError(
                field, f"{shown(value)} is over the limit of {limit}; lower it or raise {setting}"
            )


def choose_method(request: Request, settings: Settings, model: Sampling) -> tuple[Sampling, Alignment]:
    """The sampling options, with `do_sample` decided, and the alignment."""
    given = request.sampling
    constraint = request.constraint
    if request.probabilities and constraint is not None and constraint.kind == "choice":
        # The odds are computed and not drawn. Only a thought is, if there is one.
        request = replace(request, alignment="mask")
    gbnf = constraint is not None and constraint.kind == "ebnf"
    alignment = request.alignment or (constraint and settings.alignment) or ("asap" if gbnf else "mask")
    if alignment != "mask" and constraint is None:
        raise RequestError("alignment", f"{alignment} needs a grammar; send one, or leave alignment out")
    # The true odds are those at temperature 1, whatever the checkpoint recommends for chat.
    defaults = Sampling(do_sample=True) if gbnf or alignment != "mask" else model
    chosen = {name: getattr(given, name) for name in _WARPERS if getattr(given, name) is not None}
    warpers = {name: getattr(defaults, name) for name in _WARPERS} | chosen
    asked = bool(chosen) or request.n > 1 or bool(defaults.do_sample)
    hot = warpers["temperature"] is None or warpers["temperature"] >= _GREEDY_BELOW
    sampled = hot and (asked if given.do_sample is None else given.do_sample)
    if sampled:
        return replace(given, do_sample=True, **warpers), alignment
    remedy = "leave out do_sample=false and temperature=0"
    if request.alignment not in (None, "mask"):
        raise RequestError("alignment", f"{alignment} draws samples, but this request is greedy; {remedy}")
    if request.distinct and request.n > 1 and constraint is None:
        raise RequestError("distinct", f"greedy decoding has only one outcome; {remedy}")
    return replace(given, do_sample=False), "mask"


def token_budget(request: Request, settings: Settings, prompt_tokens: int, context: int) -> int:
    # Named only where raising it would help.
    limit = f"{context} (max_total_tokens)" if context == settings.max_total_tokens else str(context)
    room = context - prompt_tokens
    asked = request.max_new_tokens
    if room < 1:
        raise RequestError(
            "inputs",
            f"the prompt has {prompt_tokens} tokens, too many for a context of "
            f"{limit}; shorten it or set truncate",
            _TOO_LONG,
        )
    if asked is not None and asked > room and not request.fill_context:
        raise RequestError(
            "max_new_tokens",
            f"{shown(asked)} new tokens after a prompt of {prompt_tokens} do not fit the context of "
            f"{limit}; ask for at most {room}, shorten the prompt or set truncate",
            _TOO_LONG,
        )
    least = request.sampling.min_new_tokens or 0
    default = room if request.fill_context else max(settings.max_new_tokens, least)
    budget = min(default if asked is None else asked, room, settings.max_new_tokens_limit or room)
    if least > budget:
        raise RequestError("min_new_tokens", f"{shown(least)} is more than the {budget} allowed; lower it")
    return budget
