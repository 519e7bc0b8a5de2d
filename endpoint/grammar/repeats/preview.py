"""Reading JSON a little ahead of a grammar's engine.

The grammar knows which arrays are sets and which keys are unnamed, also where JSON is only a part of its
text. It tells through marks: tokens of our own that it allows at those places, and that no model writes.
"""

import re
from typing import Any

from llguidance import LLMatcher

from endpoint.grammar.repeats.place import Container, Place, may_equal, shortened, word_value
from endpoint.grammar.token_table import Mark, TokenTable
from endpoint.json_text import Cursor, Lexeme, Phase, Step, next_step

# In no array or object that is watched.
OUTSIDE = Place()

_OPENING = re.compile(rb"[\[{]")


class Preview:
    """A place, and the tokens that would take the engine there from where it stands."""

    __slots__ = ("_engine", "_table", "place", "tokens")

    def __init__(self, engine: LLMatcher, table: TokenTable, place: Place) -> None:
        self._engine = engine
        self._table = table
        self.place = place
        self.tokens: list[int] = []

    def after(self, data: bytes) -> "Preview | None":
        """None if `data` completes a repeat. Whether the grammar allows `data` is not checked."""
        ahead = Preview(self._engine, self._table, self.place)
        ahead.tokens = list(self.tokens)
        return ahead if ahead._read(data) else None

    def allows(self, *tokens: int) -> bool:
        """Whether the grammar allows the way here, and then these tokens."""
        return self._engine.validate_tokens([*self.tokens, *tokens]) == len(self.tokens) + len(tokens)

    def _has(self, mark: Mark) -> bool:
        return self.allows(self._table.marks[mark])

    def _read(self, data: bytes) -> bool:
        at = 0
        while at < len(data):
            start = at
            if self.place is OUTSIDE:
                if not (opening := _OPENING.search(data, at)):
                    break
                start = opening.start()
            step = next_step(data, start, self.place.cursor)
            self.tokens += self._table.byte_tokens(data[at : step.end])
            at = step.end
            if (place := self._place_after(step)) is None:
                return False
            self.place = place
        self.tokens += self._table.byte_tokens(data[at:])
        return True

    def _place_after(self, step: Step) -> Place | None:
        lexeme, _, cursor, text = step
        container = self.place.container
        match lexeme:
            case Lexeme.ERROR:
                return OUTSIDE  # The text began like JSON, but the grammar took it for something else.
            case Lexeme.OPENING:
                return self._open(cursor)
            case Lexeme.CLOSING if container.parent is not None:
                return self._end_value(cursor, container.parent, container.members)
            case Lexeme.CLOSING:
                return OUTSIDE
            case Lexeme.KEY:
                return self._end_key(cursor, container, text)
            case Lexeme.STRING:
                return self._end_value(cursor, container, text)
            case Lexeme.WORD:
                return self._end_value(cursor, container, word_value(text))
        if cursor is self.place.cursor:
            return self.place
        if cursor.in_string:
            strings = (other for other in self.place.earlier if isinstance(other, bytes))
            return Place(cursor, container, tuple(one for one in strings if one.startswith(cursor.text)))
        if cursor.phase is Phase.IN_WORD and container.in_set:
            word = shortened(cursor.text)
            earlier = may_equal(word, container.earlier_values(cursor.path[-1]))
            return Place(cursor._replace(text=word), container, earlier)
        return _between(cursor, container)

    def _open(self, cursor: Cursor) -> Place:
        outer = self.place.container
        few = self._has(Mark.FEW)
        watched = few or self._has(Mark.MANY)
        if self.place is OUTSIDE and not watched:
            return OUTSIDE
        is_set = watched and not cursor.wants_key
        container = Container(
            parent=None if self.place is OUTSIDE else outer,
            is_set=is_set,
            in_set=is_set or outer.in_set,
            may_run_out=few or outer.may_run_out,
            forbids_repeats=is_set or few or outer.forbids_repeats,
            earlier=tuple(other for other in self.place.earlier if isinstance(other, frozenset)),
        )
        return _between(cursor, container.having(None, cursor.brackets[-1:]))

    def _end_key(self, cursor: Cursor, container: Container, key: bytes) -> Place | None:
        if self._has(Mark.ONCE):
            if key in container.unnamed_keys:
                return None
            container = container._replace(unnamed_keys=(*container.unnamed_keys, key), forbids_repeats=True)
        earlier = tuple(other for other in container.earlier if any(name == key for name, _ in other))
        return _between(cursor, container._replace(earlier=earlier))

    def _end_value(self, cursor: Cursor, container: Container, value: Any) -> Place | None:
        if value in container.items and self._has(Mark.ONCE):
            # Another branch of the schema may allow the repeat. Its mark then rules out those that do not.
            if not self._has(Mark.AGAIN):
                return None
            self.tokens.append(self._table.marks[Mark.AGAIN])
        return Place(cursor, container.having(cursor.path[-1], value))


def _between(cursor: Cursor, container: Container) -> Place:
    """A place where no key or value has begun that could be a repeat."""
    if cursor.phase is Phase.BEFORE_KEY:
        return Place(cursor, container, container.earlier_keys())
    if cursor.phase is Phase.BEFORE_VALUE:
        return Place(cursor, container, container.earlier_values(cursor.path[-1]))
    return Place(cursor, container)
