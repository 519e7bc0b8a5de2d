"""Compiling constraints, and keeping them compiled."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from endpoint.errors import RequestError
from endpoint.grammar.cache import SizedCache, estimated_bytes
from endpoint.grammar.gbnf import parse_gbnf
from endpoint.grammar.json_schema.compile import Schema
from endpoint.grammar.json_schema.key_order import KeyOrders
from endpoint.grammar.json_schema.numbers import MAX_DIGITS
from endpoint.grammar.json_schema.source import Source
from endpoint.grammar.lark import choices_to_lark, rules_to_lark
from endpoint.grammar.limits import Budget, check_size
from endpoint.grammar.matcher import Language, Matcher, SpacedStart
from endpoint.grammar.program import Program
from endpoint.grammar.repeats.guard import RepeatGuard
from endpoint.grammar.terminals import regex_to_lark
from endpoint.grammar.token_table import Mark, TokenTable
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import Constraint
from endpoint.settings import Settings

_EXCESS_DIGITS = re.compile(rb"([0-9]{%d})[0-9]+" % MAX_DIGITS)
_ASCII_ESCAPES = (*(b"\\%c" % letter for letter in b'"\\bfnrt'), rb"\u000", rb"\u001")
_NUMBERING = re.compile(rb"(?<=..)[0-9]+[^0-9]*\Z")


class Quoting(NamedTuple):
    source: Source
    # The same grammar with any string in place of each quote.
    draft: "Grammar"


class Grammar:
    """A compiled constraint. Threads may share it."""

    def __init__(
        self,
        language: Language,
        warnings: tuple[str, ...] = (),
        schema: Schema | None = None,
        revision: int = 1,
        quoting: Quoting | None = None,
    ) -> None:
        self.schema = schema
        self.quoting = quoting
        self.warnings = warnings
        # What aligned sampling learns holds only for the masks that it was learned under, so a state file
        # records this. It rises for just those grammars whose masks a release changes.
        self.revision = revision
        self.text_tokens = language.text_tokens
        self._language = language
        self._table = language.table
        strips_space = self._table.vocabulary.strips_leading_space
        self._spaced_start = self._start_without_space() if strips_space else None

    @property
    def drops_leading_space(self) -> bool:
        """Whether the first space of a new text is left out, as the tokenizer would decode it."""
        return self._spaced_start is not None

    @property
    def listed_values(self) -> tuple[Any, ...]:
        """Every scalar that an `enum` or a `const` of the schema names."""
        return self.schema.listed_values if self.schema else ()

    @property
    def has_escapes(self) -> bool:
        """Whether the schema names characters outside ASCII, which the model may write as escapes."""
        return self.schema is not None and self.schema.has_escapes

    def matcher(self, drop_leading_space: bool = False) -> Matcher:
        """With `drop_leading_space`, a space that the first token starts with is not part of the text."""
        return Matcher(self._language, self._spaced_start if drop_leading_space else None)

    def lexer_bytes(self) -> int:
        """An estimate of the memory that its lexer has taken through use."""
        return self._language.program.lexer_bytes()

    def accepts(self, text: str) -> bool:
        """Whether the whole text is in the language and, for JSON, valid against the schema as given."""
        data = text.encode(errors="surrogatepass")
        if self.schema is None:
            return self._parses(data)
        # The bound on a number's digits holds a model back. It makes no text invalid.
        parses = self._parses(data) or self._parses(_EXCESS_DIGITS.sub(rb"\1", data))
        return parses and self.schema.accepts(text)

    def branches(self, text: bytes) -> list[tuple[frozenset[int], bool]]:
        """For each prefix of `text`: the bytes that may follow, and whether it is a whole string."""
        matcher = self.matcher()
        found = [(self._ways_on(matcher), matcher.complete)]
        for byte in text:
            if not matcher.consume_text(bytes([byte])):
                break
            found.append((self._ways_on(matcher), matcher.complete))
        return found + [(frozenset(), False)] * (len(text) + 1 - len(found))

    def _ways_on(self, matcher: Matcher) -> frozenset[int]:
        """The bytes that may follow, less a backslash that only respells characters which may follow too."""
        following = matcher.following_bytes()
        may_respell = self.has_escapes and not bytes(following).isascii()
        if may_respell and not any(map(matcher.allows_text, _ASCII_ESCAPES)):
            return following - {ord("\\")}
        return following

    def _start_without_space(self) -> SpacedStart | None:
        """None if every text of the grammar starts with a space, which the first token then has to supply."""
        matcher = Matcher(self._language)
        first_bytes = [bytes([byte]) for byte in matcher.following_bytes()]
        if first_bytes == [b" "]:
            return None
        vocabulary = self._table.vocabulary
        index = vocabulary.index
        spaced = np.zeros(vocabulary.size, np.bool_)
        spaced[index.starting_with(b" ")] = True
        allowed = np.zeros(vocabulary.size, np.bool_)
        allowed[index.spelling(b" ")] = True
        for first in first_bytes:
            for token in index.starting_with(b" " + first):
                allowed[token] = matcher.allows_text(vocabulary.pieces[token][1:])
        return SpacedStart(np.packbits(spaced, bitorder="little"), np.packbits(allowed, bitorder="little"))

    def _parses(self, text: bytes) -> bool:
        matcher = self.matcher()
        return matcher.consume_text(text) and matcher.complete


class GrammarCache(SizedCache[Grammar]):
    """Compiles each constraint once, and drops the least recently used past `grammar_cache_mb`."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        self._table = TokenTable(vocabulary)
        # It indexes the vocabulary, which would hold up every running request if it were done later.
        self._guard = RepeatGuard(self._table)
        self._settings = settings
        self._quoting = WeakValueDictionary[tuple[Constraint, str], Grammar]()
        super().__init__(settings.grammar_cache_mb, growth=Grammar.lexer_bytes)

    def get(self, constraint: Constraint) -> Grammar:
        return self.recall(constraint, lambda: self._compile(constraint))

    def quoting(self, constraint: Constraint, source: Source, draft: Grammar) -> Grammar:
        """The grammar whose quotes are stretches of the source.

        Few requests have the same source, so it is not cached. Those that run at the same time share it.
        """
        if (grammar := self._quoting.get((constraint, source.text))) is None:
            grammar, _ = self._compile(constraint, Quoting(source, draft))
            self._quoting[constraint, source.text] = grammar
        return grammar

    def _compile(self, constraint: Constraint, quoting: Quoting | None = None) -> tuple[Grammar, int]:
        """The grammar, and an estimate of the memory it holds."""
        settings = self._settings
        source = constraint.source
        budget = Budget(settings, quoting is not None)
        # Lark is built from parts that were each checked before they grew.
        if constraint.kind != "lark":
            check_size(source, settings)
        warnings: tuple[str, ...] = ()
        schema = None
        # The texts in which the grammar may name a special token.
        mentions: Iterable[str] = ()
        match constraint.kind:
            case "ebnf":
                rules, root, warnings = parse_gbnf(source, settings, budget)
                lark = rules_to_lark(rules, root, settings)
                symbols = (item.symbol for rule in rules for items in rule for item in items)
                mentions = (symbol for symbol in symbols if isinstance(symbol, str))
            case "json":
                schema = Schema(source, settings, budget, source=quoting.source if quoting else None)
                lark = schema.lark
                warnings = schema.warnings
                mentions = schema.mentions
            case "regex":
                lark = regex_to_lark(source, budget)
                mentions = [source]
            case "choice":
                mentions = json.loads(source)
                lark = choices_to_lark(mentions)
            case "lark":
                lark = source
        try:
            program = Program(lark, self._table.tokenizer, budget)
        except RequestError:
            # What is too much for the lexer may still suit the parser.
            if constraint.kind != "ebnf":
                raise
            budget.check()
            as_rules = rules_to_lark(rules, root, settings, one_lexeme=False)
            if as_rules == lark:
                raise
            lark = as_rules
            program = Program(lark, self._table.tokenizer, budget)
        engines = 1 + (schema.pattern_count if schema else 0)
        size = estimated_bytes(engines, len(lark) + len(source))
        text_tokens = _mentioned_tokens(self._table.vocabulary, mentions)
        guard = self._guard if Mark.ONCE in lark else None
        # The first mask in each kind of quote reads the whole source.
        mask_time = settings.max_mask_time * (1 + (len(quoting.source.text) / 50_000 if quoting else 0))
        orders = KeyOrders(schema.key_orders if schema else constraint.key_orders)
        language = Language(program, self._table, mask_time, text_tokens, orders, guard)
        revision = 2 if text_tokens or _changed_in_revision_2(constraint, lark) else 1
        return Grammar(language, warnings, schema, revision, quoting), size


def _changed_in_revision_2(constraint: Constraint, lark: str) -> bool:
    """Key order, sets, formats and the meaning of \\s. The bound on digits binds too late to matter."""
    if constraint.kind == "json":
        return "%if" in lark or Mark.ONCE in lark or bool(re.search(r'"format"|\\[sS]', constraint.source))
    return constraint.kind == "regex" and bool(re.search(r"\\S|\[\^.*\\s", constraint.source))


def _mentioned_tokens(vocabulary: Vocabulary, mentions: Iterable[str]) -> frozenset[int]:
    """The special tokens whose names occur. `<loc` alone names a numbered family such as `<loc0042>`."""
    # A regex writes the name <|box|> as <\|box\|>.
    text = "\n".join(mentions).replace("\\", "").encode(errors="replace")
    stems = {token: _NUMBERING.sub(b"", vocabulary.pieces[token]) for token in vocabulary.nameable}
    found = {stem for stem in set(stems.values()) if stem in text}
    return frozenset(token for token, stem in stems.items() if stem in found)
