"""Every option of every protocol, declared once. The dialects parse by this table, and /docs shows it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Literal, get_args

from endpoint.request import Alignment, Request, Sampling, Template
from endpoint.request import value_types as types
from endpoint.request.questions import QUESTIONS
from endpoint.request.value_types import FLAG, REAL, TEXT, WHOLE, ValueType, as_sent, one_of, whole
from endpoint.settings import ResponseStyle

Dialect = Literal["handler", "tgi", "chat", "completions", "responses", "llava", "decisions"]


@dataclass(frozen=True)
class Option:
    name: str
    type: ValueType
    meaning: str
    dialects: tuple[Dialect, ...]
    # What other servers call it. The handler's own payload does not take these.
    aliases: tuple[str, ...] = ()


_ALL: tuple[Dialect, ...] = tuple(dialect for dialect in get_args(Dialect) if dialect != "decisions")
_HUB: tuple[Dialect, ...] = ("handler", "tgi")
_CLASSIC: tuple[Dialect, ...] = ("chat", "completions")
_OPENAI: tuple[Dialect, ...] = (*_CLASSIC, "responses")
_TEXT: tuple[Dialect, ...] = (*_HUB, *_OPENAI)
_TOOLS: tuple[Dialect, ...] = ("handler", "chat", "responses")
_PICTURES: tuple[Dialect, ...] = ("handler", "llava")

_NAMED = types.record("name", name=types.STRING)
_FUNCTION = types.record("name", name=types.STRING, description=types.STRING, parameters=types.JSON_SCHEMA)
_CUSTOM = types.record("name", name=types.STRING, description=types.STRING, format={"type": "object"})
_TOOL_LIST = types.array(
    types.either(types.tagged("function", _FUNCTION), types.tagged("custom", _CUSTOM), _FUNCTION, _CUSTOM)
)
_TOOL_CHOICE = types.either({"enum": ["auto", "none", "required"]}, types.tagged("function", _NAMED), _NAMED)
_PLAIN_FORMAT = types.record("type", type={"enum": ["text", "json_object"]})
_NAMED_SCHEMA = types.record("schema", name=types.STRING, schema=types.JSON_SCHEMA)
_RESPONSE_FORMAT = types.either(
    _PLAIN_FORMAT,
    types.tagged("json_schema", _NAMED_SCHEMA),
    types.record("type", "value", type={"const": "regex"}, value=types.STRING),
)
_TEXT_FORMAT = types.either(
    _PLAIN_FORMAT,
    types.record("type", "schema", type={"const": "json_schema"}, **_NAMED_SCHEMA["properties"]),
)
# The keys of vLLM's `structured_outputs`.
STRUCTURED_OUTPUTS = {
    "json": types.SCHEMA,
    "regex": types.REGEX,
    "choice": types.CHOICES,
    "grammar": types.GRAMMAR,
}
_STRUCTURED = types.record(**{name: kind.schema for name, kind in STRUCTURED_OUTPUTS.items()})
_BUDGETS = ("max_completion_tokens", "max_new_tokens", "n_predict")

# fmt: off
OPTIONS = (
    # Who answers
    Option("model", as_sent(types.STRING), "An adapter's name, or the served model's", (*_OPENAI, "llava")),
    Option("adapter_id", TEXT, "A named adapter, or base", _ALL),

    # The prompt
    Option("template", one_of(*get_args(Template)), "Whether a string is one user turn or the prompt", _HUB),
    Option("truncate", whole(1), "Keep only this many of the prompt's last tokens", _HUB),
    Option("truncate_prompt_tokens", whole(1), "Keep this many last tokens", _OPENAI, ("truncate",)),
    Option("instructions", TEXT, "A system message, put first", ("responses",)),
    Option("suffix", TEXT, "The text after the cursor", ("completions",)),
    Option("images", types.IMAGES, "Base64, one for each <image>", _PICTURES),
    Option("segs", types.IMAGES, "Base64, one for each <seg>", _PICTURES),
    Option("depths", types.IMAGES, "Base64, one for each <depth>", _PICTURES),
    Option("chat_template_kwargs", types.VARIABLES, "Variables for the chat template", _TEXT),
    Option("continue_final_message", FLAG, "Carry on the last message instead of starting one", _TEXT),
    Option("add_generation_prompt", FLAG, "End the prompt by opening the assistant's turn", _TEXT),
    Option("cache_salt", TEXT, "Only requests with the same salt share cached prefixes", _ALL),

    # Reasoning
    Option("enable_thinking", FLAG, "Whether a reasoning model thinks before it answers", _TEXT),
    Option("reasoning_effort", TEXT, "For the chat template; none turns thinking off", _TEXT),
    Option("reasoning", as_sent(types.record(effort=types.STRING)), "As reasoning_effort", ("responses",)),
    Option("max_reasoning_tokens", whole(0), "The thought is closed after this many tokens", _TEXT),
    Option("answer_only", FLAG, "Leave the thought out of generated_text, also with no grammar", _HUB),

    # Tools
    Option("tools", as_sent(_TOOL_LIST), "Functions that the model may call", _TOOLS),
    Option("tool_choice", as_sent(_TOOL_CHOICE), "Whether a function must be called, or which", _TOOLS),
    Option("parallel_tool_calls", FLAG, "Allow several calls in one message; on by default", _TOOLS),

    # Constraints
    Option("response_format", as_sent(_RESPONSE_FORMAT), "JSON, or JSON that obeys a schema", _OPENAI),
    Option("text", as_sent(types.record(format=_TEXT_FORMAT)), "The answer's format", ("responses",)),
    Option("structured_outputs", as_sent(_STRUCTURED), "vLLM's constraints; give one", _OPENAI),
    *(Option(f"guided_{name}", kind, f"As structured_outputs.{name}", _OPENAI)
      for name, kind in STRUCTURED_OUTPUTS.items()),
    Option("grammar", types.GRAMMAR, "GBNF text with start rule root, or a typed value", _ALL),
    Option("json_schema", types.SCHEMA, "llama.cpp's name for a schema", _OPENAI),
    Option("ebnf", types.GRAMMAR, "SGLang's name for a grammar", _OPENAI),
    Option("regex", types.REGEX, "SGLang's name for a pattern", _OPENAI),
    Option("quote_from", TEXT, "The source of a schema's quotes; by default the last user message", _ALL),
    Option("alignment", one_of(*get_args(Alignment)), "How samples are drawn under the grammar", _ALL),
    Option("max_attempts", whole(1), "The most draws that a request may spend", _ALL),
    Option("particles", whole(1), "How many particles smc keeps", _ALL),
    Option("probabilities", FLAG, "Add the odds of each choice, or of each field of a schema", _TEXT),

    # Decisions
    Option("questions", QUESTIONS, "Answer these about the input, and generate nothing", ("handler",)),
    Option("model", as_sent(types.STRING), "An adapter's name, or the served model's", ("decisions",)),
    Option("adapter_id", TEXT, "A named adapter, or base", ("decisions",)),
    Option("chat_template_kwargs", types.VARIABLES, "Variables for the chat template", ("decisions",)),
    Option("cache_salt", TEXT, "Partitions the cache of prefixes", ("decisions",), ("prompt_cache_key",)),
    Option("max_time", REAL, "A limit in seconds", ("decisions",)),

    # Sampling
    Option("do_sample", FLAG, "Sample instead of taking the likeliest token", _TEXT),
    Option("temperature", REAL, "0 is greedy", _ALL),
    Option("top_p", REAL, "Keep the likeliest tokens that add up to this, from 0 to 1", _ALL),
    Option("top_k", WHOLE, "Keep this many tokens; 0 keeps all", _ALL),
    Option("min_p", REAL, "Drop tokens below this share of the likeliest, from 0 to 1", _ALL),
    Option("typical_p", REAL, "Locally typical sampling; 1 is off", _ALL),
    Option("repetition_penalty", REAL, "As in transformers; 1 is off", _ALL, ("repeat_penalty",)),
    Option("frequency_penalty", REAL, "Subtracted for each earlier use, from -2 to 2", _ALL),
    Option("presence_penalty", REAL, "Subtracted for any earlier use, from -2 to 2", _ALL),
    Option("logit_bias", types.BIASES, "Token ids, and what to add to their logits", _ALL),
    Option("no_repeat_ngram_size", whole(0, 100), "No run of this many tokens comes twice; 0 is off", _ALL),
    Option("bad_words_ids", types.SEQUENCES, "Runs of token ids that are never written", _ALL),
    Option("suppress_tokens", types.BANNED_IDS, "Token ids that are never written", _ALL),
    Option("begin_suppress_tokens", types.BANNED_IDS, "Token ids that never come first", _ALL),
    Option("sequence_bias", types.SEQUENCE_BIASES, "Runs of token ids, each with a bias for its last", _ALL),
    Option("seed", WHOLE, "Makes sampling repeatable", _ALL),
    Option("n", whole(1), "How many samples", ("handler", *_CLASSIC)),
    Option("distinct", FLAG, "The samples' texts must differ", ("handler", *_CLASSIC)),
    Option("best_of", whole(1), "Draw this many and return the likeliest", (*_HUB, "completions")),

    # Where a sample ends
    Option("max_new_tokens", WHOLE, "A limit in tokens; 0 with decoder_input_details", _HUB),
    Option("max_new_tokens", whole(1), "A limit in tokens: 256 by default, and cut to 1,024", ("llava",)),
    Option("max_tokens", whole(1), "A limit in tokens", ("chat",), _BUDGETS),
    Option("max_tokens", whole(0), "A limit in tokens; 0 with echo", ("completions",), _BUDGETS),
    Option("max_output_tokens", whole(1), "A limit in tokens", ("responses",), ("max_tokens", *_BUDGETS)),
    Option("min_new_tokens", whole(0), "No end token before this many", _ALL, ("min_tokens",)),
    Option("max_time", REAL, "A limit in seconds", _ALL),
    Option("stop", types.TEXTS, "Ends the text, and is left out of it", _ALL, ("stop_sequences",)),
    Option("stop_token_ids", types.TOKEN_IDS, "Tokens that end the text, besides the model's own", _ALL),

    # The reply
    Option("stream", FLAG, "Send server-sent events as tokens are made", ("handler", *_OPENAI)),
    Option("stream_options", as_sent(types.record(include_usage=types.BOOLEAN)),
           "include_usage adds a last chunk with the counts", _CLASSIC),
    Option("response_style", one_of(*get_args(ResponseStyle)), "The reply's shape", ("handler",)),
    Option("skip_special_tokens", FLAG, "Leave special tokens out of the text; on by default", _TEXT),
    Option("return_full_text", FLAG, "Put the prompt before the text", _HUB),
    Option("echo", FLAG, "Put the prompt before the text", ("completions",)),
    Option("details", FLAG, "Add tokens, log-probabilities and counts", _HUB),
    Option("decoder_input_details", FLAG, "Add the prompt's log-probabilities", _HUB),
    Option("top_n_tokens", whole(0, 20), "Alternatives for each token", _HUB),
    Option("logprobs", FLAG, "Add each token's log-probability", ("chat",)),
    Option("logprobs", as_sent(whole(0, 20).schema), "Add log-probabilities, with this many alternatives",
           ("completions",)),
    Option("include", types.TEXTS, "message.output_text.logprobs adds log-probabilities", ("responses",)),
    Option("top_logprobs", whole(0, 20), "Alternatives for each token", ("chat", "responses")),
    Option("verbosity", TEXT, "Accepted, and has no effect", ("handler", *_OPENAI)),
    Option("watermark", FLAG, "Not supported; only false is accepted", _HUB),
)
# fmt: on


@cache
def options_of(dialect: Dialect) -> Mapping[str, Option]:
    return {option.name: option for option in OPTIONS if dialect in option.dialects}


_SAMPLING = frozenset(field.name for field in fields(Sampling))
# A dialect builds these itself, from the option of the same name and from others.
_BUILT = frozenset({"images", "tools", "logprobs"})
_DIRECT = frozenset(field.name for field in fields(Request)) - _BUILT


def request_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `Request` that follow directly from options that have been read."""
    arguments = {name: value for name, value in values.items() if name in _DIRECT}
    arguments["sampling"] = Sampling(**{name: value for name, value in values.items() if name in _SAMPLING})
    arguments["adapter"] = values.get("adapter_id")
    arguments["constraint"] = values.get("grammar")
    return arguments
