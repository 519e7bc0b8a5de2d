"""Compiling constraints, and keeping them compiled."""

import json
import re

from llguidance import LLMatcher

from endpoint.errors import RequestError
from endpoint.grammar.cache import SizedCache, estimated_bytes
from endpoint.grammar.gbnf import parse_gbnf
from endpoint.grammar.json_schema.compile import Schema
from endpoint.grammar.lark import choices_to_lark, rules_to_lark
from endpoint.grammar.limits import NAMED_TOKEN, Budget, check_size
from endpoint.grammar.matcher import Matcher, TokenTable
from endpoint.grammar.program import Program, check_engine, feed
from endpoint.grammar.terminals import regex_to_lark
from endpoint.grammar.vocabulary import Vocabulary
from endpoint.request.constraint import Constraint
from endpoint.settings import Settings

__all__ = ["Grammar", "GrammarCache", "Matcher"]


class Grammar:
    """A compiled constraint. Threads may share it."""

    def __init__(
        self,
        program: Program,
        table: TokenTable,
        settings: Settings,
        warnings: tuple[str, ...] = (),
        schema: Schema | None = None,
        named_tokens: frozenset[int] = frozenset(),
    ) -> None:
        self.warnings = warnings
        self._program = program
        self._table = table
        self._settings = settings
        self._schema = schema
        pieces = table.vocabulary.pieces
        self._named = {pieces[token]: token for token in named_tokens if pieces[token]}

    def matcher(self) -> Matcher:
        return Matcher(self._program, self._table, self._settings.max_mask_time)

    def accepts(self, text: str) -> bool:
        """Whether the whole text is in the language and, for JSON, valid against the schema as given."""
        parses = self._program.run(lambda engine: self._parses(engine, text.encode(errors="surrogatepass")))
        return parses and (self._schema is None or self._schema.accepts(text))

    def branches(self, text: bytes) -> list[tuple[frozenset[int], bool]]:
        """For each prefix of `text`: the bytes that may follow, and whether it is a whole string."""
        return self._program.run(lambda engine: self._branches(engine, text))

    def _parses(self, engine: LLMatcher, text: bytes) -> bool:
        names = b"|".join(map(re.escape, sorted(self._named, key=len, reverse=True)))
        for part in re.split(b"(%s)" % names, text) if names else [text]:
            as_token = part in self._named and feed(engine, [self._named[part]])
            if not as_token and not feed(engine, self._table.byte_tokens(part)):
                return False
        return engine.is_accepting()

    def _branches(self, engine: LLMatcher, text: bytes) -> list[tuple[frozenset[int], bool]]:
        tokens = self._table.byte_tokens(bytes(range(0xFF)))
        found = []
        for length in range(len(text) + 1):
            following = frozenset(byte for byte in range(0xFF) if engine.validate_tokens([tokens[byte]]))
            found.append((following, engine.is_accepting()))
            last = length == len(text) or text[length] not in following
            if last or length % 16 == 15:
                # A mask renews the lexer's fuel, and shows whether it failed on the way.
                engine.compute_bitmask()
                check_engine(engine)
            if last:
                break
            engine.consume_token(tokens[text[length]])
        return found + [(frozenset(), False)] * (len(text) + 1 - len(found))


class GrammarCache(SizedCache[Grammar]):
    """Compiles each constraint once, and drops the least recently used past `grammar_cache_mb`."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        self._table = TokenTable(vocabulary)
        self._settings = settings
        super().__init__(settings.grammar_cache_mb)

    def get(self, constraint: Constraint) -> Grammar:
        return self.recall(constraint, lambda: self._compile(constraint))

    def _compile(self, constraint: Constraint) -> tuple[Grammar, int]:
        """The grammar, and an estimate of the memory it holds."""
        settings, source = self._settings, constraint.source
        budget = Budget(settings)
        # Lark is built from parts that were each checked before they grew.
        if constraint.kind != "lark":
            check_size(source, settings)
        warnings: tuple[str, ...] = ()
        named: frozenset[int] = frozenset()
        schema = None
        match constraint.kind:
            case "ebnf":
                rules, root, warnings = parse_gbnf(source, settings, budget)
                lark = rules_to_lark(rules, root, settings)
            case "json":
                schema = Schema(source, settings, budget)
                lark, warnings = schema.lark, schema.warnings
            case "regex":
                lark = regex_to_lark(source, budget)
            case "choice":
                lark = choices_to_lark(json.loads(source))
            case "lark":
                lark = source
                tokens = map(int, NAMED_TOKEN.findall(source))
                named = frozenset(token for token in tokens if token < self._table.vocabulary.size)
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
            program = Program(lark := as_rules, self._table.tokenizer, budget)
        engines = 1 + (schema.pattern_count if schema else 0)
        size = estimated_bytes(engines, len(lark) + len(source))
        return Grammar(program, self._table, settings, warnings, schema, named), size
